import asyncio

import pytest

from aiolocks import LockError, LockReentry
from testbed.apps import environment, stock_workers
from testbed.processes import until

from ..helpers import waiting
from . import sync_app

POOLS = {"threads": [], "processes": ["--use-process-pool", "--max-process-pool-processes", "3"]}


@pytest.fixture(params=POOLS)
async def start(request, server, locks, spawn):
    apps = []

    async def start(ttl=30, **options):
        env = environment("taskiq", server.url, ttl=ttl, flags=POOLS[request.param], **options)
        spawn(*await stock_workers(1, sync_app.__name__, env))
        apps.append(sync_app.build(env))
        return apps[0]

    yield start
    await until(lambda: not server.client.keys("aiolocks:*:running:*"))
    await apps[0].close()
    await apps[0].locks.aclose()


async def test_they_do_not_overlap_each_other_or_a_direct_call(start):
    app = await start()
    queued = [app.result(await app.work.kiq(n)) for n in range(15)]
    direct = [asyncio.to_thread(app.work, n) for n in range(5)]
    assert {tuple(each) for each in await asyncio.gather(*queued, *direct)} == {(1, False)}


async def test_the_lock_outlasts_a_timeout(start, locks, server):
    app = await start(ttl=2)
    await app.result(await app.work.kiq(0))  # the pool is up
    with pytest.raises(TimeoutError):
        await app.result(await app.work.kicker().with_labels(timeout=0.5).kiq(1, wait=True))
    following = await app.work.kiq(2)
    await waiting(locks, "k", 1)
    await asyncio.sleep(2.5)  # longer than a lease
    assert server.client.lrange("started", 0, -1) == ["0", "1"]
    server.client.set("finish", 1)
    assert list(await app.result(following)) == [1, False]


async def test_the_body_can_see_that_its_lease_is_lost(start, locks, server):
    app = await start(ttl=2)
    handle = await app.work.kiq(1, wait=True)
    await until(lambda: server.client.exists("started"))
    await locks.force_release("k")
    assert list(await app.result(handle)) == [1, True]


async def test_a_worker_without_the_middleware_says_so(start):
    app = await start(middleware=False)
    with pytest.raises(LockError, match="LockMiddleware"):
        await app.result(await app.work.kiq(1))


async def test_a_direct_call_that_would_wait_for_its_own_caller(locks):
    @locks.without_overlapping("k", shared=True)
    def work(again: bool):
        return again and work(False)

    with pytest.raises(LockReentry):
        await asyncio.to_thread(work, True)
    async with locks.lock("k"):
        with pytest.raises(LockReentry):
            work(False)
