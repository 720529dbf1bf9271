import asyncio

import pytest

from aiolocks import LockLost, current_lease
from aiolocks.testing import bypass, capture, use_server
from testbed.processes import free_port
from testbed.servers import block_until

from ..helpers import names, take


@pytest.fixture
def production(make_locks):
    return make_locks(f"redis://127.0.0.1:{free_port()}")


async def test_use_server_moves_decorated_functions_and_moves_back(production, make_locks, server):
    @production.without_overlapping("k", shared=True)
    async def job():
        return await names(make_locks(namespace="test"))

    before = repr(production)
    with use_server(production, server.url, namespace="test"):
        assert await job() == ["k"]
    assert repr(production) == before


async def test_bypass_needs_no_redis(production, make_app):
    app, together = make_app(production), asyncio.Barrier(2)

    @app.job(production.unique(), production.without_overlapping(ordered=True))
    async def job():
        await together.wait()
        return current_lease().fence

    with bypass(production):
        await app.start_worker()
        handles = [await app.send(job), await app.send(job)]
        assert len(set(await asyncio.gather(*map(app.result, handles)))) == 2
        lease = await production.acquire("k", ttl=5)
        async with await production.restore("k", lease.token) as restored:
            await restored.extend(5)
        assert await names(production) == [] and not await production.force_release("k")
        await app.stop_workers()


async def test_bypass_drops_no_duplicate_of_those_that_are_sent_together(production):
    taskiq = pytest.importorskip("taskiq")
    from aiolocks.integrations.taskiq import LockMiddleware

    broker, runs = taskiq.InMemoryBroker().with_middlewares(LockMiddleware(production)), []

    @broker.task
    @production.unique("x")
    async def job(n):
        runs.append(n)

    async def send(n):
        for _ in range(n):
            await asyncio.sleep(0)
        await job.kiq(n)

    with bypass(production):
        await asyncio.gather(*map(send, range(40)))
        await broker.wait_all()
    assert sorted(runs) == list(range(40))


async def test_capture(locks):
    with capture(locks) as everything, capture(locks, "released") as released:
        await take(locks, "inside")
    await take(locks, "outside")
    assert [(event.name, event.key) for event in everything] == [
        ("acquired", "inside"),
        ("released", "inside"),
    ]
    assert released == everything[1:]


async def test_under_bypass_force_release_makes_a_lease_lost(production):
    with bypass(production), pytest.raises(LockLost):
        async with production.lock("k"):
            await production.force_release("k")
            pytest.fail("went on without the lock")

    def in_a_thread():
        with production.lock("k") as lease:
            assert asyncio.run(production.force_release("k"))
            block_until(lambda: lease.lost)

    with bypass(production), pytest.raises(LockLost):
        await asyncio.to_thread(in_a_thread)


async def test_bypass_lets_every_rate_and_debounced_job_through(production, make_app):
    app = make_app(production)

    @app.job(production.debounced(quiet=60), production.rate_limited(limit=1, per=60))
    async def job():
        return "ran"

    with bypass(production):
        await app.start_worker()
        handles = [await app.send(job), await app.send(job)]
        assert await asyncio.gather(*map(app.result, handles)) == ["ran", "ran"]
        await app.stop_workers()
