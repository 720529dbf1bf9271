"""On a hot key, the next job in the same worker starts before Redis confirms the hand-off."""

import asyncio

import pytest

from aiolocks import LockLost, current_lease
from aiolocks.store import script
from testbed.processes import until

from ..conftest import Events


@pytest.fixture
async def hot(make_app, make_locks, proxy, framework, monkeypatch):
    """Two jobs. The first calls `when_ready` once the second is its heir."""
    source = script.source().replace(b"BRIEF_MS = 50", b"BRIEF_MS = 60000")
    monkeypatch.setattr(script, "source", lambda: source)
    monkeypatch.setattr(script, "digest", script.digest.__wrapped__)
    monkeypatch.setattr("aiolocks.leases.waiter.HEIR_FOR", 10)
    monkeypatch.setattr("aiolocks.jobs.run.LINGER", 10)
    locks = make_locks(proxy.url)
    app = make_app(locks, **{"park": True} if framework == "taskiq" else {})
    events, fences = Events(locks), []

    async def run(when_ready, heir):
        @app.job(locks.without_overlapping("k", shared=True, backoff=600))
        async def job(n: int):
            fences.append(current_lease().fence)
            if n == 0:
                await until(lambda: current_lease()._hold.heir)
                await when_ready()
            elif n == 1:
                await heir()

        await app.start_worker()
        lease, handles = await locks.acquire("k", ttl=60), []
        for n in range(2):
            handles.append(await app.send(job, n))
            await events.wait("deferred", n + 1)
        events.clear()
        await lease.release()
        outcomes = await asyncio.gather(*map(app.result, handles), return_exceptions=True)
        assert fences == sorted(set(fences))
        return outcomes, [event.name for event in events if event.job]

    return run


async def test_it_starts_while_redis_cannot_hear(hot, proxy):
    async def go_silent():
        proxy.silent = True

    async def heir():
        assert proxy.silent
        proxy.come_back()

    assert await hot(go_silent, heir) == ([None, None], ["acquired", "released"] * 2)


async def test_it_is_stopped_if_the_lease_that_it_took_over_was_gone(hot, server):
    async def forget_the_lock():
        server.client.delete(*server.client.keys("aiolocks:*:k"), *server.client.keys("*:due"))

    (first, heir), names = await hot(forget_the_lock, asyncio.Event().wait)
    assert first is None and isinstance(heir, LockLost) and names.count("lost") == 2
