"""OpenTelemetry metrics: `locks.on("*")(OpenTelemetryListener())`."""

from ..extras import require

require("opentelemetry.metrics", extra="opentelemetry", package="opentelemetry-api")

from collections.abc import Iterable
from functools import partial

from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation, get_meter

from ..events import Event
from ..locks import Locks
from .backlog import GAUGES, OLDEST, BacklogGauges
from .instruments import BUCKETS, COUNTERS, HISTOGRAMS, Instrument, readings


class OpenTelemetryListener:
    """Records to the global meter provider, unless it is given another."""

    def __init__(self, meter_provider: MeterProvider | None = None) -> None:
        meter = get_meter("aiolocks", meter_provider=meter_provider)
        self._record = {
            each: meter.create_histogram(
                f"aiolocks.{each.name}",
                "s",
                each.description,
                explicit_bucket_boundaries_advisory=BUCKETS,
            ).record
            for each in HISTOGRAMS
        } | {
            each: meter.create_counter(f"aiolocks.{each.name}", "1", each.description).add
            for each in COUNTERS
        }

    def __call__(self, event: Event) -> None:
        for instrument, value, labels in readings(event):
            self._record[instrument](value, labels)


def observe_backlog(
    locks: Locks, meter_provider: MeterProvider | None = None, *, queues: Iterable[str] = ()
) -> None:
    """Export the gauges of parked jobs from any process. Each collection asks Redis.

    The `queues` named here read 0 even before any job of theirs has been parked.
    """
    meter = get_meter("aiolocks", meter_provider=meter_provider)
    gauges = BacklogGauges(locks, queues)
    unread: dict[Instrument, dict[str, float]] = {}

    def observe(gauge: Instrument, options: CallbackOptions) -> list[Observation]:
        if gauge not in unread:  # one reading serves all the gauges of a collection
            unread.update(gauges.read())
        return [Observation(value, {"queue": queue}) for queue, value in unread.pop(gauge).items()]

    for each in GAUGES:
        name, unit = f"aiolocks.{each.name}", "s" if each is OLDEST else "1"
        meter.create_observable_gauge(name, [partial(observe, each)], unit, each.description)
