import asyncio
import os
import pickle
import socket
from dataclasses import FrozenInstanceError
from datetime import timedelta

import pytest

import aiolocks
from aiolocks import LockBusy, LockError, LockLost, LockReentry, current_lease
from aiolocks.leases.waiter import FAR_BACK
from testbed.processes import python, until
from testbed.servers import leftovers

from ..helpers import (
    AT_ONCE,
    Overlaps,
    cancel,
    held,
    is_free,
    keep,
    names,
    own_server,
    real,
    real_too,
    take,
    virtual,
    waiting,
)

pytestmark = virtual


@real_too
async def test_no_update_is_lost(locks, other):
    balance = 0

    async def add(locks):
        nonlocal balance
        async with locks.lock("account"):
            seen = balance
            await asyncio.sleep(0.001)
            balance = seen + 1

    await asyncio.gather(*(add(each) for each in [locks, other] * 50))
    assert balance == 100


@real_too
async def test_inspect_describes_the_holder(locks, other):
    async with locks.lock("k", ttl=timedelta(seconds=20)) as lease:
        snapshot = await other.inspect("k")
    (holder,) = snapshot.holders
    assert (snapshot.key, snapshot.waiting) == ("k", 0)
    assert (holder.token, holder.fence, holder.job_id) == (lease.token, lease.fence, None)
    assert (holder.host, holder.pid) == (socket.gethostname(), os.getpid())
    assert 0 <= holder.age < 10 < holder.time_left <= 20
    with pytest.raises(FrozenInstanceError):
        snapshot.waiting = 1
    assert await other.inspect("k") == aiolocks.Snapshot("k", (), 0)


@pytest.mark.parametrize("wait", [0, 0.05])
async def test_busy_names_the_key_and_holder_and_leaves_the_line(locks, other, wait):
    async with locks.lock("k"):
        with pytest.raises(LockBusy, match=f"'k' is held by pid {os.getpid()}") as caught:
            await take(other, "k", wait=wait)
        assert (await other.inspect("k")).waiting == 0
    assert caught.value.key == "k"


@pytest.mark.parametrize(
    "name", ["LockBusy", "LockLost", "LockReentry", "LockUnavailable", "JobSkipped"]
)
def test_errors_survive_pickling(name):
    error = pickle.loads(pickle.dumps(getattr(aiolocks, name)("text", "key", "holder")))
    assert isinstance(error, LockError)
    assert (type(error).__name__, str(error), error.key, error.holder) == (
        name,
        "text",
        "key",
        "holder",
    )


async def test_an_exception_releases_and_propagates(locks):
    with pytest.raises(ZeroDivisionError):
        await take(locks, "k", lambda: 1 / 0)
    assert await is_free(locks, "k")


@real_too
async def test_first_come_first_served(locks, other):
    order, tasks = [], []
    async with locks.lock("k"):
        for n in range(20):
            mine = (locks, other)[n % 2]
            tasks.append(asyncio.create_task(take(mine, "k", lambda n=n: order.append(n))))
            await waiting(locks, "k", n + 1)
    with pytest.raises(LockBusy):  # the lock was handed on, so there is no gap to slip into
        await take(locks, "k", wait=0)
    await asyncio.gather(*tasks)
    assert order == list(range(20))


async def test_waiters_do_not_poll(locks, other, server):
    async with locks.lock("k"):
        tasks = [asyncio.create_task(take(other, "k")) for _ in range(20)]
        await waiting(locks, "k", 20)
        await asyncio.sleep(AT_ONCE)  # the start-up, in which every waiter is told to ask again
        before = server.script_calls
        await asyncio.sleep(5)  # half the time to their first heartbeat
        assert server.script_calls == before
    async with asyncio.timeout(AT_ONCE):
        await asyncio.gather(*tasks)


@real_too
async def test_limit_admits_that_many(locks, other):
    overlaps = Overlaps()

    async def work(locks):
        async with locks.lock("k", limit=3), overlaps.inside():
            await until(lambda: overlaps.most[None] >= 3)
            await asyncio.sleep(0.002)

    await asyncio.gather(*(work(each) for each in [locks, other] * 15))
    assert overlaps.most[None] == 3


