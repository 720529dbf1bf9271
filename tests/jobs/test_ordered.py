import asyncio

import pytest

from aiolocks import LockBusy
from aiolocks.jobs.inbox import POLL_EVERY
from testbed.processes import until

from ..helpers import TURN, held, real_too, take, virtual, waiting

pytestmark = virtual


async def test_the_place_is_taken_at_dispatch_whatever_the_order_of_arrival(make_app, locks):
    early, late, order = make_app(queue="early"), make_app(queue="late"), []

    async def job(n: int):
        order.append(n)

    rule = locks.without_overlapping("k", shared=True, ordered=True, backoff=600)
    first = late.job(rule)(job)
    second = early.job(rule)(job)
    await late.send(first, 1)
    handle = await early.send(second, 2)
    assert (await locks.inspect("k")).waiting == 2
    await early.start_worker()
    with pytest.raises(LockBusy):
        await take(locks, "k", wait=0)
    await take(locks, "k", wait=10)  # it passes after the usual turn, and the later job does not
    await late.start_worker()
    await early.result(handle)
    assert order == [1, 2]


@real_too
async def test_a_retry_keeps_its_place(app, locks):
    order = []

    @app.job(locks.without_overlapping(ordered=True, backoff=600), tries=3)
    async def job(n: int):
        order.append(n)
        if n % 2 == 0 and app.attempt < 3:
            raise app.retry()

    handles = [await app.send(job, n) for n in range(4)]
    await app.start_worker()
    await app.result(handles[-1])
    assert order == [0, 0, 0, 1, 2, 2, 2, 3]


@real_too
async def test_a_job_that_fails_for_good_lets_the_next_one_go(app, locks, events):
    @app.job(locks.without_overlapping(ordered=True, backoff=600), tries=2)
    async def job(n: int):
        if n < 2:
            raise (ValueError(), app.retry())[n]
        return n

    handles = [await app.send(job, n) for n in range(3)]
    await app.start_worker()
    assert await app.result(handles[2]) == 2
    assert not events.named("overtaken")


@real_too
async def test_a_delayed_job_takes_its_place_when_it_arrives(app, locks, virtual_loop):
    @app.job(locks.without_overlapping("k", shared=True, ordered=True))
    async def job():
        return "ran"

    handle = await app.send_later(0.05, job)
    # Taskiq's Redis brokers cannot delay, so there it arrives at once.
    assert (await locks.inspect("k")).waiting == (app.name == "taskiq" and not virtual_loop)
    await app.start_worker()
    assert await app.result(handle) == "ran"


async def test_an_absent_job_is_overtaken_and_still_runs(make_app, locks, events):
    absent, present, order = make_app(queue="absent"), make_app(queue="present"), []

    async def job(n: int):
        order.append(n)

    rule = locks.without_overlapping("k", shared=True, ordered=True, order_timeout=0.5)
    first = await absent.send(absent.job(rule)(job), 1)
    second = await present.send(present.job(rule)(job), 2)
    await present.start_worker()
    await present.result(second)
    (event,) = events.named("overtaken")
    assert (event.key, event.job_id) == ("k", absent.id_of(first))
    await absent.start_worker()
    await absent.result(first)
    assert order == [2, 1]


async def test_the_timeout_runs_only_while_it_is_the_jobs_turn(app, locks, events):
    @app.job(locks.without_overlapping("k", shared=True, ordered=True, order_timeout=1))
    async def job():
        pass

    await app.start_worker()
    async with locks.lock("k"):
        handle = await app.send(job)
        await asyncio.sleep(1.5)  # longer than order_timeout
    await app.result(handle)
    assert not events.named("overtaken")


@real_too
async def test_a_duplicate_takes_no_place(app, locks):
    @app.job(locks.unique(), locks.without_overlapping("k", shared=True, ordered=True))
    async def job():
        pass

    handle, _ = await app.send(job), await app.send(job)
    await waiting(locks, "k", 1)
    await app.start_worker()
    await app.result(handle)


