import asyncio

import pytest

from aiolocks import LockBusy
from testbed.processes import until

from ..helpers import held, take, waiting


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


async def test_a_delayed_job_takes_its_place_when_it_arrives(app, locks):
    @app.job(locks.without_overlapping("k", shared=True, ordered=True))
    async def job():
        return "ran"

    handle = await app.send_later(0.05, job)
    # Taskiq's Redis brokers cannot delay, so there it arrives at once.
    assert (await locks.inspect("k")).waiting == (app.name == "taskiq")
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
