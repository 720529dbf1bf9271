"""Retries, requeues, schedules and pipelines: every way in which Taskiq sends a task itself."""

import asyncio
import sys

import pytest
from taskiq import (
    Context,
    ScheduleSource,
    SimpleRetryMiddleware,
    SmartRetryMiddleware,
    TaskiqDepends,
    TaskiqScheduler,
)

from aiolocks import JobSkipped
from aiolocks.integrations.taskiq import LockMiddleware
from testbed.apps import environment, stock_workers
from testbed.processes import Process, until

from ..helpers import held, names
from .test_brokers import on_k


class Schedules(ScheduleSource):
    def __init__(self):
        self.stored = []

    async def get_schedules(self):
        return self.stored

    async def add_schedule(self, schedule):
        self.stored.append(schedule)

    def post_send(self, task):
        self.stored.remove(task)


@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize("retry", [SimpleRetryMiddleware, SmartRetryMiddleware])
async def test_both_retry_middlewares_in_both_orders(make_app, locks, events, retry, ours_first):
    both = [LockMiddleware(locks), retry()]
    app, runs = make_app(middlewares=both if ours_first else both[::-1]), []

    @app.job(locks.unique("{n}"), on_k(locks, ordered=True), tries=3)
    async def job(n: int):
        runs.append((n, app.attempt))
        assert f"unique:job:{n}" in await names(locks)
        if app.attempt < 3:
            raise ValueError

    await app.start_worker()
    async with locks.lock("k"):
        handles = [await job.kiq(n) for n in range(2)]
        await events.wait("deferred", 2)
    await asyncio.gather(*map(app.result, handles))
    assert runs == [(n, attempt) for n in range(2) for attempt in (1, 2, 3)]
    assert not events.named("skipped")


@pytest.mark.parametrize("no_result_on_retry", [True, False])
async def test_a_retry_that_is_only_scheduled_keeps_the_claim(
    make_app, locks, events, no_result_on_retry
):
    source = Schedules()
    retry = SmartRetryMiddleware(
        schedule_source=source, default_delay=500, no_result_on_retry=no_result_on_retry
    )
    app, runs = make_app(middlewares=[retry, LockMiddleware(locks)]), []

    @app.job(locks.unique("k", unique_for=100), tries=2)
    async def job():
        runs.append(app.attempt)
        raise ValueError

    async def waits_for_its_retry():
        return source.stored and (await held(locks, "unique:job:k"))[0].time_left > 500

    await app.start_worker()
    handle = await job.kiq()
    await until(waits_for_its_retry)
    assert (await job.kiq()).task_id == handle.task_id
    await TaskiqScheduler(app.broker, [source]).on_ready(source, source.stored[0])
    await until(lambda: len(runs) == 2)
    await app.stop_workers()
    assert runs == [1, 2] and await names(locks) == []


async def test_requeue_keeps_the_claim_and_the_place(app, locks):
    runs = []

    @app.job(locks.unique("{n}"), on_k(locks, ordered=True))
    async def job(n: int, context: Context = TaskiqDepends()):
        runs.append((n, (await held(locks, f"unique:job:{n}"))[0].fence))
        if len(runs) < 3:
            async with locks.hold_dispatches():  # which must not swallow it
                await context.requeue()

    handles = [await job.kiq(n) for n in range(2)]
    await app.start_worker()
    await asyncio.gather(*map(app.result, handles))
    assert runs[:3] == [runs[0]] * 3 and [n for n, _ in runs] == [0, 0, 0, 1]


async def test_labels_passed_on_to_another_task_carry_no_claim(app, locks):
    @app.job(locks.unique("k"))
    async def child():
        return await names(locks, "unique:child:*")

    @app.job(locks.unique("k"))
    async def parent(context: Context = TaskiqDepends()):
        return await app.result(await child.kicker().with_labels(**context.message.labels).kiq())

    await app.start_worker()
    assert await app.result(await parent.kiq()) == ["unique:child:k"]


async def test_a_scheduler_is_not_raised_at_for_a_duplicate(app, locks, events):
    @app.job(locks.unique("k", until="expired", on_duplicate="raise"))
    async def job():
        pass

    source, app.broker.is_scheduler_process = Schedules(), True
    for _ in range(2):
        await job.schedule_by_cron(source, "* * * * *")
        await TaskiqScheduler(app.broker, [source]).on_ready(source, source.stored[0])
    assert not source.stored and len(events.named("skipped")) == 1
    assert await locks.force_release("unique:job:k")


async def test_two_stock_schedulers(server, locks, spawn):
    env, module = environment("taskiq", server.url), "tests.taskiq.scheduled_app"
    (worker,) = map(spawn, await stock_workers(1, module, env))
    command = (sys.executable, "-m", "taskiq", "scheduler", f"{module}:scheduler")
    schedulers = [spawn(Process(*command, env=env)) for _ in range(2)]
    await until(lambda: "more like 'slow'" in worker.output, timeout=40)  # a summary of skips
    assert server.client.get("slow") == "1"
    server.client.set("finish", 1)
    await until(lambda: int(server.client.get("slow")) > 1)
    for each in schedulers:
        await each.says("skipped 'once' (duplicate)")
    assert server.client.get("once") == "1"
    assert all(each.alive and "Traceback" not in each.output for each in (worker, *schedulers))
    for each in (*schedulers, worker):
        each.kill()
    server.client.flushall()


async def test_pipelines(app, locks, events):
    pipelines = pytest.importorskip("taskiq_pipelines")
    app.broker.add_middlewares(pipelines.PipelineMiddleware())

    @app.job()
    async def first(n: int):
        return n + 1

    @app.job(locks.unique(), on_k(locks))
    async def second(n: int):
        return n * 10

    pipeline = lambda: pipelines.Pipeline(app.broker, first).call_next(second).call_next(first)  # noqa: E731
    await app.start_worker()
    async with locks.lock("k"):
        blocked = await pipeline().kiq(1)
        await events.wait("deferred")
        with pytest.raises(JobSkipped):  # it fails visibly, where it could have hung
            await app.result(await pipeline().kiq(1))
        assert not await blocked.is_ready()
    assert await app.result(blocked) == 21