async def test_force_release_moves_an_ordered_line_on(app, locks, events):
    started = []

    @app.job(locks.without_overlapping("k", shared=True, ordered=True, ttl=1))
    async def job(n: int):
        started.append(n)
        if n == 0:
            await asyncio.Event().wait()

    handles = [await app.send(job, n) for n in range(2)]
    await app.start_worker()
    await until(lambda: started)
    assert [holder.job_id for holder in await held(locks, "k")] == [app.id_of(handles[0])]
    await locks.force_release("k")
    await app.result(handles[1])
    assert [event.job_id for event in events.named("overtaken")] == [app.id_of(handles[0])]


@pytest.mark.parametrize("jobs", ["abcdeF", "aBcDeFgHiJ"], ids=["together", "alternating"])
async def test_five_missing_jobs_cost_one_timeout(make_app, locks, events, jobs):
    bare, app, order, timeout = make_app(queue="bare"), make_app(), [], 10

    async def job(name: str):
        order.append(name)

    rule = locks.without_overlapping(
        "k", shared=True, ordered=True, order_timeout=timeout, backoff=600
    )
    missing, arriving = bare.job(rule)(job), app.job(rule)(job)
    for name in jobs:
        handle = await (app.send(arriving, name) if name.isupper() else bare.send(missing, name))
    await app.start_worker()
    # One of them may still get its turn, and a worker finds the end of that at its next poll.
    await app.result(handle, timeout=timeout + TURN + POLL_EVERY + 0.1)
    assert order == [name for name in jobs if name.isupper()]
    assert len(events.named("overtaken")) == 5


async def test_jobs_sent_while_workers_are_stopped_run_in_order(app, locks, events):
    order = []

    @app.job(locks.without_overlapping("k", shared=True, ordered=True, order_timeout=1.5))
    async def job(n: int):
        order.append(n)

    handles = [await app.send(job, n) for n in range(8)]
    await take(locks, "k", wait=10)  # this takes a turn, which is longer than order_timeout
    await waiting(locks, "k", 8)
    await app.start_worker()
    await app.result(handles[-1])
    assert order == list(range(8))
    assert not events.named("overtaken")


async def test_the_timeout_stops_with_the_workers_though_a_later_job_is_parked(
    make_app, locks, make_locks, events
):
    first_locks = make_locks()
    slow, before, after = make_app(queue="slow"), make_app(first_locks), make_app()
    order = []

    async def job(n: int):
        order.append(n)

    def rule(locks):
        return locks.without_overlapping("k", shared=True, ordered=True, order_timeout=3)

    await slow.send(slow.job(rule(locks))(job), 0)
    before.job(rule(first_locks))(job)
    later = after.job(rule(locks))(job)
    deferred = []
    first_locks.on("deferred")(deferred.append)
    await after.send(later, 1)
    await before.start_worker()
    await until(lambda: deferred)
    await before.close()
    await asyncio.sleep(3.5)  # longer than order_timeout
    handle = await after.send(later, 2)
    await after.start_worker()
    await events.wait("deferred")
    await slow.start_worker()
    await after.result(handle)
    assert order == [0, 1, 2]


async def test_a_backlog_does_not_break_the_order(make_app, locks, events):
    app, order, drained = make_app(slots=2), [], asyncio.Event()

    @app.job()
    async def other():
        await drained.wait()

    @app.job(locks.without_overlapping("k", shared=True, ordered=True, order_timeout=1.5))
    async def job(n: int):
        order.append(n)

    for _ in range(6):
        await app.send(other)
    handles = [await app.send(job, n) for n in range(5)]
    await app.start_worker()
    await asyncio.sleep(3.5)  # longer than a turn and order_timeout
    drained.set()
    await app.result(handles[-1])
    assert order == list(range(5))
    assert not events.named("overtaken")


async def test_jobs_that_fill_the_slots_pass_an_ordered_job_that_needs_one(make_app, locks, events):
    app, started, sent = make_app(slots=10), [], asyncio.Event()

    @app.job()
    async def filler():
        started.append(True)
        await sent.wait()
        await take(locks, "k", wait=15)

    @app.job(locks.without_overlapping("k", shared=True, ordered=True))
    async def job():
        pass

    handles = [await app.send(filler) for _ in range(10)]
    await app.start_worker()
    await until(lambda: len(started) == 10)
    handles.append(await app.send(job))
    sent.set()
    for handle in handles:
        await app.result(handle)
    assert not events.named("overtaken")
