"""The ways in which people configure an ARQ worker."""

import asyncio
import json
import signal
import time
from functools import partial

import msgpack
import pytest
from arq import ArqRedis, Retry, cron, func
from arq.connections import RedisSettings
from arq.jobs import SerializationError
from arq.worker import Worker, create_worker

from aiolocks import LockError, LockLost, Locks, current_lease
from aiolocks.integrations.arq import Dispatcher, LockMiddleware
from testbed.processes import until
from testbed.servers import Server

from ..helpers import Overlaps, is_free, names, real_too, virtual

SERIALIZERS = {
    "json": (lambda data: json.dumps(data).encode(), json.loads),
    "msgpack": (msgpack.packb, partial(msgpack.unpackb, raw=False)),
}
imported = None


def blocked_on_k(locks, **options):
    return locks.without_overlapping("k", shared=True, backoff=600, **options)


async def test_a_settings_class_with_names_import_strings_and_hooks(
    app, locks, server, monkeypatch
):
    calls = []

    def hook(name):
        async def record(ctx):
            calls.append((name, bool((await locks.inspect("k")).holders)))

        return record

    @locks.unique()
    async def follow_up(ctx):
        return "followed"

    @blocked_on_k(locks)
    async def first(ctx):
        assert isinstance(ctx["redis"], Dispatcher)
        jobs = [await ctx["redis"].enqueue_job(f"{__name__}.imported") for _ in range(2)]
        return [job is None for job in jobs]

    monkeypatch.setitem(globals(), "imported", follow_up)

    @LockMiddleware(locks)
    class Settings:
        functions = [func(first, name="renamed", keep_result=77), f"{__name__}.imported"]
        redis_settings = RedisSettings.from_dsn(server.url)
        max_jobs = 1
        on_startup, on_shutdown = hook("startup"), hook("shutdown")
        on_job_start, on_job_end, after_job_end = hook("start"), hook("end"), hook("after")

    queue = Dispatcher(app.pool, locks, functions=Settings.functions)
    job = await queue.enqueue_job(first)
    assert isinstance(queue, ArqRedis)
    assert ((info := await job.info()).function, info.args, info.kwargs) == ("renamed", (), {})
    worker = create_worker(Settings, burst=True, poll_delay=0.01, handle_signals=False)
    assert await worker.run_check() == 2
    await worker.close()
    assert await job.result(0) == [False, True]
    assert 60 < server.client.ttl(f"arq:result:{job.job_id}") <= 77
    assert calls[:4] == [("startup", False), ("start", True), ("end", True), ("after", False)]
    assert calls[-1] == ("shutdown", False)


@pytest.mark.parametrize("name", SERIALIZERS)
async def test_serializers(make_app, locks, events, caplog, name):
    dumps, loads = SERIALIZERS[name]
    app = make_app(job_serializer=dumps, job_deserializer=loads)

    @app.job(locks.unique(), blocked_on_k(locks))
    async def job(n: int):
        return n

    @app.job(blocked_on_k(locks, on_busy="skip"))
    async def skipper():
        pytest.fail("ran without the lock")

    await app.start_worker()
    async with locks.lock("k"):
        handle = await app.send(job, 1)
        await events.wait("deferred")
        assert await app.send(job, "1") is None
        with pytest.raises(SerializationError, match="skipped skipper"):
            await app.result(await app.send(skipper))
    assert await app.result(handle) == 1
    assert {record.name for record in caplog.records} == {"aiolocks"}


@virtual
async def test_retry_jobs_false_still_brings_back_a_blocked_job(make_app, locks, events):
    app = make_app(retry_jobs=False)

    @app.job(locks.unique(), blocked_on_k(locks, max_hold=0.1), tries=5)
    async def job(how: str):
        if how == "retries":
            raise Retry
        await asyncio.sleep(60 if how == "loses" else 0)
        return app.attempt

    await app.start_worker()
    async with locks.lock("k"):
        handles = [await app.send(job, how) for how in ("returns", "retries", "loses")]
        await events.wait("deferred", 3)
    assert await app.result(handles[0]) == 1
    for handle, error in zip(handles[1:], (Retry, LockLost), strict=True):
        with pytest.raises(error):
            await app.result(handle)
    assert await names(locks) == []


async def test_keep_result_zero(make_app, locks, server):
    app, runs = make_app(keep_result=0), []

    @app.job(locks.unique(), locks.without_overlapping())
    async def job(n: int):
        runs.append(n)

    await app.start_worker()
    for expected in (2, 4):
        assert await app.send(job, 1) and await app.send(job, 2)
        await until(lambda e=expected: len(runs) == e and not server.client.keys("arq:job:*"))
    assert not server.client.keys("arq:result:*")


async def test_burst_mode_waits_for_blocked_jobs(app, locks):
    overlaps = Overlaps()

    @app.job(blocked_on_k(locks))
    async def job():
        await overlaps.visit()

    for _ in range(25):
        await app.send(job)
    worker = await app.start_worker(burst=True)
    await worker.running
    assert (worker.jobs_complete, worker.jobs_failed, overlaps.most[None]) == (25, 0, 1)


async def test_several_queues_share_a_key(make_app, locks):
    apps, overlaps = [make_app(queue="a"), make_app(queue="b")], Overlaps()

    async def job():
        await overlaps.visit()

    jobs = [app.job(blocked_on_k(locks))(job) for app in apps]
    handles = [await apps[0].send(jobs[0], _queue_name=queue) for queue in "ab" * 15]
    for app in apps:
        await app.start_worker()
    await asyncio.gather(*map(apps[0].result, handles))
    assert overlaps.most[None] == 1 and all(app.pickups >= 15 for app in apps)


