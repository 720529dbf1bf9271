"""`create_worker` can replace any setting, and a worker can be run twice."""

import asyncio
import pickle

import pytest
from arq import func
from arq.jobs import Job
from arq.worker import create_worker

from aiolocks import LockError
from aiolocks.integrations.arq import Dispatcher
from testbed.processes import until

from ..helpers import names
from .test_settings import SERIALIZERS, blocked_on_k

JSON = dict(zip(("job_serializer", "job_deserializer"), SERIALIZERS["json"], strict=True))


async def nothing(ctx):
    pass


def start(app, worker):
    worker.running = asyncio.create_task(worker.async_run())
    app.workers.append(worker)


def worker_with(settings, **overrides):
    return create_worker(settings, handle_signals=False, poll_delay=0.01, **overrides)


def guarded_job(app):
    @app.job(app.locks.unique(), blocked_on_k(app.locks))
    async def job(n):
        return app.attempt

    return job


async def follows_its_rules(app, events, job, n=1):
    """It is dropped as a duplicate, parked, called and run once, and leaves nothing behind."""
    events.clear()
    async with app.locks.lock("k"):
        handle = await app.send(job, n)
        await events.wait("deferred")
        await app.send_around(job, n)
        await events.wait("skipped")
    assert await app.result(handle, timeout=5) == 1
    assert await names(app.locks) == []


@pytest.mark.parametrize("name", ["on_job_start", "on_job_end", "on_startup", "on_shutdown"])
async def test_a_replaced_hook(app, events, name):
    job, calls = guarded_job(app), []

    async def replaced(ctx):
        calls.append("replaced")

    async def hook(ctx):
        calls.append("new")

    start(app, worker_with(app.entry(**{name: replaced}), **{name: hook}))
    await follows_its_rules(app, events, job)
    await app.stop_workers()
    assert set(calls) == {"new"}


async def test_replaced_functions(app, events):
    settings = app.entry(functions=[nothing])
    job = guarded_job(app)
    start(app, worker_with(settings, functions=app.functions))
    await follows_its_rules(app, events, job)


async def test_replaced_serializers(make_app, events):
    app = make_app(**JSON)
    job = guarded_job(app)
    start(app, worker_with(app.entry(job_serializer=None, job_deserializer=None), **JSON))
    await follows_its_rules(app, events, job)


async def test_a_replaced_start_up_hook_that_reads_a_job(app, events):
    job, seen = guarded_job(app), []
    other = await app.pool.enqueue_job("other", _queue_name="elsewhere")

    async def on_startup(ctx):
        pool = ctx["redis"]
        seen.append(await Job(other.job_id, pool, "elsewhere", pool.job_deserializer).info())

    start(app, worker_with(app.entry(), on_startup=on_startup))
    await follows_its_rules(app, events, job)
    assert [info.function for info in seen] == ["other"]


async def test_with_both_of_its_settings_replaced_a_job_fails_and_says_why(app, locks):
    @app.job(blocked_on_k(locks))
    async def job():
        pytest.fail("ran without the middleware")

    start(app, worker_with(app.entry(), on_startup=nothing, job_deserializer=pickle.loads))
    with pytest.raises(LockError, match="no lock middleware"):
        await app.result(await app.send(job))


@pytest.mark.parametrize("overrides", [{}, {"on_startup": nothing}], ids=["stock", "replaced"])
@pytest.mark.parametrize("closed", [False, True], ids=["open", "closed"])
async def test_a_worker_that_is_run_twice(app, server, events, overrides, closed):
    job, pools = guarded_job(app), []

    async def probe(ctx):
        pools.append(ctx["redis"])
        return await ctx["redis"].enqueue_job("job", Parcel())

    app.functions.append(func(probe, name="probe", keep_result=0))
    worker = worker_with(app.entry(), burst=True, **overrides)
    await app.send(job, 0)
    assert await worker.run_check() == 1
    if closed:
        await worker.close()
    worker.burst = False
    start(app, worker)
    await follows_its_rules(app, events, job)

    await app.send(job, Parcel(), _queue_name="elsewhere")
    await app.pool.enqueue_job("probe")
    await events.wait("skipped", 2)
    assert isinstance(pools[0], Dispatcher)
    assert pools[0].connection_pool is worker.pool.connection_pool
    assert server.client.zcard("elsewhere") == 1

    await app.stop_workers()
    await until(lambda: not server.client.pubsub_channels(), timeout=5)
    await app.locks.force_release(events.named("skipped")[-1].key)


class Parcel(dict):
    """Its class is part of its key only where pickle carries it."""


async def test_a_burst_worker_whose_jobs_have_no_rules_starts_nothing_of_ours(app):
    @app.job()
    async def job():
        pass

    await app.send(job)
    worker, before = worker_with(app.entry(), burst=True), asyncio.all_tasks()
    await worker.main()
    left = asyncio.all_tasks() - before
    await worker.close()
    assert worker.jobs_complete == 1 and not left
