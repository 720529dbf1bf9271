"""A blocked or skipped delivery is no error to the tools that watch a worker."""

import asyncio
import logging
from collections import Counter
from urllib.request import ProxyHandler, build_opener

import pytest
import sentry_sdk
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind
from prometheus_client.parser import text_string_to_metric_families
from sentry_sdk.integrations.asyncio import AsyncioIntegration
from sentry_sdk.integrations.logging import LoggingIntegration
from sentry_sdk.transport import Transport
from taskiq import TaskiqMiddleware

from aiolocks import JobSkipped
from testbed.apps import environment, stock_workers
from testbed.processes import free_port, until

from ..helpers import waiting
from . import observed_app
from .test_brokers import on_k


@pytest.fixture(params=[True, False], ids=["parked", "in slots"])
def app(request, make_app):
    return make_app(park=request.param)


async def block_ten_skip_three_and_fail_one(app, locks, events):
    """The real failure shows that the observer is listening."""

    @app.job(on_k(locks))
    async def job():
        pass

    @app.job(on_k(locks, on_busy="skip"))
    async def skipper():
        pass

    @app.job(on_k(locks))
    async def broken():
        raise ZeroDivisionError

    await app.start_worker()
    async with locks.lock("k"):
        handles = [await job.kiq() for _ in range(10)]
        await events.wait("deferred", 10)
        for _ in range(3):
            with pytest.raises(JobSkipped):
                await app.result(await skipper.kiq())
    for handle in handles:
        await app.result(handle)
    with pytest.raises(ZeroDivisionError):
        await app.result(await broken.kiq())
    await app.stop_workers()


async def test_other_middlewares_and_the_log_see_only_runs(app, locks, events, caplog):
    caplog.set_level(logging.INFO, "taskiq")
    seen = Counter()

    class Spy(TaskiqMiddleware):
        def pre_execute(self, message):
            seen[message.task_name] += 1
            return message

    app.broker.middlewares.insert(0, Spy())
    await block_ten_skip_three_and_fail_one(app, locks, events)
    assert seen == {"job": 10, "broken": 1}
    assert caplog.text.count("Executing task") == 11
    assert app.broker.local_task_registry.keys() == {"job", "skipper", "broken"}
    assert not [name for name in app.broker.get_all_tasks() if "aiolocks" in name]


async def test_opentelemetry_has_one_span_for_each_run(app, locks, events, errors):
    pytest.importorskip("opentelemetry.instrumentation")
    from taskiq.middlewares.opentelemetry_middleware import OpenTelemetryMiddleware

    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracing = OpenTelemetryMiddleware(provider)
    tracing.set_broker(app.broker)
    app.broker.middlewares.insert(0, tracing)  # where Taskiq's instrumentor puts it
    await block_ten_skip_three_and_fail_one(app, locks, events)

    spans = exporter.get_finished_spans()
    runs = [span for span in spans if span.kind is SpanKind.CONSUMER]
    outcomes = Counter((span.name, span.status.is_ok) for span in runs)
    assert outcomes == {("execute/job", True): 10, ("execute/broken", False): 1}
    sends = {span.context.span_id for span in spans if span.kind is SpanKind.PRODUCER}
    assert all(span.parent.span_id in sends for span in runs)
    assert len(errors()) == 1


async def test_sentry_hears_only_of_real_errors(app, locks, events):
    reported = []

    class InProcess(Transport):
        def capture_envelope(self, envelope):
            if event := envelope.get_event():
                reported.append(event)

    sentry_sdk.init(
        transport=InProcess(),
        default_integrations=False,
        integrations=[LoggingIntegration(event_level=logging.ERROR), AsyncioIntegration()],
    )
    try:
        await block_ten_skip_three_and_fail_one(app, locks, events)
    finally:
        sentry_sdk.get_client().close()
        sentry_sdk.get_global_scope().set_client(None)
        asyncio.get_running_loop().set_task_factory(None)
    kinds = [event["exception"]["values"][-1]["type"] for event in reported]
    assert kinds == ["ZeroDivisionError"]


def scrape(port):
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as reply:
        families = text_string_to_metric_families(reply.read().decode())
    totals = Counter()
    for sample in (sample for family in families for sample in family.samples):
        totals[sample.name] += sample.value
    return totals


async def test_prometheus_exports_both_from_two_processes(server, locks, spawn, tmp_path):
    port = free_port()
    env = environment("taskiq", server.url, broker="list", flags=["--workers", 2])
    env |= {"METRICS_FOLDER": str(tmp_path), "METRICS_PORT": str(port)}
    (worker,) = map(spawn, await stock_workers(1, observed_app.__name__, env))
    await until(lambda: server.client.info()["blocked_clients"] == 2)  # so they take turns
    app = observed_app.build(env)
    job, skipper = app.jobs
    async with locks.lock("k"):
        handles = [await job.kiq() for _ in range(10)]
        await waiting(locks, "k", 10)
        for _ in range(3):
            with pytest.raises(JobSkipped):
                await app.result(await skipper.kiq())
    for handle in handles:
        await app.result(handle)
    await app.close()
    await app.locks.aclose()

    await until(lambda: scrape(port)["saved_results_total"] >= 10)
    totals = scrape(port)
    assert totals["received_tasks_total"] == totals["success_tasks_total"] == 10
    assert totals["found_errors_total"] == 0 and "ERROR" not in worker.output
    assert totals["aiolocks_skips_total"] == 3 and totals["aiolocks_deferrals_total"] >= 10
    assert sum(b"aiolocks" in file.read_bytes() for file in tmp_path.glob("counter_*")) == 2
