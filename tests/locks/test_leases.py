"""Staying alive, and being stopped."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack

import pytest

from aiolocks import LockBusy, LockLost, Locks
from testbed.processes import python, until
from testbed.servers import leftovers

from ..conftest import Events
from ..helpers import (
    AT_ONCE,
    cancel,
    crowd_that_dies,
    held,
    is_free,
    keep,
    real,
    subscribed,
    take,
    virtual,
    waiting,
)

pytestmark = virtual

HOLDER = """if True:
    import asyncio, sys, aiolocks
    locks = aiolocks.Locks(sys.argv[1], ttl=1)
    async def hold():
        async with locks.lock("k") as lease:
            print("holding", lease.fence)
            await asyncio.sleep(60)
    asyncio.run(hold())"""


async def test_a_dead_holders_key_passes_on_with_no_new_traffic(locks, make_locks, proxy):
    doomed = make_locks(proxy.url, ttl=1)
    async with crowd_that_dies(proxy, 1, lambda: keep(doomed, "k")):
        await held(locks, "k")
        waiter = asyncio.create_task(take(locks, "k"))
        await waiting(locks, "k", 1)
        proxy.go_down()
        await asyncio.wait_for(waiter, 1 + AT_ONCE)  # the waiter's own heartbeat is 10 s away


async def test_dead_waiters_cost_one_ttl_in_all(locks, make_locks, proxy):
    doomed, lease = make_locks(proxy.url, ttl=1), await locks.acquire("k", ttl=30)
    async with crowd_that_dies(proxy, 500, lambda: keep(doomed, "k")):
        await waiting(locks, "k", 500)
        waiter = asyncio.create_task(take(locks, "k"))
        await waiting(locks, "k", 501)
        proxy.go_down()
        await lease.release()
        await asyncio.wait_for(waiter, 1 + AT_ONCE)


async def test_a_live_holder_and_its_waiter_last_many_leases(locks, other):
    async with locks.lock("k", ttl=0.5) as lease:
        first = asyncio.create_task(take(other, "k", ttl=0.5))
        await waiting(locks, "k", 1)
        second = asyncio.create_task(take(other, "k"))
        await until(lambda: time.monotonic() - lease._hold.since > 2.5)
        assert not (lease.lost or first.done())
    assert lease.fence < (await first).fence < (await second).fence


async def test_a_waiter_that_lapsed_gets_its_place_back(locks, make_locks, proxy):
    async with locks.lock("k"):
        first = asyncio.create_task(take(make_locks(proxy.url), "k", ttl=0.3))
        await waiting(locks, "k", 1)
        proxy.go_down()
        await waiting(locks, "k", 0)
        second = asyncio.create_task(take(locks, "k"))
        await waiting(locks, "k", 1)
        proxy.come_back()
        await waiting(locks, "k", 2)
    assert (await first).fence < (await second).fence


async def test_a_grant_that_lapsed_before_it_was_heard_of_is_ignored(locks, other):
    async with locks.lock("k") as lease:
        task = asyncio.create_task(take(other, "k"))
        await waiting(locks, "k", 1)
        (waiter,) = other._space.loop_state().waiters.values()
        await until(lambda: waiter.ticket)
        waiter.granted(lease.fence)
        await until(lambda: waiter._news == "nothing" or task.done())
        assert not task.done()
    await task


async def test_a_briefly_blocked_loop_costs_nothing(locks):
    async with locks.lock("k", ttl=2) as lease:
        time.sleep(0.9)
        await asyncio.sleep(1.3)  # past the end of the first lease
        assert not lease.lost


@pytest.mark.parametrize("awaits_afterwards", [True, False])
async def test_a_loop_blocked_past_the_lease_is_no_success(locks, events, awaits_afterwards):
    with pytest.raises(LockLost, match="ran out"):
        async with locks.lock("k", ttl=0.2) as lease:
            time.sleep(0.3)
            assert lease.lost
            if awaits_afterwards:
                await asyncio.Event().wait()
    assert [event.name for event in events] == ["acquired", "lost"]
    assert asyncio.current_task().cancelling() == 0


async def test_a_holder_is_stopped_at_its_next_renewal(locks, events, server):
    holder = asyncio.create_task(keep(locks, "k", ttl=1.5))
    await held(locks, "k")
    server.client.flushall()
    with pytest.raises(LockLost, match="no longer has"):
        await asyncio.wait_for(holder, 1.5 / 3 + AT_ONCE)
    assert events.named("lost")[0].reason == "taken"


async def test_a_loss_noticed_at_exit_raises(locks, server):
    with pytest.raises(LockLost):
        await take(locks, "k", server.client.flushall)


async def test_swallowing_the_cancellation_still_raises(locks, other):
    with pytest.raises(LockLost):
        async with locks.lock("k", ttl=1):
            with pytest.raises(asyncio.CancelledError):
                await asyncio.shield(other.force_release("k"))
                await asyncio.Event().wait()


async def test_max_hold_stops_the_block_and_releases_once_it_has_unwound(locks, other, events):
    with pytest.raises(LockLost, match="max_hold"):
        async with locks.lock("k", max_hold=0.1):
            try:
                await asyncio.Event().wait()
            finally:
                while_unwinding = await other.inspect("k")
    assert while_unwinding.holders
    assert await is_free(other, "k")
    assert events.named("lost")[0].reason == "max_hold"


async def test_a_block_that_never_unwinds_from_max_hold_lapses(locks, other):
    with pytest.raises(LockLost):
        async with locks.lock("k", max_hold=0.1, ttl=0.5):
            with pytest.raises(asyncio.CancelledError):
                await asyncio.Event().wait()
            await asyncio.create_task(take(other, "k", wait=0.5))


async def test_two_tasks_share_a_lock_object_and_the_stale_one_frees_nothing(locks, server):
    lock, second_holds, first_left = locks.lock("k"), asyncio.Event(), asyncio.Event()

    async def second():
        async with lock as lease:
            second_holds.set()
            await first_left.wait()
            assert [holder.token for holder in await held(locks, "k")] == [lease.token]

    with pytest.raises(LockLost):
        async with lock:
            server.client.flushall()
            task = asyncio.create_task(second())
            await second_holds.wait()
    first_left.set()
    await task


async def test_a_stale_lease_changes_nothing(locks):
    stale = await locks.acquire("k", ttl=0.05)
    fresh = await locks.acquire("k", ttl=20)
    with pytest.raises(LockLost):
        await stale.extend(1)
    assert await stale.release() is False
    (holder,) = await held(locks, "k")
    assert holder.token == fresh.token and holder.time_left > 10
    await fresh.release()


@real
async def test_a_frozen_holder_is_told_and_frees_nothing(locks, other, server, spawn):
    frozen = spawn(python(HOLDER, server.url))
    await frozen.says("holding")
    frozen.freeze()
    async with locks.lock("k") as lease:
        frozen.thaw()
        assert await frozen.exited() == 1
        assert "LockLost" in frozen.output
        assert int(frozen.output.split()[1]) < lease.fence
        with pytest.raises(LockBusy):
            await asyncio.create_task(take(other, "k", wait=0))


async def test_an_acquired_lease_is_renewed_by_async_with(locks):
    lease = await locks.acquire("k", ttl=0.6)
    async with lease:
        await asyncio.sleep(1.3)  # two leases
        assert not lease.lost
    assert await is_free(locks, "k")
    with pytest.raises(LockLost):
        async with lease:
            pytest.fail("ran without the lock")


# The clock is replaced before aiolocks is imported, since a module may bind the function itself.
WRONG_CLOCK = """if True:
    import sys, time
    real, skew = time.time, float(sys.argv[2])
    time.time = lambda: real() + skew
    time.time_ns = lambda: int(time.time() * 1e9)

    import asyncio, aiolocks
    locks = aiolocks.Locks(sys.argv[1], ttl=2)
    async def main():
        global skew
        async with locks.lock("k") as lease:
            print(lease.fence, "holding")
            skew = -skew
            while not (await locks.inspect("k")).waiting:
                await asyncio.sleep(0.01)
            await asyncio.sleep(2.5)  # longer than the lease
            assert not lease.lost
        await locks.aclose()
    asyncio.run(main())"""


@real
@pytest.mark.parametrize("skew", [-600, 600], ids=["jumps forward", "jumps back"])
async def test_a_wrong_wall_clock_changes_nothing(locks, server, spawn, skew):
    before = await take(locks, "k")
    holder = spawn(python(WRONG_CLOCK, server.url, skew))
    await holder.says("holding")
    assert 0 < (await held(locks, "k"))[0].time_left <= 2
    after = await take(locks, "k", wait=15)
    assert await holder.exited() == 0, holder.output
    assert before.fence < int(holder.output.split()[0]) < after.fence < before.fence + 60 * 10**6


async def test_closing_under_a_holder_does_not_cost_it_the_lock(make_locks):
    locks = make_locks(ttl=0.6)
    events, holder = Events(locks), asyncio.create_task(keep(locks, "k"))
    await held(locks, "k")
    await locks.aclose()
    await asyncio.sleep(1)  # longer than the lease
    assert not events.named("lost")
    await cancel(holder)


@real
async def test_sync_code_can_extend_and_release_through_a_loop_of_its_own(locks):
    async with locks.lock("k") as lease:
        await asyncio.to_thread(asyncio.run, lease.extend(21))
        async with locks.lock("other", ttl=0.6) as other:
            await asyncio.sleep(1)  # longer than its lease
            assert not other.lost
        assert await asyncio.to_thread(asyncio.run, lease.release())


async def test_a_restored_twin_does_not_hide_a_loss_from_the_original(locks):
    async def use_twin(token):
        async with await locks.restore("k", token):
            pass

    with pytest.raises(LockLost):
        async with asyncio.timeout(1 / 3 + AT_ONCE), locks.lock("k", ttl=1) as lease:
            await asyncio.create_task(use_twin(lease.token))
            await asyncio.Event().wait()


async def test_a_long_lease_notices_a_loss_as_soon_as_a_usual_one(make_locks, server):
    locks = make_locks(ttl=1)
    await subscribed(locks)
    with pytest.raises(LockLost):
        async with asyncio.timeout(1 / 3 + AT_ONCE), await locks.acquire("k", ttl=3600):
            server.client.flushall()
            await asyncio.Event().wait()


@real
async def test_a_grant_that_was_taken_away_before_it_was_heard_of(locks, server):
    async def replace_it(token):
        await (await rival.restore("k", token)).release()
        await rival.force_release("k")
        return await rival.acquire("k", ttl=20, wait=0)

    await subscribed(locks)
    rival, first = Locks(server.url), await locks.acquire("k", ttl=20)
    waiter = asyncio.create_task(take(locks, "k"))
    await waiting(locks, "k", 1)
    with ThreadPoolExecutor() as thread:  # this loop stands still meanwhile
        third = thread.submit(asyncio.run, replace_it(first.token)).result()
    await waiting(locks, "k", 1)
    await (await locks.restore("k", third.token)).release()
    assert (await waiter).fence > third.fence


@pytest.mark.parametrize("enter", [asyncio.gather, lambda entry: asyncio.wait_for(entry, 5)])
async def test_a_block_that_was_entered_in_a_helper_task_is_stopped(locks, other, enter):
    with pytest.raises(LockLost):
        async with asyncio.timeout(1 / 3 + AT_ONCE), AsyncExitStack() as stack:
            await enter(stack.enter_async_context(locks.lock("k", ttl=1)))
            await asyncio.shield(other.force_release("k"))
            await asyncio.Event().wait()
    assert asyncio.current_task().cancelling() == 0


async def test_one_try_gets_past_any_number_of_dead_waiters(locks, make_locks, proxy, server):
    doomed = make_locks(proxy.url, ttl=1)
    async with crowd_that_dies(proxy, 2001, lambda: keep(doomed, "k")):
        await waiting(locks, "k", 2000)
        proxy.go_down()
        await asyncio.sleep(1 + AT_ONCE)  # a look at the key would start clearing them away
        await take(locks, "k", wait=0)
        assert not leftovers(server)


INTERRUPTED = """if True:
    import random, signal, sys, time, aiolocks
    locks, chance, count = aiolocks.Locks(sys.argv[1]), random.Random(1), 0
    class Alarm(BaseException): pass
    def ring(*_): raise Alarm
    @locks.without_overlapping("k{n}", shared=True)
    def work(n): pass
    work(0)
    signal.signal(signal.SIGALRM, ring)
    while count < 1000:
        try:
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(0.00001, 0.001))
            for _ in range(100):
                work(count)
        except Alarm:
            count += 1
    work(count - 1)
    print("done")
    time.sleep(60)"""


@real
async def test_interrupted_sync_calls_strand_nothing(locks, server, spawn):
    process = spawn(python(INTERRUPTED, server.url))
    await process.says("done")
    await until(lambda: not leftovers(server), timeout=5)  # far less than a lease
    assert process.alive
