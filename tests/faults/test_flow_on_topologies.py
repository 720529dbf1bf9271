"""Rates, pauses, debounce and several keys, across a Sentinel failover and on a cluster."""

import asyncio
import time
from functools import partial

import pytest
from redis.asyncio import Sentinel
from redis.crc import key_slot

from aiolocks import JobSkipped, LockBusy, RetryAfter
from testbed.processes import until
from testbed.servers import Cluster, Sentinels

from ..conftest import Events
from ..helpers import waiting
from .test_topologies import is_primary

KEYS = ["account:1", "account:2", "account:3"]
USED, PAUSED, DEBOUNCED = "rate:used", "rate:paused", "debounce:reindex:doc"


async def fail_over(group, locks):
    await asyncio.to_thread(group.primary.client.set, "written last", 1)
    await until(lambda: group.replica.client.exists("written last"))
    group.primary.kill()
    await until(lambda: is_primary(group.replica), timeout=40)


async def move_slots(cluster, locks):
    shards = {locks._space.layout.shard(key) for key in (*KEYS, USED, PAUSED, DEBOUNCED)}
    for shard in shards:
        assert await asyncio.to_thread(cluster.move, key_slot(shard.encode()))


@pytest.fixture(params=["sentinel", "cluster"])
def topology(request):
    """What to connect to, and the function that moves the data to another server."""
    if request.param == "cluster":
        with Cluster() as cluster:
            yield cluster.url, partial(move_slots, cluster)
    else:
        with Sentinels() as group:
            yield Sentinel(group.addresses).master_for(group.service), partial(fail_over, group)


async def enter(block):
    async with block as entered:
        return entered


async def test_flow_control_carries_on_when_its_data_moves(
    topology, make_locks, make_app, framework
):
    redis, move = topology
    locks, other = make_locks(redis, ttl=60), make_locks(redis, ttl=60)
    app = make_app(locks, **({"park": True} if framework == "taskiq" else {}))
    events, may_end, runs, calls = Events(locks), asyncio.Event(), [], []
    used = partial(other.rate_limit, "used", limit=2, per=600)

    @app.job(locks.debounced("doc", quiet=0.1, backoff=600))
    async def reindex(version: int):
        runs.append(version)
        await may_end.wait()

    @app.job(locks.rate_limited("paused", limit=100, per=0.1, shared=True, backoff=600))
    async def call(n: int):
        calls.append((n, time.monotonic()))
        if len(calls) == 1:
            raise RetryAfter(0.3)

    await app.start_worker()
    await locks.pause("paused", 600)
    jobs = [await app.send(call, 0), await app.send(reindex, 0)]
    await until(lambda: runs)
    superseded = await app.send(reindex, 1)
    await until(lambda: {PAUSED, DEBOUNCED} <= {e.key for e in events.named("deferred")})
    await enter(used(cost=2))
    async with locks.lock_all(KEYS) as before:
        for_keys = asyncio.create_task(enter(other.lock_all(KEYS[::-1])))
        for_rate = asyncio.create_task(enter(used()))
        await waiting(locks, KEYS[0], 1)
        await waiting(locks, USED, 1)

        await move(locks)

        for lease in before.values():
            await lease.extend(60)
        for block in (used(wait=0), other.rate_limit("paused", limit=100, per=0.1, wait=0)):
            with pytest.raises(LockBusy) as refusal:
                await enter(block)
            assert refusal.value.retry_after > 400
        jobs.append(await app.send(reindex, 2))
        assert not (for_keys.done() or for_rate.done() or calls) and runs == [0]

    may_end.set()
    assert await locks.force_release(USED) and await locks.force_release(PAUSED)
    # They are woken: a heartbeat would take 20 s, and a backoff 600.
    after, _ = await asyncio.wait_for(asyncio.gather(for_keys, for_rate), 10)
    assert all(after[key].fence > before[key].fence for key in KEYS)
    await asyncio.gather(*map(app.result, jobs))
    with pytest.raises(JobSkipped):
        await app.result(superseded)
    (_, refused), (_, again) = calls
    assert runs == [0, 2] and again - refused >= 0.3
    await app.close()
    for each in (locks, other):
        await each.aclose()
