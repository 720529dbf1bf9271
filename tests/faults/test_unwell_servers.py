"""Servers that are full, read-only, loading, evicting or locked down."""

import asyncio
import os

import pytest

from aiolocks import LockUnavailable
from testbed.servers import Server, leftovers

from ..conftest import Events
from ..helpers import own_server, take, waiting

pytestmark = pytest.mark.each_env

STATES = {
    "is out of memory": (("CONFIG", "SET", "maxmemory", 1), ("CONFIG", "SET", "maxmemory", 0)),
    "is read-only": (("REPLICAOF", "127.0.0.1", 1), ("REPLICAOF", "NO", "ONE")),
}


@pytest.mark.parametrize("state", STATES)
async def test_it_fails_closed_and_loses_no_parked_job(make_app, make_locks, framework, state):
    with Server() as second:
        locks, runs = make_locks(second.url), []
        app, events = (
            make_app(locks, **{"park": True} if framework == "taskiq" else {}),
            Events(locks),
        )

        @app.job(locks.without_overlapping("k", shared=True, backoff=0.5))
        async def job(n: int):
            runs.append(n)

        await app.start_worker()
        lease = await locks.acquire("k", ttl=60)
        handles = [await app.send(job, n) for n in range(5)]
        await events.wait("deferred", 5)
        second.do(*STATES[state][0])
        with pytest.raises(LockUnavailable, match=state):
            await take(locks, "other", lambda: pytest.fail("ran unlocked"))
        second.do(*STATES[state][1])
        assert not runs and await lease.release()
        await asyncio.gather(*map(app.result, handles))
        assert sorted(runs) == list(range(5))
        await app.close()
        await locks.aclose()
        assert not leftovers(second)


@own_server("key-load-delay 200000")
async def test_a_server_that_is_still_loading(locks, server):
    lease = await locks.acquire("k", ttl=100)
    server.client.mset(
        {f"filler:{n}": os.urandom(2**21) for n in range(30)}
    )  # it answers each 2 MB
    server.client.save()
    server.kill()
    server.start(ready=["Server initialized"])
    with pytest.raises(LockUnavailable, match="is still loading"):
        await take(locks, "other")
    await server.process.says("DB loaded")
    assert await lease.release()


@own_server("maxmemory 100mb", "maxmemory-policy volatile-lru", "rename-command CONFIG ''")
async def test_one_warning_of_eviction_even_where_config_is_forbidden(locks, server, caplog):
    await take(locks, "k", lambda: server.do("CLIENT", "KILL", "TYPE", "normal"))
    (record,) = caplog.records
    assert "maxmemory-policy is volatile-lru" in record.getMessage()


@own_server("user app on >right ~aiolocks:* resetchannels &aiolocks:* +@all")
@pytest.mark.parametrize(
    ("login", "namespace", "text"),
    [("app:hunter2", "aiolocks", "user name or password"), ("app:right", "other", "denies access")],
)
async def test_a_refusal_is_quick_and_clear(make_locks, server, login, namespace, text):
    locks = make_locks(f"redis://{login}@127.0.0.1:{server.port}", namespace=namespace)
    async with asyncio.timeout(2):
        with pytest.raises(LockUnavailable, match=text) as caught:
            await take(locks, "k")
    assert login.partition(":")[2] not in str(caught.value)


@own_server("user app on >pw ~aiolocks:* resetchannels +@all")
async def test_without_channels_it_warns_and_is_only_slower(make_locks, server, caplog):
    first, second = (make_locks(f"redis://app:pw@127.0.0.1:{server.port}", ttl=1.5) for _ in "12")
    async with first.lock("k"):
        waiter = asyncio.create_task(take(second, "k"))
        await waiting(first, "k", 1)
    await waiter
    assert "denies SUBSCRIBE" in caplog.text


async def test_a_foreign_key_in_the_namespace_is_named_as_the_cause(locks, server):
    name = f"{locks._space.layout.shard('k')}lock:k"
    server.client.rpush(name, "x")
    with pytest.raises(LockUnavailable, match="not ours"):
        await take(locks, "k")
    server.client.delete(name)
    await take(locks, "k")
