"""OpenTelemetry metrics: `locks.on("*")(OpenTelemetryListener())`."""

from ..extras import require

require("opentelemetry.metrics", extra="opentelemetry", package="opentelemetry-api")

from opentelemetry.metrics import MeterProvider, get_meter

from ..events import Event
from .instruments import BUCKETS, COUNTERS, HISTOGRAMS, readings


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
