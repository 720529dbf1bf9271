import asyncio
import time
from functools import wraps
from importlib import import_module

import pytest

from aiolocks import Backoff, JobSkipped, LockBusy, LockError, LockLost, LockReentry, current_lease
from testbed.apps import FRAMEWORKS
from testbed.processes import until

from ..helpers import (
    AT_ONCE,
    TURN,
    Overlaps,
    held,
    is_free,
    names,
    real,
    real_too,
    take,
    virtual,
    waiting,
)

pytestmark = virtual

# With this backoff a job comes back in time only if it is called.
NEVER = 600


@real_too
async def test_blocked_jobs_spend_no_try_and_log_no_error(app, locks, events, errors, caplog):
    overlaps, tries = Overlaps(), []

    @app.job(locks.without_overlapping("{account}", backoff=NEVER), tries=1)
    async def add(account: int, n: int):
        tries.append(app.attempt)
        await overlaps.visit(account)
        return n

    handles = [await app.send(add, 1, n) for n in range(50)]
    await app.start_worker()
    assert [await app.result(handle) for handle in handles] == list(range(50))
    assert (tries, overlaps.most[1]) == ([1] * 50, 1)
    assert events.named("deferred")
    assert not errors() and "WARNING" not in caplog.text


@real_too
async def test_a_blocked_job_leaves_its_slot_to_other_keys(make_app, locks, events):
    app = make_app(slots=1)

    @app.job(locks.without_overlapping("account:{n}", shared=True, backoff=NEVER))
    async def job(n: int):
        return current_lease().key

    await app.start_worker()
    async with locks.lock("account:1"):
        blocked = await app.send(job, 1)
        assert await app.result(await app.send(job, n=2)) == "account:2"
        deferred = await events.wait("deferred")
        assert (deferred.key, deferred.job) == ("account:1", "job")
        assert deferred.job_id == app.id_of(blocked) and NEVER / 2 <= deferred.delay <= NEVER
    assert await app.result(blocked) == "account:1"


async def test_a_job_behind_a_flood_on_one_key_does_not_wait_for_it(app, locks):
    done = []

    @app.job(locks.without_overlapping("{key}", backoff=NEVER))
    async def job(key: str):
        await asyncio.sleep(0.005)
        done.append(key)

    for key in ["hot"] * 200 + ["other"]:
        await app.send(job, key)
    await app.start_worker()
    await until(lambda: len(done) == 201)
    assert done.index("other") < 20


@real_too
async def test_jobs_and_coroutines_stand_in_one_line(app, locks):
    order = []

    @app.job(locks.without_overlapping("k", shared=True, backoff=NEVER))
    async def first(n: int):
        order.append(n)

    @app.job(locks.without_overlapping("k", shared=True, backoff=NEVER))
    async def second(n: int):
        order.append(n)

    await app.start_worker()
    async with locks.lock("k"):
        await app.send(first, 0)
        await waiting(locks, "k", 1)
        waiter = asyncio.create_task(take(locks, "k", lambda: order.append(1)))
        await waiting(locks, "k", 2)
        last = await app.send(second, 2)
        await waiting(locks, "k", 3)
    await asyncio.gather(waiter, app.result(last))
    assert order == [0, 1, 2]


async def test_keys_belong_to_their_function_unless_shared(app, locks):
    together = asyncio.Barrier(2)

    @app.job(locks.without_overlapping())
    async def one():
        await together.wait()
        return current_lease().key

    @app.job(locks.without_overlapping())
    async def two():
        await together.wait()
        return current_lease().key

    await app.start_worker()
    handles = [await app.send(one), await app.send(two)]
    keys = [await app.result(handle) for handle in handles]
    assert keys == ["one", "two"]


@real_too
async def test_limit(app, locks):
    overlaps = Overlaps()

    @app.job(locks.without_overlapping(limit=3, backoff=NEVER))
    async def job():
        async with overlaps.inside():
            await until(lambda: overlaps.most[None] >= 3)
            await asyncio.sleep(0.01)

    handles = [await app.send(job) for _ in range(30)]
    await app.start_worker()
    await asyncio.gather(*map(app.result, handles))
    assert overlaps.most[None] == 3


