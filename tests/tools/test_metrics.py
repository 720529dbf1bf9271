import asyncio
from contextlib import suppress

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from prometheus_client import CollectorRegistry

from aiolocks import LockLost
from aiolocks.metrics.opentelemetry import OpenTelemetryListener
from aiolocks.metrics.prometheus import PrometheusListener
from testbed.processes import until


@pytest.fixture
def everything_happens(app, locks, events):
    @app.job(locks.unique("{secret}"), locks.without_overlapping("k", shared=True, backoff=600))
    async def job(secret: str):
        pass

    async def happen():
        await app.start_worker()
        with suppress(LockLost):
            async with locks.lock("k"):
                handle, _ = await app.send(job, "a key"), await app.send(job, "a key")
                await events.wait("deferred")
                await asyncio.shield(locks.force_release("k"))
        await app.result(handle)
        await events.wait("released")

    return happen


async def test_prometheus(locks, everything_happens):
    locks.on("*")(PrometheusListener(registry := CollectorRegistry()))
    await everything_happens()
    samples = [sample for metric in registry.collect() for sample in metric.samples]
    assert {
        (s.name, *s.labels.values()): s.value
        for s in samples
        if s.name.endswith(("_total", "_count"))
    } == {
        ("aiolocks_wait_seconds_count", ""): 1,
        ("aiolocks_wait_seconds_count", "job"): 1,
        ("aiolocks_hold_seconds_count", ""): 1,
        ("aiolocks_hold_seconds_count", "job"): 1,
        ("aiolocks_skips_total", "job", "duplicate"): 1,
        ("aiolocks_deferrals_total", "job", "busy"): 1,
        ("aiolocks_losses_total", "", "taken"): 1,
    }
    assert registry.get_sample_value("aiolocks_wait_seconds_sum", {"job_name": "job"}) > 0


async def test_opentelemetry(locks, everything_happens):
    reader = InMemoryMetricReader()
    locks.on("*")(OpenTelemetryListener(MeterProvider([reader])))
    await everything_happens()
    metrics = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    points = {(m.name, *p.attributes.values()): p for m in metrics for p in m.data.data_points}
    assert points.keys() == {
        *((f"aiolocks.{name}", job) for name in ("wait", "hold") for job in ("", "job")),
        ("aiolocks.skips", "job", "duplicate"),
        ("aiolocks.deferrals", "job", "busy"),
        ("aiolocks.losses", "", "taken"),
    }
    assert points["aiolocks.skips", "job", "duplicate"].value == 1
    assert points["aiolocks.wait", "job"].sum > 0


async def test_both_carry_the_reasons_of_rates_and_debounce(app, locks, events):
    locks.on("*")(PrometheusListener(registry := CollectorRegistry()))
    locks.on("*")(OpenTelemetryListener(MeterProvider([reader := InMemoryMetricReader()])))

    @app.job(locks.debounced(quiet=0.2), locks.rate_limited("api", limit=1, per=0.1, shared=True))
    async def job():
        pass

    def is_deferred_for(reason):
        return reason in {event.reason for event in events.named("deferred")}

    await locks.pause("api", 600)
    await app.start_worker()
    while not is_deferred_for("debounced"):  # a slow worker may miss the quiet spell
        await app.send(job)
        await asyncio.sleep(0.05)
    last = await app.send(job)
    await until(lambda: is_deferred_for("rate_limited"))
    await locks.force_release("rate:api")
    await app.result(last)
    await events.wait("skipped")

    expected = {("deferrals", "debounced"), ("deferrals", "rate_limited"), ("skips", "superseded")}
    for name, reason in expected:
        labels = {"job_name": "job", "reason": reason}
        assert registry.get_sample_value(f"aiolocks_{name}_total", labels) >= 1
    metrics = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    assert expected <= {
        (metric.name.removeprefix("aiolocks."), point.attributes.get("reason"))
        for metric in metrics
        for point in metric.data.data_points
    }
