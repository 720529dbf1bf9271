import asyncio
import random

import pytest

from aiolocks import LockBusy, LockError, LockLost, LockReentry, current_lease
from testbed.processes import until
from testbed.servers import Cluster

from ..helpers import (
    Overlaps,
    cancel,
    held,
    is_free,
    names,
    real_too,
    subscribed,
    take,
    virtual,
    waiting,
)

pytestmark = virtual


async def take_all(locks, keys, **options):
    async with locks.lock_all(keys, **options) as leases:
        return leases


@real_too
async def test_it_yields_a_lease_for_each_key_once(locks, events):
    async with locks.lock_all(["b", "a", "b"]) as leases:
        assert list(leases) == ["b", "a"] and await names(locks) == ["a", "b"]
        assert current_lease("a").fence == leases["a"].fence
        with pytest.raises(LockError, match="several"):
            current_lease()
        with pytest.raises(LockReentry):
            await take(locks, "b")
    assert sorted(event.name for event in events) == ["acquired"] * 2 + ["released"] * 2


@real_too
@pytest.mark.parametrize("wait", [0, 0.2])
async def test_it_is_all_or_nothing(locks, other, events, wait):
    async with other.lock("b"):
        with pytest.raises(LockBusy, match="'b'"):
            await take_all(locks, ["a", "b", "c"], wait=wait)
        assert await names(locks) == ["b"] and not events


async def test_while_it_waits_it_holds_nothing_and_a_cancellation_leaves_nothing(locks, other):
    async with other.lock("b"):
        task = asyncio.create_task(take_all(locks, ["a", "b"]))
        await waiting(other, "b", 1)
        await until(lambda: is_free(other, "a"))
        await cancel(task)


async def test_losing_any_key_stops_the_block(locks, other):
    with pytest.raises(LockLost, match="'b'"):
        async with locks.lock_all(["a", "b"], ttl=1):
            await asyncio.shield(other.force_release("b"))
            await asyncio.Event().wait()
    assert await is_free(locks, "a")


async def test_it_does_not_starve_while_each_key_stays_busy(locks, other):
    async def keep_busy(key, seconds):
        while True:
            async with other.lock(key):
                await asyncio.sleep(seconds)

    busy = [("a", 0.031), ("b", 0.043), ("c", 0.057)] * 2
    tasks = [asyncio.create_task(keep_busy(*each)) for each in busy]
    await held(locks, "c")
    for _ in range(3):
        await take_all(locks, ["c", "b", "a"], wait=10)
    await cancel(*tasks)


@real_too
async def test_no_order_of_keys_deadlocks(make_locks, server, virtual_loop):
    """One server takes the keys as a chain, and a cluster takes them one at a time."""
    url = server.url if virtual_loop else server.companions.enter_context(Cluster()).url
    clients, overlaps, chance = [make_locks(url), make_locks(url)], Overlaps(), random.Random(1)

    async def work(locks):
        for _ in range(15):
            keys = chance.sample("abcde", chance.randint(1, 4))
            async with locks.lock_all(keys, wait=30):
                await asyncio.gather(*(overlaps.visit(key, 0.001) for key in keys))

    await asyncio.gather(*map(work, clients * 10))
    assert set(overlaps.most.values()) == {1} and await names(clients[0]) == []


@pytest.mark.parametrize(
    ("keys", "text"),
    [
        ([], "empty"),
        (map(str, range(10**9)), "100"),
        ("ab", "list"),
        (["a", 1], "str"),
        ([""], "empty"),
    ],
)
def test_bad_keys_are_refused(locks, keys, text):
    with pytest.raises((TypeError, ValueError), match=text):
        locks.lock_all(keys)


async def test_free_keys_are_taken_in_one_round_trip(locks, server):
    await subscribed(locks)
    await locks.inspect("k")  # behind the first sweep
    before = server.script_calls
    async with locks.lock_all(map(str, range(100))) as leases:
        assert server.script_calls - before == 1
        assert len({lease.fence for lease in leases.values()}) == 100


async def test_a_key_behind_a_busy_one_is_not_held_even_for_a_moment(locks, other):
    await take(locks, "connect")
    async with other.lock("a"):
        # In the same batch, the second caller would find "b" taken.
        blocked, lease = await asyncio.gather(
            take_all(locks, ["a", "b"], wait=0), take(locks, "b", wait=0), return_exceptions=True
        )
    assert isinstance(blocked, LockBusy) and not isinstance(lease, Exception)


async def test_a_key_that_was_won_with_a_lost_reply_is_not_stranded(make_locks, proxy, other):
    locks = make_locks(proxy.url)
    await take(locks, "connect")
    proxy.drop_reply_to("+locks.enter")
    proxy.down = True
    task = asyncio.create_task(take_all(locks, ["a", "b"], wait=0))
    await held(other, "b")
    await other.force_release("a")
    async with other.lock("a"):
        proxy.come_back()
        with pytest.raises(LockBusy, match="'a'"):
            await task
        await until(lambda: is_free(other, "b"))


async def test_a_cancellation_frees_the_keys_that_were_asked_for_together(make_locks, proxy, other):
    locks = make_locks(proxy.url)
    await take(locks, "connect")
    proxy.delay = 0.5
    task = asyncio.create_task(take_all(locks, ["a", "b", "c"]))
    await held(other, "c")
    await cancel(task)
    await until(lambda: is_free(other, "c"))
    assert await names(other) == []