@real_too
async def test_skip_is_visible_and_is_no_error_and_no_success(app, locks, events, errors, caplog):
    finish, runs = asyncio.Event(), []

    @app.job(locks.without_overlapping("k", shared=True, on_busy="skip"), tries=3)
    async def job(secret: str):
        runs.append(secret)
        await finish.wait()

    await app.start_worker()
    first = await app.send(job, "first")
    (holder,) = await held(locks, "k")
    with pytest.raises(JobSkipped, match=app.id_of(first)) as caught:
        await app.result(await app.send(job, secret="hunter2"))
    finish.set()
    await app.result(first)
    (event,) = events.named("skipped")
    assert (holder.job_id, caught.value.key, runs) == (app.id_of(first), "k", ["first"])
    assert (event.reason, event.holder_job_id) == ("busy", app.id_of(first))
    assert event.kwargs == {"secret": "hunter2"}
    assert "hunter2" not in repr(event) + caplog.text
    assert not errors()


async def test_max_wait_fails_with_busy_and_frees_the_claim(app, locks):
    overlap = locks.without_overlapping("k", shared=True, max_wait=0.3, backoff=NEVER)

    @app.job(locks.unique(), overlap)
    async def job():
        pytest.fail("ran without the lock")

    await app.start_worker()
    async with locks.lock("k"):
        began = time.monotonic()
        with pytest.raises(LockBusy, match="max_wait"):
            await app.result(await app.send(job))
        assert 0.3 <= time.monotonic() - began < 0.3 + 3 * AT_ONCE
        assert await names(locks) == ["k"]
        await waiting(locks, "k", 0)


async def test_backoff_grows_and_a_check_keeps_the_place(app, locks, events):
    backoff = Backoff(0.02, jitter="none")

    @app.job(locks.without_overlapping("k", shared=True, backoff=backoff))
    async def job():
        return current_lease().fence

    await app.start_worker()
    async with locks.lock("k"):
        handle = await app.send(job)
        await events.wait("deferred")
        later = asyncio.create_task(take(locks, "k"))
        await events.wait("deferred", 4)
    assert await app.result(handle) < (await later).fence
    assert [event.delay for event in events.named("deferred")[:4]] == [0.02, 0.04, 0.08, 0.16]


async def test_a_crowd_does_not_return_together(app, locks, events):
    @app.job(locks.without_overlapping("k", shared=True, backoff=Backoff(20, cap=10**6)))
    async def job():
        pass

    await app.start_worker()
    async with locks.lock("k"):
        handles = [await app.send(job) for _ in range(64)]
        await events.wait("deferred", 64)
    await asyncio.gather(*map(app.result, handles))
    delays = sorted(event.delay for event in events.named("deferred"))
    assert delays[0] <= 20 and delays[32] >= 320 and len(set(delays)) == len(delays)


@pytest.mark.parametrize("step", ["pack", "put_back"])
async def test_the_holder_releases_while_a_job_is_being_put_back(app, locks, monkeypatch, step):
    pickup = import_module(f"aiolocks.integrations.{app.name}.pickup").Pickup
    lease, original = await locks.acquire("k", ttl=60), getattr(pickup, step)

    def pack(self, delay):
        lease._hold.let_go()
        return original(self, delay)

    async def put_back(self, delay, parked):
        await lease.release()
        return await original(self, delay, parked)

    monkeypatch.setattr(pickup, step, locals()[step])

    @app.job(locks.without_overlapping("k", shared=True, backoff=NEVER))
    async def job():
        return "ran"

    await app.start_worker()
    assert await app.result(await app.send(job), timeout=3 * AT_ONCE) == "ran"


async def test_a_job_that_lasts_ten_leases_is_not_overlapped(app, locks, events):
    overlaps = Overlaps()

    @app.job(locks.without_overlapping(ttl=0.4, backoff=0.2))
    async def job(seconds: float):
        await overlaps.visit(seconds=seconds)

    await app.start_worker()
    await asyncio.gather(*[app.result(await app.send(job, seconds)) for seconds in (4, 0, 0)])
    assert overlaps.most[None] == 1 and not events.named("lost")


