"""`with`, in threads and scripts."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from aiolocks import LockBusy, LockLost, LockReentry, current_lease
from testbed.processes import python, until
from testbed.servers import block_until, leftovers

from ..helpers import take, waiting


async def test_threads_and_coroutines_stand_in_one_line(locks):
    def hold():
        with locks.lock("k") as lease:
            assert current_lease().token == lease.token
            return lease

    async with locks.lock("k") as first:
        second = asyncio.create_task(asyncio.to_thread(hold))
        await waiting(locks, "k", 1)
        third = asyncio.create_task(take(locks, "k"))
        await waiting(locks, "k", 2)
    assert first.fence < (await second).fence < (await third).fence


def test_threads_that_share_a_block_exclude_each_other(locks):
    lock, balance = locks.lock("k"), [0]

    def add(_):
        with lock:
            seen = balance[0]
            time.sleep(0.001)
            balance[0] = seen + 1

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, range(100)))
    assert balance == [100]


def test_it_is_renewed_while_the_thread_is_busy(locks, other):
    with locks.lock_all(["a", "b"], ttl=0.6) as leases, ExitStack() as stack:
        stack.enter_context(locks.lock("c", ttl=0.6))
        time.sleep(1.3)  # two leases
        assert not leases["a"].lost
        with pytest.raises(LockReentry), locks.lock("b"):
            pass
        with pytest.raises(LockBusy), other.lock("c", wait=0):
            pass


def test_a_loss_shows_in_the_lease_and_raises_at_the_exit(locks, other):
    with pytest.raises(LockLost), locks.lock("k") as lease:
        asyncio.run(other.force_release("k"))
        block_until(lambda: lease.lost)


async def test_on_an_event_loop_it_says_to_use_async_with(locks):
    with pytest.raises(RuntimeError, match="async with"), locks.lock("k"):
        pytest.fail("blocked the loop")


INTERRUPTED = """if True:
    import random, signal, sys, time, aiolocks
    locks, chance, kept = aiolocks.Locks(sys.argv[1]), random.Random(1), []
    def ring(*_): raise KeyboardInterrupt
    with locks.lock("warm-up"): pass
    signal.signal(signal.SIGALRM, ring)
    while len(kept) < 1000:
        try:
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(0.00001, 0.0015))
            for _ in range(100):
                n = len(kept)
                with locks.lock(f"k{n}"), locks.lock_all([f"a{n}", f"b{n}"]):
                    pass
        except KeyboardInterrupt as error:
            kept.append(error)  # with its frames
    print("done")
    time.sleep(60)"""


async def test_an_interrupt_at_any_point_strands_nothing(locks, server, spawn):
    process = spawn(python(INTERRUPTED, server.url))
    await process.says("done")
    await until(lambda: not leftovers(server), timeout=5)  # far less than a lease
    assert process.alive
