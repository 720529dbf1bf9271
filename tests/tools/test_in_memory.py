"""`in_memory`, as a user's tests would use it: on an ordinary event loop, with no server."""

import asyncio
import subprocess
import sys
import threading
import time
from contextlib import asynccontextmanager
from datetime import timedelta
from functools import wraps
from inspect import Parameter, signature

import pytest

from aiolocks import LockBusy, LockLost, Locks, RetryAfter
from aiolocks import clock as library_clock
from aiolocks.testing import capture, in_memory
from aiolocks.testing.keyspace import Keyspace

from ..helpers import cancel, keep, names, take

DAY = 86_400


@pytest.fixture
def locks():
    return Locks("redis://127.0.0.1:1")


@pytest.fixture
def clock(locks):
    with in_memory(locks) as clock:
        yield clock


@pytest.fixture
def serving(framework, locks):
    """Runs one job as the testing page does, and yields what sends it."""

    @asynccontextmanager
    async def on_taskiq(job):
        from taskiq import InMemoryBroker

        from aiolocks.integrations.taskiq import LockMiddleware

        yield InMemoryBroker().with_middlewares(LockMiddleware(locks)).register_task(job, "job").kiq

    @asynccontextmanager
    async def on_arq(job):
        from aiolocks.integrations.arq import LockMiddleware
        from aiolocks.testing.arq import running_worker

        async with running_worker(LockMiddleware(locks)({"functions": [job]})) as queue:
            yield lambda *args, **options: queue.enqueue_job(job, *args, **options)

    def serving(body, *rules):
        job = body
        if framework == "arq":

            @wraps(body)
            async def job(ctx, *args):
                return await body(*args)

            ctx = Parameter("ctx", Parameter.POSITIONAL_ONLY)
            job.__signature__ = signature(body).replace(
                parameters=[ctx, *signature(body).parameters.values()]
            )
        for rule in rules:
            job = rule(job)
        return (on_arq if framework == "arq" else on_taskiq)(job)

    return serving


async def test_a_debounced_job_runs_at_the_very_end_of_its_quiet_time(locks, clock, serving):
    runs = []

    async def job(version: int):
        runs.append((version, clock.elapsed))

    async with serving(job, locks.debounced("doc", quiet=300)) as send:
        await send(1)
        await clock.advance(100)
        await send(2)
        await clock.advance(299.999)
        assert runs == []
        await clock.advance(0.001)
        assert runs == [(2, 400)]