async def test_slots_full_of_coroutines_behind_a_parked_job_do_not_deadlock(make_app, locks):
    app, order = make_app(slots=2), []

    @app.job(locks.without_overlapping("k", shared=True, backoff=NEVER))
    async def parked():
        order.append("parked")

    @app.job()
    async def in_slot():
        async with locks.lock("k"):
            order.append("in slot")

    await app.start_worker()
    async with locks.lock("k"):
        handles = [await app.send(parked)]
        await waiting(locks, "k", 1)
        handles += [await app.send(in_slot) for _ in range(2)]
        await waiting(locks, "k", 3)
    await asyncio.gather(*map(app.result, handles))
    assert sorted(order) == ["in slot", "in slot", "parked"] and order[0] == "in slot"


async def test_stopped_workers_are_passed_once_and_their_jobs_keep_their_places(app, locks, events):
    order = []

    @app.job(locks.without_overlapping("k", shared=True, backoff=NEVER))
    async def job(n: int):
        order.append(n)

    await app.start_worker()
    async with locks.lock("k"):
        for n in range(10):
            last = await app.send(job, n)
            await events.wait("deferred", n + 1)
        await app.stop_workers()
    began = time.monotonic()
    await take(locks, "k", wait=5)
    assert time.monotonic() - began == pytest.approx(TURN, abs=AT_ONCE)
    await take(locks, "k", wait=0)
    assert (await locks.inspect("k")).waiting == 10
    await app.start_worker()
    await app.result(last)
    assert order == list(range(10))


async def test_a_stopped_queue_does_not_slow_another_on_the_same_key(make_app, locks, events):
    stopped, running = make_app(queue="stopped"), make_app(queue="running")

    async def job():
        pass

    rule = locks.without_overlapping("k", shared=True, backoff=NEVER)
    jobs = {app: app.job(rule)(job) for app in (stopped, running)}
    handles = {stopped: [], running: []}
    await asyncio.gather(stopped.start_worker(), running.start_worker())
    async with locks.lock("k"):
        for n, app in enumerate([stopped, running] * 15):
            handles[app].append(await app.send(jobs[app]))
            await events.wait("deferred", n + 1)
        await stopped.stop_workers()
    await running.result(handles[running][-1], timeout=TURN + 0.1)  # not one for each of the 15
    await stopped.start_worker()
    await stopped.result(handles[stopped][-1])


@real_too
async def test_a_lost_lock_cancels_the_body_and_costs_a_try(app, locks, events):
    seen = []

    @app.job(locks.without_overlapping("k", shared=True, ttl=1), tries=2)
    async def job():
        try:
            if app.attempt == 1:
                seen.append("started")
                await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            seen.append("unwound")
        return app.attempt

    await app.start_worker()
    handle = await app.send(job)
    await until(lambda: seen)
    await locks.force_release("k")
    assert await app.result(handle) == 2
    assert seen == ["started", "unwound", "unwound"]
    assert [event.job_id for event in events.named("lost")] == [app.id_of(handle)]


async def test_max_hold_on_the_last_try_fails_with_lost(app, locks):
    @app.job(locks.without_overlapping(max_hold=0.05))
    async def job():
        await asyncio.Event().wait()

    await app.start_worker()
    with pytest.raises(LockLost, match="max_hold"):
        await app.result(await app.send(job))


async def test_a_loss_after_the_body_returned_leaves_the_result(app, locks, events, server):
    @app.job(locks.without_overlapping(), tries=2)
    async def job():
        server.client.delete(*server.client.keys("aiolocks:*:lock:*"))
        return app.attempt

    await app.start_worker()
    assert await app.result(await app.send(job)) == 1
    await events.wait("lost")


@real_too
async def test_a_timeout_releases_the_lock_and_the_claim(app, locks):
    @app.job(locks.without_overlapping(ordered=True), locks.unique(), timeout=0.05)
    async def job():
        await asyncio.Event().wait()

    await app.start_worker()
    with pytest.raises(TimeoutError):
        await app.result(await app.send(job))
    assert await names(locks) == []


