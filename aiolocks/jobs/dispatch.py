"""Sending a job: each rule has its say first, and all is undone if the send fails."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .. import clock
from ..errors import JobSkipped
from ..leases.loop_state import briefly
from ..store.store import Answer, JobRef
from .admission import admitted
from .job import Job
from .rule import Drop, IsGone, Outcome, Permit, Queued
from .skipping import skip
from .stamp import Stamp, new_id

# How long a producer that died in mid-send keeps others waiting.
SEND_GRACE = 5.0


class Dropped(NamedTuple):
    drop: Drop
    error: JobSkipped


class Dispatch:
    def __init__(
        self,
        job: Job,
        job_id: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        *,
        delay: float = 0.0,
        held_back: bool = True,
        queue: str = "",
        is_gone: IsGone | None = None,
    ) -> None:
        """Renders the keys, so that bad arguments fail before anything is claimed or committed.

        `queue` is for a framework that keeps a blocked job in its own queue.
        """
        self.space = job.space
        self.delay = delay
        self.held_back = held_back
        self.is_gone = is_gone
        self.stamp = stamp = Stamp(job_id, new_id())
        self.ref = JobRef(id=stamp.dispatch, name=job.name, job_id=job_id)
        if queue:
            self.ref["queue"] = queue
        self.permits: list[Permit] = []
        self._call = args, kwargs
        arguments = job.arguments(args, kwargs, clock.time() + max(delay, 0) * held_back)
        self._rules = job.apply(stamp, lambda: arguments)
        stamp.granted = any(rule.drops_duplicates for rule in job.rules)

    async def send(self, put: Callable[[], Awaitable[bool]]) -> Dropped | None:
        """Call `put`, unless a rule drops the job. It returns whether the queue took the job."""
        self.loop_state = self.space.loop_state()
        self.sender_permits = sender.permits if (sender := admitted.get()) else ()
        try:
            for rule, keys in self._rules:
                if (drop := await rule.on_send(self, keys)) is not None:
                    self._end("over")
                    who = (self.ref["name"], self.stamp.job_id)
                    return Dropped(drop, skip(self.space, drop, *who, *self._call))
            sent = await put()
        except BaseException:
            if answers := self._end("over"):
                await briefly(asyncio.gather(*answers))
            raise
        # The job is on its way even if these fail: at worst its claim lapses early.
        for answer in self._end(Queued(self.delay) if sent else "over"):
            await answer
        return None

    def _end(self, outcome: Outcome) -> list[Answer[Any]]:
        return [answer for each in self.permits if (answer := each.end(outcome)) is not None]
