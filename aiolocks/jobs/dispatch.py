"""Sending a job: its claim and its place in line first, and both undone if the send fails."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import JobSkipped
from ..leases.loop_state import LoopState, briefly
from ..leases.renewer import Heartbeat
from ..store.store import Answer, JobRef, ms, result
from .admission import admitted
from .claim import SENDING, Claim, IsGone
from .rules import Job
from .skipping import skip
from .stamp import Stamp, new_id

# How long a producer that died in mid-send keeps others waiting.
SEND_GRACE = 5.0


class Duplicate(NamedTuple):
    error: JobSkipped
    holder_job_id: str | None
    raises: bool


def stamp_for(job: Job, job_id: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Stamp:
    lock, claim = job.keys(args, kwargs)
    return Stamp(job_id, new_id(), lock, claim, granted=bool(claim))


class Reservation:
    """The place in line of an ordered job, while the job is being sent."""

    def __init__(self, loop_state: LoopState, key: str, ref: JobRef) -> None:
        self._store = loop_state.store
        self._place = (loop_state.store.layout.shard(key), key, ref["id"])
        self.answer = self._store.reserve(self._place[0], key, ref, SEND_GRACE)
        self._heartbeat = Heartbeat(
            loop_state.renewer, SEND_GRACE, lambda: self._store.expect(*self._place, SEND_GRACE)
        )

    def leave_queued(self, due_in: float) -> Answer[Any]:
        self._heartbeat.stop()
        return self._store.expect(*self._place, 0)

    def free(self) -> Answer[Any]:
        self._heartbeat.stop()
        return self._store.release(*self._place, waiter_id=self._place[2])


@dataclass(slots=True)
class Dispatch:
    """`queue` and `is_gone` are for frameworks that can look a queued job up."""

    job: Job
    stamp: Stamp
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    delay: float = 0.0
    queue: str = ""
    is_gone: IsGone | None = None
    held_back: bool = True  # whether the queue really waits out the delay

    async def send(self, put: Callable[[], Awaitable[bool]]) -> Duplicate | None:
        """Call `put`, unless the job is a duplicate. It returns whether the queue took the job."""
        job, stamp = self.job, self.stamp
        loop_state = job.space.loop_state()
        ref = JobRef(id=stamp.dispatch, name=job.name, job_id=stamp.job_id)
        if self.queue:
            ref["queue"] = self.queue
        taken: list[Claim | Reservation] = []
        try:
            if job.unique is not None:
                sender = admitted.get()
                parent = sender.claim_to_hand_on(job, stamp.claim) if sender else None
                taken.append(
                    claim := Claim(loop_state, job.unique, stamp.claim, ref, SENDING, parent)
                )
                if (holder := await claim.take(SEND_GRACE, self.is_gone)) is not None:
                    who, call = (job.name, stamp.job_id), (self.args, self.kwargs)
                    error = skip(job.space, *who, stamp.claim, "duplicate", holder, *call)
                    return Duplicate(error, holder.job_id, job.unique.on_duplicate == "raise")
            if (
                job.overlap
                and job.overlap.order_timeout
                and not (self.delay > 0 and self.held_back)
            ):
                ordered = ref | JobRef(order_timeout=ms(job.overlap.order_timeout))
                taken.append(reservation := Reservation(loop_state, stamp.lock, ordered))
                await result(reservation.answer, stamp.lock)
            sent = await put()
        except BaseException:
            if taken:
                await briefly(asyncio.gather(*[each.free() for each in taken]))
            raise
        # The job is on its way even if these fail: at worst its claim lapses early.
        for answer in [each.leave_queued(self.delay) if sent else each.free() for each in taken]:
            await answer
        return None
