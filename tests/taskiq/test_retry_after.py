"""RetryAfter where a task is not simply parked: in a pool, in memory, and with park=False."""

import asyncio
import time
from collections.abc import AsyncGenerator
from itertools import pairwise

import pytest
from taskiq import InMemoryBroker

from aiolocks import LockBusy, RetryAfter
from testbed.apps import environment, stock_workers
from testbed.processes import until

from ..helpers import AT_ONCE, real, virtual
from . import retry_app
from .plain_app import HomeMadeBroker
from .test_sync_tasks import POOLS

pytestmark = virtual

UNPARKED = {
    "in memory": lambda: {"broker": InMemoryBroker()},
    "in place": lambda: {"broker": InMemoryBroker(await_inplace=True)},
    "with acks": lambda: {"park": False},
    "without acks": lambda: {"park": False, "broker": WithoutAcks()},
}


class WithoutAcks(HomeMadeBroker):
    def listen(self) -> AsyncGenerator[bytes, Unseen]:  # noqa: F821 - `bytes` is what tells
        return super().listen()


def least_gap(times):
    return min(later - earlier for earlier, later in pairwise(times))


@real
@pytest.mark.parametrize("park", [True, False])
@pytest.mark.parametrize("pool", POOLS)
async def test_from_a_sync_task_in_a_pool(server, locks, spawn, pool, park):
    env = environment("taskiq", server.url, flags=POOLS[pool], park=park)
    worker = spawn(*await stock_workers(1, retry_app.__name__, env))
    app = retry_app.build(env)
    for handle in [await app.refused.kiq(n) for n in range(2)]:
        runs = await app.result(handle)
        assert len(runs) == 3 and least_gap(runs) >= 0.3
    assert "Traceback" not in worker.output
    with pytest.raises(LockBusy, match="max_wait"):
        await app.result(await app.hopeless.kiq())
    await until(lambda: not server.client.keys("aiolocks:*:running:*"))
    await app.close()
    await app.locks.aclose()


@pytest.fixture(params=UNPARKED)
async def unparked(request, make_app):
    """An app, and the function that starts it once it has its tasks."""
    app = make_app(**UNPARKED[request.param]())
    return app, app.start if isinstance(app.broker, InMemoryBroker) else app.start_worker


@pytest.mark.parametrize("kind", ["async", "sync"])
@pytest.mark.parametrize("rule", ["rate", "lock"])
async def test_a_task_that_is_not_parked_runs_again(unparked, locks, errors, rule, kind):
    (app, start), runs = unparked, []
    rules = {
        "rate": locks.rate_limited(limit=100, per=0.1, backoff=600),
        "lock": locks.without_overlapping(backoff=600),
    }

    def work():
        runs.append(time.monotonic())
        if len(runs) <= 2:
            raise RetryAfter(0.2)
        return "done"

    async def async_work():
        return work()

    job = app.job(locks.unique(), rules[rule])(work if kind == "sync" else async_work)
    await start()
    assert await app.result(await app.send(job)) == "done"
    assert len(runs) == 3 and least_gap(runs) >= 0.2 and not errors()


@real
@pytest.mark.parametrize("kind", ["list", "stream"])
async def test_it_runs_again_in_its_slot_on_the_redis_brokers(make_app, locks, errors, kind):
    app, runs = make_app(broker=kind, park=False), []

    @app.job(locks.unique(), locks.without_overlapping(backoff=600))
    async def job():
        runs.append(time.monotonic())
        if len(runs) <= 2:
            raise RetryAfter(0.05)

    await app.start_worker()
    await app.result(await app.send(job))
    assert len(runs) == 3 and least_gap(runs) >= 0.05 and not errors()


async def test_it_holds_back_other_tasks_and_goes_before_them(unparked, locks):
    (app, start), runs = unparked, []

    @app.job(locks.rate_limited("api", limit=1, per=0.1, shared=True, backoff=600))
    async def job(n: int):
        runs.append(n)
        if len(runs) == 1:
            raise RetryAfter(600)

    async def stand_in_line(count):
        return (await locks.inspect("rate:api")).waiting == count

    await start()
    handles = [await app.send(job, 0)]
    await until(lambda: stand_in_line(1))
    handles.append(await app.send(job, 1))
    await until(lambda: stand_in_line(2))
    assert runs == [0]
    await locks.force_release("rate:api")
    await asyncio.gather(*map(app.result, handles))
    assert runs == [0, 0, 1]


async def test_the_lock_is_free_while_its_task_waits_to_run_again(unparked, locks):
    (app, start), runs = unparked, []

    @app.job(locks.without_overlapping("k", shared=True, backoff=600))
    async def job():
        runs.append(time.monotonic())
        if len(runs) == 1:
            raise RetryAfter(3)

    await start()
    sending = asyncio.create_task(app.send(job))
    await until(lambda: runs)
    async with locks.lock("k"):
        taken = time.monotonic()
    await app.result(await sending)
    assert taken < runs[0] + AT_ONCE and 3 <= runs[1] - runs[0] < 3 + AT_ONCE


async def test_max_wait_ends_a_task_that_is_not_parked(unparked, locks):
    app, start = unparked

    @app.job(locks.rate_limited(limit=100, per=0.1, max_wait=0.3))
    async def job():
        raise RetryAfter(0.1)

    await start()
    with pytest.raises(LockBusy, match="max_wait"):
        await app.result(await app.send(job))