async def test_a_job_that_asks_for_its_own_key_is_told(app, locks):
    @app.job(locks.without_overlapping("k", shared=True))
    async def job(again: bool):
        await (app.call(job, False) if again else take(locks, "k"))

    await app.start_worker()
    for again in (True, False):
        with pytest.raises(LockReentry):
            await app.result(await app.send(job, again))


async def test_a_direct_call_takes_the_same_lock(app, locks):
    overlaps = Overlaps()

    @app.job(locks.unique(), locks.without_overlapping("{n}"))
    async def job(n: int, tag: int = 0):
        await overlaps.visit()
        return current_lease().key

    await app.start_worker()
    queued = [app.result(await app.send(job, 7, tag)) for tag in range(5)]
    keys = await asyncio.gather(*queued, *(app.call(job, n="7") for _ in range(5)))
    assert (len(set(keys)), overlaps.most[None]) == (1, 1)


@pytest.mark.parametrize(
    ("options", "error"), [({"on_busy": "skip"}, JobSkipped), ({"max_wait": 0.05}, LockBusy)]
)
async def test_a_direct_call_honours_the_options(app, locks, options, error):
    @app.job(locks.without_overlapping("k", shared=True, **options))
    async def job():
        pytest.fail("ran without the lock")

    lease = await locks.acquire("k", ttl=20)
    with pytest.raises(error):
        await app.call(job)
    await lease.release()
    assert await is_free(locks, "k")


@real_too
@pytest.mark.parametrize("decorator", ["unique", "without_overlapping"])
async def test_a_worker_without_the_middleware_says_so(make_app, locks, decorator):
    app = make_app(middleware=False)

    @app.job(getattr(locks, decorator)())
    async def job():
        pytest.fail("ran without the middleware")

    await app.start_worker()
    with pytest.raises(LockError, match="LockMiddleware"):
        await app.result(await app.send_around(job))


@real_too
async def test_a_key_that_cannot_be_made_fails_the_dispatch_or_the_job(app, locks):
    @app.job(locks.without_overlapping("{name}", shared=True))
    async def job(name: str):
        pytest.fail("ran without a key")

    await app.start_worker()
    for name, text in (("", "empty"), ("x" * 2000, "too long")):
        with pytest.raises(ValueError, match=text):
            await app.send(job, name)
        with pytest.raises(ValueError, match=text):
            await app.result(await app.send_around(job, name))


async def test_a_task_that_the_body_starts_is_not_under_its_lock(app, locks):
    children = []

    def lingering(function):
        @wraps(function)
        async def wrapper(*args):
            await function(*args)
            await waiting(locks, "2", 1)

        return wrapper

    rule = locks.without_overlapping("{n}", shared=True)

    async def body(n: int):
        if n == 1:
            children.append(asyncio.create_task(app.call(locked[0], 2)))
        return current_lease().key

    locked = []
    job = app.job(lingering, lambda f: locked.append(rule(f)) or locked[0])(body)
    await app.start_worker()
    async with locks.lock("2"):
        await app.result(await app.send(job, 1))
    assert await children[0] == "2"


@real
async def test_a_plain_wrapper_cannot_smuggle_a_coroutine_out_of_the_lock(locks):
    async def work():
        pytest.fail("ran after the release")

    with pytest.raises(TypeError, match="next to the async function"):
        await asyncio.to_thread(locks.without_overlapping()(wraps(work)(lambda: work())))


@real_too
@pytest.mark.skipif(len(FRAMEWORKS) < 2, reason="run by `make matrix`")
async def test_both_frameworks_stand_in_one_line(make_app, locks, events):
    apps, order = [make_app(framework=name) for name in FRAMEWORKS], []

    async def job(n: int):
        order.append(n)

    rule = locks.without_overlapping("k", shared=True, backoff=NEVER)
    jobs = [app.job(rule)(job) for app in apps]
    await asyncio.gather(*(app.start_worker() for app in apps))
    async with locks.lock("k"):
        for n in range(10):
            last = await apps[n % 2].send(jobs[n % 2], n)
            await events.wait("deferred", n + 1)
    await apps[1].result(last)
    assert order == list(range(10))