async def test_one_advance_plays_each_window_in_order(locks, clock, serving):
    runs = []

    async def job(n: int):
        runs.append((n, clock.elapsed))

    async with serving(job, locks.rate_limited(limit=2, per=DAY)) as send:
        for n in range(7):
            await send(n)
        await clock.advance(timedelta(days=3))
    assert runs == [(n, n // 2 * DAY) for n in range(7)]


async def test_one_advance_drains_a_long_line_in_order(locks, clock, serving):
    runs = []

    async def job(n: int):
        runs.append((n, clock.elapsed))

    await locks.acquire("k", ttl=10)
    async with serving(job, locks.without_overlapping("k", shared=True)) as send:
        for n in range(300):
            await send(n)
        await clock.advance(10)
        assert runs == [(n, 10) for n in range(300)]


async def test_max_wait_ends_on_time(locks, clock, serving):
    async def job():
        pytest.fail("the lock was never free")

    await locks.acquire("k", ttl=DAY)
    async with serving(job, locks.without_overlapping("k", shared=True, max_wait=600)) as send:
        await clock.advance(1 / 3)
        for _ in range(20):
            await send()
        await clock.advance(599.999)
        assert (await locks.inspect("k")).waiting == 20
        await clock.advance(0.001)
        assert (await locks.inspect("k")).waiting == 0


async def test_an_ordered_job_that_is_away_for_a_day_is_not_called_all_day(locks, clock, serving):
    runs, before = [], Keyspace.writes

    async def job():
        runs.append(clock.elapsed)
        if len(runs) == 1:
            raise RetryAfter(DAY)

    async with serving(job, locks.without_overlapping(ordered=True)) as send:
        await send()
        await clock.advance(2 * DAY)
    assert runs == [0, DAY] and Keyspace.writes - before < 1000


async def test_calls_of_advance_that_overlap_share_the_time(locks, clock):
    starts = []

    async def call():
        async with locks.rate_limit("api", limit=1, per=10):
            starts.append(clock.elapsed)

    async def advance(seconds):
        await clock.advance(seconds)
        return clock.elapsed

    outcomes = await asyncio.gather(*map(advance, (25, 5, 100)), *(call() for _ in range(5)))
    assert starts == [0, 10, 20, 30, 40] and outcomes[:3] == [25, 5, 100]


async def test_advance_gives_up_on_a_loop_that_never_waits(locks, clock, monkeypatch):
    async def spin():
        while True:
            await take(locks, "k")

    monkeypatch.setattr("aiolocks.testing.virtual.LONGEST_MOMENT", 0.05)
    spinning = asyncio.create_task(spin())
    with pytest.raises(RuntimeError, match="never waits"):
        await clock.advance(1)
    await cancel(spinning)


async def test_a_pause_ends_on_time(locks, clock, serving):
    runs = []

    async def job():
        runs.append(clock.elapsed)
        if len(runs) == 1:
            raise RetryAfter(90)

    async with serving(job, locks.rate_limited(limit=100, per=1)) as send:
        await send()
        await clock.advance(1000)
    assert runs == [0, 90]


async def test_a_running_job_keeps_its_lock_and_its_claim_for_a_day(locks, clock, serving):
    runs, finish = [], asyncio.Event()

    async def job(n: int):
        runs.append(n)
        await finish.wait()

    rules = (locks.unique("{n}"), locks.without_overlapping("k", ordered=True))
    async with serving(job, *rules) as send:
        with capture(locks, "skipped", "lost", "overtaken") as events:
            await send(1)
            await send(2)
            await clock.advance(DAY)
            await send(1)
            assert runs == [1] and [each.name for each in events] == ["skipped"]
        finish.set()
        await clock.advance(1)
        assert runs == [1, 2] and await names(locks) == []


async def test_a_day_with_fifty_blocked_jobs_takes_few_pickups(locks, clock, serving):
    runs = []

    async def job(n: int):
        runs.append((n, clock.elapsed))

    await locks.acquire("k", ttl=DAY)
    async with serving(job, locks.without_overlapping("k", shared=True)) as send:
        for n in range(50):
            await send(n)
        with capture(locks, "deferred") as deferred:
            await clock.advance(DAY + 1)
    assert [n for n, at in runs if at >= DAY] == list(range(50)) and len(deferred) < 50 * 20


async def test_a_day_with_fifty_waiters_takes_few_heartbeats(locks, clock):
    before, order = Keyspace.writes, []
    holder = asyncio.create_task(keep(locks, "k", ttl=1))
    waiters = [
        asyncio.create_task(take(locks, "k", lambda n=n: order.append(n))) for n in range(50)
    ]
    await clock.advance(DAY)
    assert Keyspace.writes - before < 50 * 200 and not holder.done()
    snapshot = await locks.inspect("k")
    assert snapshot.waiting == 50 and snapshot.holders[0].age == pytest.approx(DAY, abs=0.01)
    await cancel(holder)
    await asyncio.gather(*waiters)
    assert order == list(range(50))


async def test_what_is_not_renewed_runs_out_on_time(locks, clock):
    lease = await locks.acquire("lease", ttl=3600)
    heir = asyncio.create_task(take(locks, "lease", lambda: times.append(clock.elapsed)))
    limited = asyncio.create_task(keep(locks, "held", max_hold=7200))
    impatient = asyncio.create_task(take(locks, "held", wait=5000))
    times = []
    for task in (limited, impatient):
        task.add_done_callback(lambda _: times.append(clock.elapsed))
    await clock.advance(DAY)
    assert times == [3600, 5000, 7200] and lease.lost and await heir
    assert type(limited.exception()) is LockLost and type(impatient.exception()) is LockBusy


async def test_the_clock_stands_still_and_leaves_the_users_sleep_alone(locks, clock):
    sleeper = asyncio.create_task(asyncio.sleep(60))
    async with locks.rate_limit("api", limit=1, per=0.01):
        await asyncio.sleep(0.05)
    with pytest.raises(LockBusy) as caught:
        async with locks.rate_limit("api", limit=1, per=0.01, wait=0):
            pass
    assert caught.value.retry_after == 0.01
    await clock.advance(DAY)
    assert not sleeper.done()
    await cancel(sleeper)


async def test_a_test_that_waits_instead_of_advancing_does_not_hang(locks, clock):
    await locks.acquire("k", ttl=60)
    with pytest.raises(LockBusy):
        await take(locks, "k", wait=0.1)


async def test_each_block_has_an_empty_store_and_leaves_the_real_clock_behind(locks):
    for _ in range(2):
        with in_memory(locks) as clock:
            await locks.acquire("k", ttl=2 * DAY, wait=0)
            await clock.advance(DAY)
    assert library_clock.monotonic is time.monotonic and "127.0.0.1:1" in repr(locks)
    with pytest.raises(RuntimeError, match="has ended"):
        await clock.advance(1)


async def test_two_locks_share_the_clock_and_the_store_of_one_server(locks, clock):
    same, other = Locks("redis://127.0.0.1:1"), Locks("redis://127.0.0.1:2")
    with in_memory(same) as second, in_memory(other):
        await locks.acquire("k", ttl=5)
        assert (await names(same), await names(other), second) == (["k"], [], clock)


@pytest.mark.parametrize("seconds", [-1, float("nan"), "5", None])
async def test_a_bad_duration_is_refused(clock, seconds):
    with pytest.raises((TypeError, ValueError), match="seconds must be"):
        await clock.advance(seconds)


async def test_sync_code_in_threads_moves_with_the_clock(locks, clock):
    starts = []

    def call():
        with locks.rate_limit("api", limit=1, per=3600):
            starts.append(clock.elapsed)

    threads = [asyncio.create_task(asyncio.to_thread(call)) for _ in range(3)]
    await clock.advance(7200)
    assert starts == [0, 3600, 7200]
    await asyncio.gather(*threads)


async def test_a_thread_that_waits_for_the_test_does_not_hang_it(locks, clock):
    finish = threading.Event()

    def hold():
        with locks.lock("k"):
            finish.wait()

    thread = asyncio.create_task(asyncio.to_thread(hold))
    await clock.advance(DAY)
    assert (await locks.inspect("k")).holders
    finish.set()
    await thread


def test_on_uvloop(locks):
    async def main():
        with in_memory(locks) as clock:
            await locks.acquire("k", ttl=DAY)
            waiter = asyncio.create_task(take(locks, "k"))
            await clock.advance(DAY)
            assert waiter.done()

    pytest.importorskip("uvloop").run(main())


def test_without_the_extra_it_says_what_to_install():
    code = """
import sys
sys.modules["lupa"] = None
from aiolocks import Locks, testing
with testing.capture(locks := Locks("redis://")), testing.in_memory(locks): pass
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "install the extra aiolocks[testing]" in done.stderr
