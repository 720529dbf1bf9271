"""Connections that are cut, go silent, or lose a reply."""

import asyncio

import pytest

from aiolocks import LockLost, LockUnavailable
from testbed.processes import until

from ..conftest import Events
from ..helpers import (
    Overlaps,
    cancel,
    held,
    is_free,
    own_server,
    real,
    real_too,
    subscribed,
    take,
    virtual,
    waiting,
)

pytestmark = [virtual, pytest.mark.each_env]

OUTAGES = {
    "down": lambda proxy: proxy.go_down(),
    "silent": lambda proxy: setattr(proxy, "silent", True),
}


@pytest.fixture
def far(make_locks, proxy):
    return make_locks(proxy.url)


@pytest.fixture(params=OUTAGES)
def outage(request, proxy):
    yield lambda: OUTAGES[request.param](proxy)
    proxy.come_back()


async def test_a_short_outage_is_survived_a_long_one_is_a_loss(far, locks, proxy, outage):
    overlaps = Overlaps()

    async def hold():
        async with far.lock("k", ttl=2):
            await overlaps.visit(seconds=60)

    holder = asyncio.create_task(hold())
    (first,) = await held(locks, "k")
    await asyncio.sleep(0.5)  # to just before the first renewal
    outage()
    await asyncio.sleep(0.9)
    proxy.come_back()
    await asyncio.sleep(1)  # past the end of the first lease
    assert not holder.done() and (await held(locks, "k"))[0].token == first.token
    outage()
    async with locks.lock("k"):
        assert not overlaps.now[None], "it still ran when the next one came in"
    proxy.come_back()
    with pytest.raises(LockLost):
        await holder
    async with far.lock("k", ttl=0.8) as lease:
        await asyncio.sleep(1.2)
        assert not lease.lost


async def test_it_fails_closed_within_seconds_and_waiters_find_their_way_back(
    far, locks, proxy, outage
):
    async with locks.lock("k"):
        waiter = asyncio.create_task(take(far, "k", ttl=3))
        await waiting(locks, "k", 1)
        outage()
        async with asyncio.timeout(5.5):
            with pytest.raises(LockUnavailable, match=r"'other'.*simulated:6379"):
                await take(far, "other", lambda: pytest.fail("ran unlocked"))
    assert not waiter.done()
    proxy.come_back()
    await asyncio.wait_for(waiter, 1)


@real_too
async def test_a_grant_that_is_published_during_a_cut_is_not_missed(far, locks, proxy):
    async with locks.lock("k"):
        waiter = asyncio.create_task(take(far, "k"))
        await waiting(locks, "k", 1)
        proxy.go_down()
    proxy.come_back()
    await asyncio.wait_for(waiter, 5)  # its next heartbeat is 10 s away


@real
async def test_a_silent_wake_up_connection_is_replaced(far, proxy, server, monkeypatch):
    monkeypatch.setattr("aiolocks.store.subscriber.PING_EVERY", 0.1)
    monkeypatch.setattr("aiolocks.store.subscriber.CONNECT_TIMEOUT", 0.3)
    await subscribed(far)
    channel = far._space.layout.process_channel(far._space.loop_state().store.link.caller)
    await until(lambda: any(c["cmd"] == "ping" for c in server.client.client_list("pubsub")))
    proxy.silent = True
    await until(lambda: not server.client.pubsub_channels(channel))
    proxy.silent = False
    await until(lambda: server.client.pubsub_channels(channel))


async def test_a_release_that_cannot_be_delivered_fails_nothing_and_arrives_later(
    far, locks, proxy
):
    events = Events(far)
    await take(far, "k", proxy.go_down)
    assert [event.name for event in events] == ["acquired", "released"]
    assert not await is_free(locks, "k")
    proxy.come_back()
    await until(lambda: is_free(locks, "k"), timeout=0.5)


