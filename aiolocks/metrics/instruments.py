"""What is measured. Labels name the job and never the key, of which there is no end."""

from collections.abc import Iterator
from typing import NamedTuple

from ..events import Acquired, Deferred, Event, Lost, Overtaken, Released, Skipped

BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 30, 120, 600, 3600)


class Instrument(NamedTuple):
    name: str
    description: str
    labels: tuple[str, ...] = ("job_name",)  # `job` is taken: Prometheus names its targets by it


WAIT = Instrument("wait", "Time from asking for a lock to holding it")
HOLD = Instrument("hold", "Time for which a lock was held")
SKIPS = Instrument("skips", "Jobs dropped, as duplicates or as busy", ("job_name", "reason"))
DEFERRALS = Instrument("deferrals", "Times that a blocked job was put back", ("job_name", "reason"))
LOSSES = Instrument("losses", "Locks lost by their holders", ("job_name", "reason"))
OVERTAKES = Instrument("overtakes", "Ordered jobs that were passed over")

HISTOGRAMS = (WAIT, HOLD)
COUNTERS = (SKIPS, DEFERRALS, LOSSES, OVERTAKES)


def readings(event: Event) -> Iterator[tuple[Instrument, float, dict[str, str]]]:
    job = {"job_name": event.job or ""}
    if isinstance(event, Acquired):
        yield WAIT, event.waited, job
    if isinstance(event, Released | Lost):
        yield HOLD, event.held, job
    if isinstance(event, Skipped | Lost):
        yield (LOSSES if isinstance(event, Lost) else SKIPS), 1, job | {"reason": event.reason}
    if isinstance(event, Deferred):
        yield DEFERRALS, 1, job | {"reason": event.reason}
    if isinstance(event, Overtaken):
        yield OVERTAKES, 1, job