@pytest.mark.parametrize(
    ("first", "second", "enters"), [(1, 5, False), (5, 1, False), (2, 5, True)]
)
async def test_the_stricter_limit_wins(locks, first, second, enters):
    lease = await locks.acquire("k", ttl=5, limit=first)
    (outcome,) = await asyncio.gather(
        take(locks, "k", limit=second, wait=0), return_exceptions=True
    )
    assert isinstance(outcome, aiolocks.Lease if enters else LockBusy)
    await lease.release()


async def test_a_strict_waiter_is_not_starved_by_lenient_ones(locks):
    lease = await locks.acquire("k", ttl=5, limit=5)
    strict = asyncio.create_task(take(locks, "k"))
    await waiting(locks, "k", 1)
    with pytest.raises(LockBusy):
        await take(locks, "k", limit=5, wait=0)
    await lease.release()
    await strict


async def test_reentry_is_refused_but_child_tasks_wait(locks, other):
    async with locks.lock("k"), locks.lock("inner"):
        for again in (take(locks, "k"), take(other, "k"), locks.acquire("k", ttl=1)):
            with pytest.raises(LockReentry, match="'k'"):
                await again
        child = asyncio.create_task(take(locks, "k"))
        await waiting(locks, "k", 1)
    await child


async def test_namespaces_are_separate(locks, make_locks, server):
    server.client.set("unrelated", "1")
    async with locks.lock("k"), make_locks(namespace="b").lock("k", wait=0):
        assert await names(locks) == ["k"]
        prefixes = {name.split(":")[0] for name in server.client.keys("*")}
    assert prefixes == {"aiolocks", "b", "unrelated"}


async def test_current_lease_is_the_innermost(locks):
    async with locks.lock("a") as outer:
        async with locks.lock("b") as inner:
            assert current_lease().token == inner.token
        assert current_lease().token == outer.token
    with pytest.raises(LockError, match="no lease"):
        current_lease()


async def test_acquire_is_not_renewed(locks, other):
    lease = await locks.acquire("k", ttl=0.2)
    assert (await take(other, "k", wait=0.2 + AT_ONCE)).fence > lease.fence
    assert lease.lost
    assert await lease.release() is False


async def test_acquire_gets_its_whole_ttl_after_waiting(locks, other):
    async with other.lock("k"):
        acquiring = asyncio.create_task(locks.acquire("k", ttl=600))
        await waiting(other, "k", 1)
    lease = await acquiring
    assert (await held(locks, "k"))[0].time_left > 600 - AT_ONCE
    assert [await lease.release(), await lease.release()] == [True, False]


@real
async def test_a_lease_is_restored_in_another_process(locks, server, spawn):
    lease = await locks.acquire("k", ttl=30)
    code = """if True:
        import asyncio, sys, aiolocks
        async def main():
            async with await aiolocks.Locks(sys.argv[1]).restore("k", sys.argv[2]) as lease:
                print(lease.fence)
        asyncio.run(main())"""
    child = spawn(python(code, server.url, lease.token))
    assert await child.exited() == 0
    assert child.output == f"{lease.fence}\n"
    assert await lease.release() is False
    with pytest.raises(LockLost, match="'k'"):
        await locks.restore("k", lease.token)


async def test_extend_sets_the_time_left(locks, other):
    lease = await locks.acquire("k", ttl=5)
    await lease.extend(100)
    assert (await held(locks, "k"))[0].time_left > 100 - AT_ONCE
    waiter = asyncio.create_task(take(other, "k"))
    await waiting(locks, "k", 1)
    await lease.extend(0.1)
    async with asyncio.timeout(0.1 + AT_ONCE):  # it was last told to look again in 30 s
        await waiter
    with pytest.raises(LockLost):
        await lease.extend(5)


async def test_renewal_does_not_cut_an_extension_short(locks):
    async with locks.lock("k", ttl=0.6) as lease:
        await lease.extend(60)
        await asyncio.sleep(0.5)  # two renewals' worth
        assert (await held(locks, "k"))[0].time_left > 59.5 - AT_ONCE