@real_too
@pytest.mark.parametrize("operation", ["enter", "renew", "release"])
async def test_a_lost_reply_changes_nothing(far, locks, proxy, operation):
    events = Events(far)
    proxy.drop_reply_to(f'"locks.{operation}"')
    async with far.lock("k") as lease:
        await lease.extend(10)
        assert [holder.fence for holder in await held(locks, "k")] == [lease.fence]
        waiter = asyncio.create_task(take(locks, "k"))
        await waiting(locks, "k", 1)
    await waiter
    assert proxy.replies_dropped == 1
    assert [event.name for event in events] == ["acquired", "released"]


JOB_OPERATIONS = (
    "claims.claim claims.pass_claim places.reserve places.expect locks.enter places.park"
)


@pytest.mark.parametrize("operation", [*JOB_OPERATIONS.split(), "calls.take", "locks.release"])
async def test_a_lost_reply_changes_nothing_for_jobs(
    make_app, framework, far, locks, proxy, operation
):
    app, events, runs = (
        make_app(far, **{"park": True} if framework == "taskiq" else {}),
        Events(far),
        [],
    )

    @app.job(far.unique(), far.without_overlapping("k", shared=True, ordered=True, backoff=600))
    async def job(n: int):
        runs.append(n)

    proxy.drop_reply_to(f'"{operation}"')
    async with locks.lock("k"):
        handles = [await app.send(job, n) for n in range(3)]
        await app.start_worker()
        await events.wait("deferred", 3)
    await asyncio.gather(*map(app.result, handles))
    assert (runs, proxy.replies_dropped) == ([0, 1, 2], 1)
    assert {event.name for event in events} == {"deferred", "acquired", "released"}


@pytest.mark.parametrize("on_busy", ["defer", "skip"])
async def test_redis_unreachable_at_the_start_of_a_job_counts_as_blocked(
    make_app, framework, far, proxy, errors, on_busy
):
    # Behind the proxy, the locks do not look as if they were on the broker's Redis.
    app, events = make_app(far, **{"park": True} if framework == "taskiq" else {}), Events(far)

    @app.job(far.without_overlapping(backoff=0.1, on_busy=on_busy), tries=1, timeout=1)
    async def job():
        return app.attempt

    proxy.go_down()
    handle = await app.send(job)
    await app.start_worker()
    await events.wait("deferred")
    proxy.come_back()
    assert await app.result(handle) == 1
    assert not errors()


@real
@own_server("appendonly yes", "appendfsync no")
async def test_a_restart_with_aof_and_a_script_flush_keep_holders_and_the_line(
    locks, other, server
):
    async with locks.lock("k") as lease:
        waiters = []
        for count in (1, 2):
            waiters.append(asyncio.create_task(take(other, "k")))
            await waiting(locks, "k", count)
        for upset in (server.restart, server.client.script_flush):
            upset()
            await lease.extend(30)
    first, second = await asyncio.gather(*waiters)
    assert lease.fence < first.fence < second.fence


@real
@own_server()
async def test_a_restart_that_forgets_the_lock_is_a_loss(locks, server):
    with pytest.raises(LockLost):
        await take(locks, "k", server.restart)


async def test_wait_is_not_overshot_by_much_in_an_outage(far, locks, proxy):
    async with locks.lock("k"):
        waiter = asyncio.create_task(take(far, "k", wait=1, ttl=1.5))
        await waiting(locks, "k", 1)
        proxy.silent = True
        async with asyncio.timeout(3.2):
            with pytest.raises(LockUnavailable):
                await waiter
        proxy.come_back()


async def test_the_release_of_a_long_lease_is_tried_for_as_long(far, locks, proxy, monkeypatch):
    monkeypatch.setattr("aiolocks.store.store.CLEAN_UP_FOR", 0)
    lease = await far.acquire("k", ttl=3600)
    proxy.go_down()
    assert await lease.release() is False  # not yet
    proxy.come_back()
    await until(lambda: is_free(locks, "k"), timeout=0.5)


@real_too
async def test_wake_ups_come_back_after_their_task_is_cancelled(locks, other):
    await take(locks, "k")
    await cancel(locks._space.loop_state().store.link.subscriber.task)
    async with other.lock("k"):
        waiter = asyncio.create_task(take(locks, "k"))
        await waiting(other, "k", 1)
    await asyncio.wait_for(waiter, 5)
