"""The default listener: a log line for each event, and a summary for a flood of them.

It uses %r throughout, so that a key cannot forge a log line.
"""

import asyncio
import logging
from dataclasses import dataclass
from functools import partial

from . import clock
from .events import Deferred, Event, Lost, Overtaken, Skipped

log = logging.getLogger("aiolocks")

# A flood is summarised after this long, and then ever less often while it lasts.
FIRST_SUMMARY, LONGEST_SUMMARY = 2.0, 60.0

_DEFERRED = {
    "busy": "is busy",
    "rate_limited": "is at its rate limit",
    "debounced": "is not quiet yet",
    "unavailable": "cannot be asked for, as Redis is unavailable",
}

Topic = tuple[asyncio.AbstractEventLoop, str, str, str]  # and the event's name, key and reason


@dataclass(slots=True)
class _Flood:
    since: float
    timer: clock.Handle
    count: int = 0
    last: Event | None = None
    longest_line: int = 0


class EventLog:
    def __init__(self) -> None:
        self._floods: dict[Topic, _Flood] = {}

    def __call__(self, event: Event) -> None:
        if not log.isEnabledFor(_level(event)):
            return
        if isinstance(event, Lost):
            text = "lost %r (%s) after %.1f s: fence %d, job %r"
            log.warning(text, event.key, event.reason, event.held, event.fence, event.job_id)
            return
        topic = (asyncio.get_running_loop(), event.name, event.key, getattr(event, "reason", ""))
        if (flood := self._floods.get(topic)) is None:
            job_id = "" if isinstance(event, Skipped) else f", job {event.job_id!r}"
            _write(event, f"{event.job!r}{job_id}", getattr(event, "position", 0))
            self._watch(topic, FIRST_SUMMARY)
        else:
            flood.count, flood.last = flood.count + 1, event
            flood.longest_line = max(flood.longest_line, getattr(event, "position", 0))

    def flush(self) -> None:
        """Write this event loop's summaries now."""
        loop = asyncio.get_running_loop()
        for topic in [each for each in list(self._floods) if each[0] is loop]:
            self._summarise(topic, None)

    def _watch(self, topic: Topic, seconds: float) -> None:
        then = min(2 * seconds, LONGEST_SUMMARY)
        timer = clock.call_later(seconds, partial(self._summarise, topic, then))
        self._floods[topic] = _Flood(clock.monotonic(), timer)

    def _summarise(self, topic: Topic, next_in: float | None) -> None:
        flood = self._floods.pop(topic)
        flood.timer.cancel()
        if flood.last is not None:
            lasted = clock.monotonic() - flood.since
            who = f"{flood.count} more like {flood.last.job!r} in {lasted:.0f} s"
            _write(flood.last, who, flood.longest_line)
            if next_in is not None:
                self._watch(topic, next_in)


def _level(event: Event) -> int:
    asked_for = isinstance(event, Deferred) or getattr(event, "reason", "") == "superseded"
    return logging.INFO if asked_for else logging.WARNING


def _write(event: Event, who: str, line: int) -> None:
    if isinstance(event, Skipped):
        log.log(_level(event), "skipped %s (%s): %s", who, event.reason, event.why)
    elif isinstance(event, Overtaken):
        log.warning("passed over %s, in line for %r", who, event.key)
    elif isinstance(event, Deferred):
        length = f", with {line} in line" if line else ""
        log.info("deferred %s: %r %s%s", who, event.key, _DEFERRED[event.reason], length)