async def test_locks_on_a_second_redis(make_app, make_locks, server):
    with Server() as second:
        locks, overlaps = make_locks(second.url), Overlaps()
        app = make_app(locks)

        @app.job(locks.unique(), blocked_on_k(locks))
        async def job(n: int):
            await overlaps.visit()

        handles = [await app.send(job, n // 2) for n in range(20)]
        await app.start_worker()
        await asyncio.gather(*map(app.result, handles[::2]))
        assert handles[1::2] == [None] * 10 and overlaps.most[None] == 1
        assert not server.client.keys("aiolocks:*") and not second.client.keys("arq:*")
        await app.close()
        await locks.aclose()


@pytest.mark.parametrize("wait_for_jobs", [0, 30])
async def test_shutdown_keeps_the_claim_and_the_place_of_a_job_that_will_rerun(
    app, locks, wait_for_jobs
):
    finish, runs = asyncio.Event(), []

    @app.job(locks.unique(), blocked_on_k(locks, ordered=True), tries=2)
    async def job(n: int):
        runs.append(n)
        await finish.wait()

    worker = await app.start_worker(job_completion_wait=wait_for_jobs)
    handles = [await app.send(job, n) for n in range(2)]
    await until(lambda: worker.jobs_retried and len(worker.tasks) == 1)
    if wait_for_jobs:
        worker.handle_sig_wait_for_completion(signal.SIGTERM)
        finish.set()
        await asyncio.wait([worker.running])
    await app.stop_workers()
    assert runs == [0] and not (await locks.inspect("k")).holders
    assert len(await names(locks, "unique:*")) == (1 if wait_for_jobs else 2)
    finish.set()
    await app.start_worker()
    await app.result(handles[1])
    assert runs == ([0, 1] if wait_for_jobs else [0, 0, 1])


async def test_a_blocked_job_starts_without_waiting_for_a_poll(app, locks, events):
    @app.job(blocked_on_k(locks))
    async def job():
        return "ran"

    async with locks.lock("k"):
        handle = await app.send(job)
        await app.start_worker(poll_delay=600)
        await events.wait("deferred")
    assert await app.result(handle) == "ran"


async def test_a_hook_that_raises_strands_no_lock(app, locks):
    async def fail(ctx):
        raise KeyError

    @app.job(blocked_on_k(locks))
    async def job():
        pass

    await app.send(job)
    worker = await app.start_worker(on_job_start=fail)
    with pytest.raises(KeyError):
        await worker.running
    await until(lambda: is_free(locks, "k"), timeout=5)
    app.workers.clear()
    await worker.close()


async def test_what_cannot_be_safe_is_refused_at_start_up(app, locks, server):
    @locks.unique("{context}")
    async def keyed_on_ctx(context):
        pass

    @app.job(locks.unique())
    async def job():
        pass

    with pytest.raises(ValueError, match="context"):
        LockMiddleware(locks)({"functions": [keyed_on_ctx]})
    with pytest.raises(ValueError, match="another Locks"):
        LockMiddleware(Locks(server.url))({"functions": [job]})
    with pytest.raises(TypeError, match="already"):
        LockMiddleware(locks)(app.entry())
    with pytest.raises(TypeError, match="create_pool"):
        Dispatcher(server.url, locks)

    def strict(data):
        return json.dumps({key: data[key] for key in ("t", "f", "a", "k", "et")}).encode()

    settings = app.entry(job_serializer=strict, job_deserializer=json.loads)
    worker = Worker(**settings, handle_signals=False)
    with pytest.raises(LockError, match="serializer"):
        await worker.async_run()
    await worker.close()


EVERY_SECOND = {"second": set(range(60)), "microsecond": 0}


@virtual
async def test_a_cron_job_that_spans_three_ticks(app, locks, events, errors, caplog):
    runs = []

    @locks.without_overlapping(on_busy="skip")
    async def tick(ctx):
        runs.append(current_lease().fence)
        if len(runs) == 1:
            await events.wait("skipped", 3)

    worker = await app.start_worker(cron_jobs=[cron(tick, **EVERY_SECOND)])
    await until(lambda: len(runs) == 2)
    assert [event.job.rpartition(".")[2] for event in events.named("skipped")] == ["tick"] * 3
    assert not worker.running.done() and not errors()


@real_too
async def test_two_workers_send_one_tick_and_it_runs_once(app, locks, events, caplog):
    runs = []

    @locks.unique(until="expired", unique_for=30)
    async def tick(ctx):
        runs.append(time.time())

    for _ in range(2):
        await app.start_worker(
            cron_jobs=[cron(tick, month=2, day=28, run_at_startup=True, unique=False)]
        )
    skipped = await events.wait("skipped")
    await until(lambda: runs)
    assert len(runs) == 1 and "sent without" not in caplog.text
    assert await locks.force_release(skipped.key)


async def test_a_blocked_cron_job_runs_when_it_is_called(app, locks, events):
    runs = []

    @blocked_on_k(locks)
    async def tick(ctx):
        runs.append(ctx["job_try"])

    async with locks.lock("k"):
        await app.start_worker(cron_jobs=[cron(tick, month=2, day=28, run_at_startup=True)])
        await events.wait("deferred")
    await until(lambda: runs)  # ARQ would hide it for a minute
    assert runs == [1]
