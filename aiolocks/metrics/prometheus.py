"""Prometheus metrics: `locks.on("*")(PrometheusListener())`."""

from ..extras import require

require("prometheus_client", extra="prometheus", package="prometheus-client")

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram

from ..events import Event
from .instruments import BUCKETS, COUNTERS, HISTOGRAMS, readings


class PrometheusListener:
    """A registry takes each metric once, so give the same listener to every Locks."""

    def __init__(self, registry: CollectorRegistry = REGISTRY) -> None:
        self._histograms = {
            each: Histogram(*each, "aiolocks", unit="seconds", registry=registry, buckets=BUCKETS)
            for each in HISTOGRAMS
        }
        self._counters = {each: Counter(*each, "aiolocks", registry=registry) for each in COUNTERS}

    def __call__(self, event: Event) -> None:
        for instrument, value, labels in readings(event):
            if instrument in self._histograms:
                self._histograms[instrument].labels(**labels).observe(value)
            else:
                self._counters[instrument].labels(**labels).inc(value)
