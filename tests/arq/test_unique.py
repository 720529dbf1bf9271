"""What counts as the same ARQ job, and what a duplicate's sender gets."""

import asyncio
from dataclasses import dataclass

import pytest
from arq import cron, func
from arq.connections import RedisSettings
from arq.jobs import JobStatus

from aiolocks import JobSkipped
from aiolocks.integrations.arq import Dispatcher
from testbed.processes import until

from ..helpers import names, own_server, virtual
from .test_settings import EVERY_SECOND


@dataclass
class Invoice:
    id: int


@dataclass
class Refund:
    id: int


async def test_unannotated_arguments_of_two_classes_are_two_jobs(app, locks, events):
    @app.job(locks.unique())
    async def book(document):
        return document

    handles = [await app.send(book, each) for each in (Invoice(7), Refund(7), Refund(7))]
    assert handles.pop() is None
    await app.start_worker()
    assert [await app.result(each) for each in handles] == [Invoice(7), Refund(7)]


async def test_a_job_that_is_aborted_in_the_queue_gives_way_to_the_next(make_app, locks, server):
    app, finish, runs = make_app(slots=1, allow_abort_jobs=True), asyncio.Event(), []

    @app.job()
    async def busy():
        await finish.wait()

    @app.job(locks.unique())
    async def job():
        runs.append(app.job_id)

    worker = await app.start_worker()
    await app.send(busy)
    await until(lambda: worker.job_tasks)
    aborting = asyncio.create_task((await app.send(job)).abort(timeout=20, poll_delay=0.01))
    await until(lambda: server.client.zcard("arq:abort"))
    again = await app.send(job)
    assert await app.send(job) is None
    finish.set()
    assert await aborting
    await app.result(again)
    assert runs == [again.job_id]


@pytest.mark.parametrize("held", [False, True], ids=["at once", "held"])
@pytest.mark.parametrize("queue", ["arq:queue", "another"])
async def test_a_duplicate_gets_the_existing_job(app, locks, queue, held):
    @app.job(locks.unique(on_duplicate="existing"))
    async def job():
        return app.job_id

    first = await app.send(job)
    if held:
        async with locks.hold_dispatches():
            second = await app.send(job, _queue_name=queue)
    else:
        second = await app.send(job, _queue_name=queue)
    assert second.job_id == first.job_id and await second.status() == JobStatus.queued
    await app.start_worker()
    assert await app.result(second) == first.job_id


async def test_the_existing_job_may_have_been_claimed_by_a_worker(app, locks):
    started, finish = asyncio.Event(), asyncio.Event()

    @app.job(locks.unique(on_duplicate="existing"))
    async def job():
        started.set()
        await finish.wait()
        return app.job_id

    first = await app.send_around(job)
    await app.start_worker()
    await started.wait()
    second = await app.send(job, _queue_name="another")
    result = asyncio.create_task(app.result(second))
    assert await second.status() == JobStatus.in_progress
    finish.set()
    assert await result == first.job_id


async def test_an_alias_a_cron_entry_and_a_direct_call_share_one_lock(app, locks, events):
    started, finish = asyncio.Event(), asyncio.Event()

    @locks.without_overlapping(on_busy="skip")
    async def sweep(ctx):
        started.set()
        await finish.wait()

    functions = [func(sweep, name="alias")]
    entry = cron(sweep, month=2, day=28, run_at_startup=True)
    await app.start_worker(functions=functions, cron_jobs=[entry])
    await started.wait()
    with pytest.raises(JobSkipped):
        await app.result(await Dispatcher(app.pool, locks, functions=functions).enqueue_job(sweep))
    with pytest.raises(JobSkipped):
        await sweep({})
    assert [event.key for event in events.named("skipped")] == await names(locks) * 2
    finish.set()


@virtual
async def test_each_tick_that_two_workers_send_runs_once(app, locks, events):
    ticks = []

    @locks.unique(until="tick", unique_for=1)
    async def tick(ctx):
        ticks.append(ctx["score"] // 1000)

    for _ in range(2):
        await app.start_worker(cron_jobs=[cron(tick, unique=False, **EVERY_SECOND)])
    await until(lambda: len(ticks) >= 3 and len(events.named("skipped")) >= 3)
    await app.stop_workers()
    assert len(set(ticks)) == len(ticks)
    assert {int(event.key.rpartition("@")[2]) for event in events.named("skipped")} <= set(ticks)


@own_server("user app on >secret ~* &* +@all")
async def test_locks_take_redis_settings(make_locks, server):
    where = {"host": "127.0.0.1", "port": server.port, "database": 3}
    locks = make_locks(RedisSettings(**where, username="app", password="secret"))
    async with locks.lock("k"):
        assert (await make_locks(f"{server.url}/3").inspect("k")).holders
        assert "app" in {client["user"] for client in server.client.client_list()}
    assert "secret" not in repr(locks)
