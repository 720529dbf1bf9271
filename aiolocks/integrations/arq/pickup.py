"""One pick-up of an ARQ job that has rules, from reading its payload to the end of its task."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from arq.utils import timestamp_ms
from arq.worker import Retry, RetryJob

from ...errors import LockLost
from ...jobs.delivery import Delivery
from ...jobs.rules import Job
from ...jobs.run import Run, abandon
from ...jobs.stamp import Stamp
from ...leases.scope import running_task
from ...store.servers import FAILURES
from ...store.store import ms
from ...trouble import Trouble
from .functions import STAMP
from .queue import Queues
from .waker import Waker

log = logging.getLogger("aiolocks")

CLOCK_SLACK_MS = 1000

current_pickup: "ContextVar[Pickup | None]" = ContextVar("aiolocks_pickup", default=None)


@dataclass(frozen=True, slots=True)
class Station:
    """The started worker, as its pick-ups need to know it."""

    queue: str
    queues: Queues
    waker: Waker
    serialize: Callable[[dict[str, Any]], bytes]
    max_tries: dict[str, int]
    cron_jobs: frozenset[str]
    retries: bool
    can_abort: bool
    expires_extra_ms: int
    stuck: Trouble = field(default_factory=lambda: Trouble("the failure to put blocked jobs back"))


class Pickup(Delivery):
    stays_queued = True
    blocked = False
    refusal: BaseException | None = None
    _run: Run | None = None
    _score = 0
    _again: bool | None = None  # None until the body has told us
    _due_in = 0.0
    _interrupted = False

    def __init__(self, station: Station, job: Job, payload: dict[str, Any]) -> None:
        self._station = station
        self._job = job
        self._payload = payload
        self._carried = Stamp.loads(payload.get(STAMP))
        self.args, self.kwargs = payload["a"], payload["k"]
        self.queue = station.queue
        self.is_gone = station.queues.is_gone
        self.expects_claim = job.name not in station.cron_jobs
        running_task().add_done_callback(self._task_ended)

    async def start(self, ctx: dict[str, Any]) -> None:
        """Before the job's own task exists, so that waiting never counts against its timeout."""
        self._ctx = ctx
        try:
            self.stamp = self._stamp(ctx["job_id"], ctx["job_try"])
            self._run = Run(self._job, self)
            if not await self._run.start():
                self.refusal = Retry()
        except asyncio.CancelledError as error:
            # Raised here, it would leave the job marked as running. ARQ expects it from the body.
            self.refusal = error
            await self.put_back(0, parked=False)
        except Exception as error:
            self.refusal, self._again = error, False

    async def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.refusal is not None:
            raise self.refusal
        try:
            outcome = await function(*args, **kwargs)
        except BaseException as error:
            station, hold = self._station, self._run.admission.hold if self._run else None
            lost = isinstance(error, LockLost) and hold is not None and hold.lost
            retried = lost or isinstance(error, Retry | RetryJob | asyncio.CancelledError)
            tries_left = self._ctx["job_try"] < station.max_tries[self._job.name]
            self._again = retried and station.retries and tries_left
            self._due_in = (getattr(error, "defer_score", None) or 0) / 1000
            self._interrupted = isinstance(error, asyncio.CancelledError) and (
                running_task().cancelling() > 0
            )
            if lost and self._again:
                raise Retry from error
            raise
        self._again = False
        return outcome

    async def finish(self) -> None:
        # A timeout or an abort cancels only the body, and is final. A shutdown cancels us too.
        if self._interrupted and not running_task().cancelling():
            self._again = False
        if self._run is not None:
            # A shutdown now must not keep ARQ from storing the result, which is all that is left.
            with suppress(asyncio.CancelledError):
                for answer in self._run.end(self._again is not False, self._due_in):
                    await answer

    def pack(self, delay: float) -> bytes:
        self._score = timestamp_ms() + ms(delay)
        return b"%d" % self._score

    async def put_back(self, delay: float, parked: bool) -> bool:
        station, stamp, job_id = self._station, self.stamp, self._ctx["job_id"]
        score = self._score if parked else timestamp_ms() + ms(delay)
        try:
            if stamp.expires is None:
                stamp.expires = await self._has_own_expiry(job_id)
            expiry = -2 if stamp.expires else ms(delay) + station.expires_extra_ms
            tries = self._ctx["job_try"] - 1
            await station.queues.put_back(
                self.queue, job_id, score, tries, self._restamped(), expiry, station.can_abort
            )
        except FAILURES as error:
            station.stuck.began(f"job {job_id!r} waits in its slot ({error!r})")
            return False
        station.stuck.ended()
        self.blocked = True
        return True

    def _stamp(self, job_id: str, job_try: int) -> Stamp:
        stamp = self._carried or Stamp(job_id, f"{job_id}:{self._payload['et']}", "", "")
        stamp = stamp if stamp.attempt == str(job_try) else stamp.for_attempt(str(job_try))
        stamp.granted = stamp.granted or job_try > (self._payload["t"] or 1)
        self._job.complete(stamp, self.args, self.kwargs)
        return stamp

    def _restamped(self) -> bytes:
        try:
            return self._station.serialize({**self._payload, STAMP: self.stamp.dumps()})
        except Exception:
            log.exception("the worker's job_serializer cannot write a job that it has read")
            return b""

    async def _has_own_expiry(self, job_id: str) -> bool:
        """ARQ's default is a fixed time after the job is first due, and it records nothing more."""
        first_due = await self._station.queues.expires_at(job_id) - self._station.expires_extra_ms
        earliest, latest = self._payload["et"], self._ctx["score"]
        return not earliest - CLOCK_SLACK_MS <= first_due <= latest + CLOCK_SLACK_MS

    def _task_ended(self, task: object) -> None:
        if self._run is not None:
            self._run.end(again=True)  # a hook may have raised
            self._run = None  # a cycle for each job would keep the collector busy
        if self.blocked:
            self._station.waker.slot_handed_back()
        else:
            self._station.waker.advance()
        loop_state = self._job.space.loop_state()
        if self.blocked and self._job.name in self._station.cron_jobs:
            loop_state.spawn(self._unmark())
        elif not self.blocked and self._again is None and self._carried is not None:
            loop_state.spawn(self._tidy_up(self._carried))

    async def _unmark(self) -> None:
        # ARQ hides a cron job for a minute after any pick-up.
        with suppress(*FAILURES):
            await self._station.queues.unmark(self._ctx["job_id"])

    async def _tidy_up(self, stamp: Stamp) -> None:
        # ARQ calls no hook for a job that is aborted before it starts, or is out of tries.
        with suppress(*FAILURES):
            if await self._station.queues.is_gone(stamp.job_id, self.queue):
                abandon(self._job, stamp)