async def test_releasing_inside_the_block_is_no_loss(locks, events):
    async with locks.lock("k") as lease:
        assert await lease.release()
        await take(locks, "k", wait=0)
    assert not lease.lost
    assert [event.name for event in events] == ["acquired", "released"] * 2


@real_too
async def test_force_release_frees_one_lock_and_calls_the_next(locks, other):
    holder, bystander = (asyncio.create_task(keep(locks, key)) for key in ("k", "k2"))
    await held(other, "k")
    waiter = asyncio.create_task(take(locks, "k"))
    await waiting(other, "k", 1)
    assert await other.force_release("k", token="somebody else") is False
    assert await other.force_release("k") is True
    await waiter
    with pytest.raises(LockLost):
        await holder
    assert await other.force_release("k") is False
    assert await names(other) == ["k2"]
    await cancel(bystander)


async def test_force_release_by_token_leaves_other_holders(locks):
    first, second = [await locks.acquire("k", ttl=5, limit=2) for _ in range(2)]
    assert await locks.force_release("k", token=first.token)
    assert [await first.release(), await second.release()] == [False, True]


@real_too
async def test_a_repeated_force_release_spares_the_next_holder(locks, make_locks, proxy):
    await locks.acquire("k", ttl=30)
    following = asyncio.create_task(keep(locks, "k"))
    await waiting(locks, "k", 1)
    proxy.drop_reply_to('.force"')
    assert await make_locks(proxy.url).force_release("k") is True
    assert proxy.replies_dropped == 1
    assert len((await locks.inspect("k")).holders) == 1
    await cancel(following)


@real
@own_server("rename-command KEYS ''")
async def test_scan_matches_patterns_without_keys(locks):
    leases = [await locks.acquire(f"{kind}:{n}", ttl=20) for kind in "ab" for n in range(40)]
    assert await names(locks, "a:*") == sorted(f"a:{n}" for n in range(40))
    assert len(await names(locks)) == 80
    await asyncio.gather(*(lease.release() for lease in leases))


@real_too
@pytest.mark.parametrize(
    "key",
    ["a b\r\n", "ключ🔒", "{x}}:lock:", "]] .. error() --", "nul\0", "*?[", '"\\', "x" * 1024],
)
async def test_any_text_is_a_key(locks, other, key):
    async with locks.lock(key):
        waiter = asyncio.create_task(take(other, key))
        await waiting(locks, key, 1)
        assert await names(other) == [key]
    assert (await waiter).key == key


@real
async def test_nothing_piles_up_and_fences_still_rise(locks, server):
    first = await take(locks, "key:0")
    for start in range(0, 10_000, 500):
        await asyncio.gather(*(take(locks, f"key:{n}") for n in range(start, start + 500)))
    loop_state = locks._space.loop_state()
    assert not leftovers(server)
    assert server.client.dbsize() <= 2
    assert not loop_state.renewer.kept and not loop_state.waiters
    assert (await take(locks, "key:0")).fence > first.fence


@real
@own_server()
async def test_fences_only_rise(locks, server):
    fences = [(await take(locks, "k")).fence]
    for upset in (lambda: None, server.client.flushall, server.restart):
        upset()
        fences.append((await take(locks, "k")).fence)
    # As if the server's clock had been an hour ahead, and was then put right.
    (counter,) = server.client.keys("*counter")
    server.client.set(counter, ahead := fences[-1] + 3600 * 10**6)
    fences += [ahead, (await take(locks, "k")).fence]
    assert fences == sorted(set(fences))
    assert fences[-1] < 2**53


async def test_awaiting_a_lock_says_what_to_write(locks):
    with pytest.raises(TypeError, match="async with"):
        await locks.lock("k")


async def test_those_far_back_in_a_line_keep_their_places_through_many_ttls(locks, other):
    order, count = [], FAR_BACK + 30

    async def wait_in_line(n):
        async with other.lock("k", ttl=1.5):
            order.append(n)

    async with locks.lock("k"):
        tasks = [asyncio.create_task(wait_in_line(n)) for n in range(count)]
        await waiting(locks, "k", count)
        for _ in range(20):  # four ttls
            await asyncio.sleep(0.3)
            assert (await locks.inspect("k")).waiting == count
    await asyncio.gather(*tasks)
    assert order == list(range(count))
