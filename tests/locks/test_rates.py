import asyncio
import pickle
import time

import pytest

from aiolocks import LockBusy, RateWindow, RetryAfter
from testbed.processes import until
from testbed.servers import Cluster, leftovers

from ..helpers import (
    AT_ONCE,
    TURN,
    cancel,
    crowd_that_dies,
    names,
    real_too,
    take,
    virtual,
    waiting,
)

pytestmark = virtual


async def permit(locks, key="api", then=None, **options):
    async with locks.rate_limit(key, **options):
        return then() if then else time.monotonic()


@pytest.fixture(autouse=True)
def without_old_charges(locks, server):
    """A charge outlives its test, and goes when its window has passed."""
    yield
    charges = server.client.keys("*:rate:*")
    assert all(server.client.pttl(name) != -1 for name in charges)
    server.client.flushall()


@real_too
async def test_a_burst_is_allowed_and_then_it_says_when_to_come_back(locks):
    for cost in (4, 5, 1):
        await permit(locks, limit=10, per=60, cost=cost, wait=0)
    with pytest.raises(LockBusy, match="'rate:api' is at its limit") as caught:
        await permit(locks, limit=10, per=60, wait=0.05)
    assert 50 < pickle.loads(pickle.dumps(caught.value)).retry_after <= 60.01
    snapshot = await locks.inspect("rate:api")
    assert (snapshot.windows, snapshot.waiting) == ((RateWindow(60, 10, 10),), 0)


@real_too
async def test_no_window_is_over_the_limit_by_the_servers_clock(make_locks, server, virtual_loop):
    nodes = [server] if virtual_loop else server.companions.enter_context(Cluster()).nodes
    clients, seen = [make_locks(nodes[0].url), make_locks(nodes[0].url)], {}

    def read_log():
        for node in nodes:
            for name in node.client.keys("*:log:*"):
                seen.update(node.client.zrange(name, 0, -1, withscores=True))

    await asyncio.gather(
        *(
            permit(clients[n % 2], then=read_log, limit=6, per=0.3, cost=1 + n % 3)
            for n in range(24)
        )
    )
    charges = [(at, int(entry.split(":")[0])) for entry, at in seen.items()]
    # On real time, a few may have left the log before a busy machine read it.
    assert len(charges) >= (24 if virtual_loop else 20)
    for start, _ in charges:
        assert sum(cost for at, cost in charges if start <= at < start + 300_000) <= 6


async def test_a_large_cost_is_not_starved_and_nobody_polls(locks, other, server):
    order = []
    await permit(locks, limit=5, per=0.5)
    large = asyncio.create_task(
        permit(other, then=lambda: order.append(5), limit=5, per=0.5, cost=5)
    )
    await waiting(locks, "rate:api", 1)
    before = server.script_calls
    await asyncio.gather(large, permit(locks, then=lambda: order.append(1), limit=5, per=0.5))
    assert order == [5, 1]
    assert server.script_calls - before < 15


async def test_a_lock_and_two_periods_on_one_key_are_all_apart(locks):
    async def both():
        async with locks.rate_limit("api", limit=3, per=60, wait=0):
            await permit(locks, limit=1, per=0.05)

    async with locks.lock("api"), locks.lock("rate:api"):
        for _ in range(3):
            await both()
        assert await names(locks) == ["api", "rate:api", "rate:api"]
    with pytest.raises(LockBusy):
        await both()
    await take(locks, "api", wait=0)


@real_too
async def test_a_pause_only_lengthens_and_release_ends_it(locks):
    await locks.pause("api", 100)
    await locks.pause("api", 1)
    with pytest.raises(LockBusy) as caught:
        await permit(locks, limit=5, per=1, wait=0)
    assert caught.value.retry_after > 90
    waiter = asyncio.create_task(permit(locks, limit=5, per=1))
    await waiting(locks, "rate:api", 1)
    assert await locks.force_release("rate:api")
    await asyncio.wait_for(waiter, 5)


async def test_retry_after_in_a_block_pauses_its_rate(locks):
    with pytest.raises(RetryAfter):
        async with locks.rate_limit("api", limit=5, per=1):
            raise RetryAfter(0.3)
    began = time.monotonic()
    assert await permit(locks, limit=5, per=1) - began == pytest.approx(0.3, abs=AT_ONCE)


async def test_a_lost_reply_or_a_cancellation_charges_nothing_more(make_locks, locks, proxy):
    far = make_locks(proxy.url)
    proxy.drop_reply_to('"rates.enter"')
    await permit(far, limit=5, per=60, cost=2)
    proxy.delay = 0.3
    task = asyncio.create_task(permit(far, limit=5, per=60))

    async def used(count):
        return (await locks.inspect("rate:api")).windows[0].used == count

    await until(lambda: used(3))
    await cancel(task)
    await until(lambda: used(2))
    assert proxy.replies_dropped == 1


async def test_dead_waiters_are_never_charged(locks, make_locks, proxy):
    doomed = make_locks(proxy.url, ttl=1)
    await locks.pause("api", 100)
    async with crowd_that_dies(proxy, 9, lambda: permit(doomed, limit=2, per=60)):
        await waiting(locks, "rate:api", 9)
        proxy.go_down()
        await locks.force_release("rate:api")
        await permit(locks, limit=2, per=60, cost=2, wait=TURN + AT_ONCE)


@real_too
async def test_a_rate_leaves_nothing_once_its_window_has_passed(locks, server):
    await asyncio.gather(*(permit(locks, limit=2, per=0.1) for _ in range(5)))
    await until(lambda: not leftovers(server))


def test_in_sync_code(locks):
    with locks.rate_limit("api", limit=1, per=60):
        pass
    with pytest.raises(LockBusy), locks.rate_limit("api", limit=1, per=60, wait=0):
        pytest.fail("ran over the limit")


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"cost": 0}, "cost"),
        ({"cost": -1}, "cost"),
        ({"cost": 1.5}, "cost"),
        ({"cost": 11}, "never fit"),
        ({"limit": None}, "limit"),
        ({"per": 0}, "per"),
    ],
)
def test_bad_options_name_their_cause(locks, options, text):
    with pytest.raises((TypeError, ValueError), match=text):
        locks.rate_limit("api", **{"limit": 10, "per": 1, **options})
