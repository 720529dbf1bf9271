import asyncio
from collections import Counter
from contextlib import asynccontextmanager

import pytest

from testbed.processes import until

# Which time an async test runs on. The nearest mark counts, and with none it is real.
virtual = pytest.mark.clocks("virtual")
real = pytest.mark.clocks("real")
real_too = pytest.mark.clocks("virtual", "real")

# On virtual time: a few round trips, and one look by a test that polls.
AT_ONCE = 0.02
TURN = 2  # for how long room is kept for a waiter that is absent


def own_server(*settings):
    return pytest.mark.parametrize("server", [settings], indirect=True, ids=["own"])


async def waiting(locks, key, count, timeout=15):
    async def there():
        return (await locks.inspect(key)).waiting == count

    await until(there, timeout)


async def held(locks, key):
    async def holders():
        return (await locks.inspect(key)).holders

    return await until(holders)


async def is_free(locks, key):
    snapshot = await locks.inspect(key)
    return not snapshot.holders and not snapshot.waiting


async def names(locks, pattern="*"):
    return sorted([snapshot.key async for snapshot in locks.scan(pattern)])


async def take(locks, key, then=None, **options):
    """Takes the lock and gives it straight back."""
    async with locks.lock(key, **options) as lease:
        if then is not None:
            then()
        return lease


async def subscribed(locks):
    """Waits out the start-up, in which every waiter is told to ask again."""
    alarms, gaps = locks._space.loop_state().alarms, []
    sweep_all = alarms.sweep_all
    alarms.sweep_all = lambda: gaps.append(sweep_all())
    await take(locks, "warm-up")
    await until(lambda: gaps)


async def keep(locks, key, **options):
    """Holds the lock until something stops it."""
    async with locks.lock(key, **options):
        await asyncio.Event().wait()


async def cancel(*tasks):
    for task in tasks:
        task.cancel()
    outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    assert all(isinstance(outcome, asyncio.CancelledError) for outcome in outcomes), outcomes


@asynccontextmanager
async def crowd_that_dies(proxy, count, work):
    """Runs that many tasks. `proxy.go_down()` is their death, as far as the server can tell."""
    tasks = [asyncio.create_task(work()) for _ in range(count)]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class Overlaps:
    """Counts how many are inside at once."""

    def __init__(self):
        self.now, self.most = Counter(), Counter()

    @asynccontextmanager
    async def inside(self, key=None):
        self.now[key] += 1
        self.most[key] = max(self.most[key], self.now[key])
        try:
            yield
        finally:
            self.now[key] -= 1

    async def visit(self, key=None, seconds=0.005):
        async with self.inside(key):
            await asyncio.sleep(seconds)
