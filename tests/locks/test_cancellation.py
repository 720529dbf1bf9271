"""One test for each window in which a cancellation can land."""

import asyncio
import random

import anyio
import pytest

from aiolocks import LockLost
from testbed.processes import python, until
from testbed.servers import leftovers

from ..helpers import AT_ONCE, cancel, held, is_free, keep, real, take, virtual, waiting

pytestmark = [virtual, pytest.mark.each_env]

SLOW = 0.3


@pytest.fixture
async def slow(make_locks, proxy):
    """Redis runs each operation at once, and its reply takes a while."""
    locks = make_locks(proxy.url)
    await take(locks, "warm-up")
    proxy.delay = SLOW
    yield locks
    proxy.delay = 0


async def test_after_redis_ran_the_acquire_but_before_its_reply(slow, other):
    task = asyncio.create_task(keep(slow, "k"))
    await held(other, "k")
    await cancel(task)
    await until(lambda: is_free(other, "k"), timeout=SLOW + AT_ONCE)
    assert not slow._space.loop_state().renewer.kept


async def test_while_waiting(locks, other):
    async with other.lock("k"):
        task = asyncio.create_task(keep(locks, "k"))
        await waiting(other, "k", 1)
        await cancel(task)
        await waiting(other, "k", 0, timeout=AT_ONCE)


async def test_after_the_grant_but_before_hearing_of_it(slow, other):
    async with other.lock("k"):
        granted = asyncio.create_task(keep(slow, "k"))
        await waiting(other, "k", 1)
        behind = asyncio.create_task(take(other, "k"))
        await waiting(other, "k", 2)
    await cancel(granted)
    async with asyncio.timeout(SLOW + AT_ONCE):
        await behind


async def test_again_and_again_during_release(slow, other):
    inside = asyncio.Event()
    task = asyncio.create_task(take(slow, "k", inside.set))
    await inside.wait()
    while task.cancel():
        await asyncio.sleep(0)
    assert task.cancelled()
    await until(lambda: is_free(other, "k"), timeout=AT_ONCE)
    assert not slow._space.loop_state().renewer.kept


async def test_asyncio_timeout_in_the_body(locks):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as timeout, locks.lock("k"):
            timeout.reschedule(0)
            await asyncio.Event().wait()
    assert await is_free(locks, "k")


async def test_anyio_scope_in_the_body(locks):
    with anyio.CancelScope() as scope:
        async with locks.lock("k"):
            scope.cancel()
            await asyncio.Event().wait()
    assert scope.cancelled_caught
    assert await is_free(locks, "k")


async def test_a_cancellation_together_with_a_loss_is_not_swallowed(locks, events):
    task = asyncio.create_task(keep(locks, "k", max_hold=0.05))
    locks.on("lost")(lambda event: task.cancel())
    with pytest.raises(asyncio.CancelledError):
        await task
    assert events.named("lost")


async def test_a_loss_inside_a_timeout_is_a_loss(locks):
    with pytest.raises(LockLost):
        async with asyncio.timeout(30):
            await keep(locks, "k", max_hold=0.05)


@real
async def test_a_loop_that_ends_releases_what_its_tasks_held(locks, server, spawn):
    code = """if True:
        import asyncio, sys, aiolocks
        locks = aiolocks.Locks(sys.argv[1])
        async def hold(key):
            async with locks.lock(key):
                await asyncio.sleep(60)
        async def main():
            tasks = [asyncio.create_task(hold(f"k{n % 3}")) for n in range(9)]
            while (await locks.inspect("k2")).waiting < 2:
                pass
        asyncio.run(main())"""
    child = spawn(python(code, server.url, env={"PYTHONWARNINGS": "default"}))
    assert await child.exited() == 0
    assert (child.output, leftovers(server)) == ("", [])


@real
async def test_ten_thousand_random_cancellations(locks, other, server):
    chance, cancelled = random.Random(7), 0

    async def by_task(work, after):
        task = asyncio.create_task(work)
        await (asyncio.sleep(after) if after > 0.0005 else asyncio.sleep(0))
        hit = task.cancel()
        for _ in range(chance.randrange(3)):
            await asyncio.sleep(0)
            task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() == hit
        work.close()  # it may never have started
        return hit

    async def by_timeout(work, after):
        try:
            async with asyncio.timeout(after) as timeout:
                await work
        except TimeoutError:
            return True
        assert not timeout.expired()
        return False

    async def by_scope(work, after):
        with anyio.move_on_after(after) as scope:
            await work
        return scope.cancelled_caught

    async def work():
        async with chance.choice([locks, other]).lock(f"k{chance.randrange(30)}"):
            await asyncio.sleep(chance.choice([0, 0.001, 0.004]))

    async def rounds():
        nonlocal cancelled
        while cancelled < 10_000:
            way = chance.choice([by_task, by_timeout, by_scope])
            hit = await way(work(), chance.random() ** 2 * 0.012)
            cancelled += hit

    await asyncio.gather(*(rounds() for _ in range(25)))
    await until(lambda: not leftovers(server), timeout=5)  # far less than a lease
    for each in (locks, other):
        assert not each._space.loop_state().in_use
