"""Prometheus metrics: `locks.on("*")(PrometheusListener())`."""

import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from ..events import Event
from ..extras import require
from ..locks import Locks
from .backlog import OLDEST, BacklogGauges
from .instruments import BUCKETS, COUNTERS, HISTOGRAMS, Instrument, readings

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

require("prometheus_client", extra="prometheus", package="prometheus-client")


class PrometheusListener:
    """A registry takes each metric once, so give the same listener to every Locks."""

    def __init__(self, registry: CollectorRegistry | None = None) -> None:
        self._registry = registry
        self._metrics: dict[Instrument, Any] = {}
        # prometheus_client decides at import whether it serves several processes, and Taskiq's
        # middleware asks for that only when it is built. So we are never the first to import it.
        if "prometheus_client" in sys.modules:
            self._register()

    def __call__(self, event: Event) -> None:
        if not self._metrics:
            self._register()
        for instrument, value, labels in readings(event):
            metric = self._metrics[instrument].labels(**labels)
            (metric.observe if instrument in HISTOGRAMS else metric.inc)(value)

    def _register(self) -> None:
        from prometheus_client import REGISTRY, Counter, Histogram

        registry = self._registry or REGISTRY
        for each in HISTOGRAMS:
            self._metrics[each] = Histogram(
                *each, "aiolocks", unit="seconds", registry=registry, buckets=BUCKETS
            )
        for each in COUNTERS:
            self._metrics[each] = Counter(*each, "aiolocks", registry=registry)


class BacklogCollector:
    """`REGISTRY.register(BacklogCollector(locks))`, in any process. Each scrape asks Redis.

    The `queues` named here read 0 even before any job of theirs has been parked.
    """

    def __init__(self, locks: Locks, *, queues: Iterable[str] = ()) -> None:
        self._gauges = BacklogGauges(locks, queues)

    def describe(self) -> list[Any]:
        return []  # or registering it would ask Redis

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import GaugeMetricFamily

        for gauge, values in self._gauges.read().items():
            name, unit = f"aiolocks_{gauge.name}", "seconds" if gauge is OLDEST else ""
            family = GaugeMetricFamily(name, gauge.description, labels=gauge.labels, unit=unit)
            for queue, value in values.items():
                family.add_metric([queue], value)
            yield family
