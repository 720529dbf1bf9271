"""One pick-up of an ARQ job that has rules, from reading its payload to the end of its task."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from arq.cron import CronJob
from arq.utils import timestamp_ms
from arq.worker import Retry, RetryJob

from ...errors import LockLost
from ...jobs.delivery import Delivery
from ...jobs.job import Job
from ...jobs.rule import Outcome, Queued
from ...jobs.run import Run, abandon
from ...jobs.stamp import Stamp
from ...leases.scope import running_task
from ...store.servers import FAILURES
from ...store.store import ms
from ...trouble import Trouble
from .functions import STAMP
from .internals import RunningWorker
from .queue import Queues
from .waker import Waker

log = logging.getLogger("aiolocks")

CLOCK_SLACK_MS = 1000

current_pickup: ContextVar[Pickup | None] = ContextVar("aiolocks_pickup", default=None)


@dataclass(frozen=True, slots=True)
class WorkerFacts:
    """The started worker, as its pick-ups need to know it."""

    worker: RunningWorker
    queues: Queues
    waker: Waker
    serialize: Callable[[dict[str, Any]], bytes]
    stuck: Trouble = field(default_factory=lambda: Trouble("the failure to put blocked jobs back"))


def _score_in(seconds: float) -> int:
    # Less a microsecond, or a float's last digit could be rounded up to a whole millisecond.
    return timestamp_ms() + ms(seconds - 1e-6)


class Pickup(Delivery):
    stays_queued = True
    blocked = False
    refusal: BaseException | None = None
    _run: Run | None = None
    _score = 0
    _outcome: Outcome | None = None  # until the body has told us
    _interrupted = False

    def __init__(self, facts: WorkerFacts, job: Job, payload: dict[str, Any]) -> None:
        self._facts = facts
        self._job = job
        self._payload = payload
        self._carried = Stamp.loads(payload.get(STAMP))
        self.args, self.kwargs = payload["a"], payload["k"]
        self.queue = facts.worker.queue
        self.is_gone = facts.queues.has_lost
        self._is_cron = isinstance(facts.worker.entries.get(job.name), CronJob)
        self.expects_sender = not self._is_cron
        running_task().add_done_callback(self._task_ended)

    @property
    def due_at(self) -> float:
        return float(self._ctx["score"]) / 1000

    async def start(self, ctx: dict[str, Any]) -> None:
        """Before the job's own task exists, so that waiting never counts against its timeout."""
        self._ctx = ctx
        try:
            self.stamp = self._stamp(ctx["job_id"], ctx["job_try"])
            self._run = Run(self._job, self)  # for a job that has lost its rules, that is all
            if self._job.rules and not await self._run.start():
                self.refusal = Retry()
            elif self._job.rules and self._facts.worker.is_stopping:  # it would only lose a try
                self.refusal = Retry()
                await self.put_back(0, parked=False)
        except asyncio.CancelledError as error:
            # Raised here, it would leave the job marked as running. ARQ expects it from the body.
            self.refusal = error
            await self.put_back(0, parked=False)
        except Exception as error:
            self.refusal, self._outcome = error, "over"

    async def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.refusal is not None:
            raise self.refusal
        try:
            outcome = await function(*args, **kwargs)
        except BaseException as error:
            if self._run is not None and (seconds := self._run.admission.retry_after) is not None:
                self._outcome = "over"  # unless it may wait that long
                await self._come_again(await self._run.retry_after(seconds))
                raise
            facts, leases = self._facts, self._run.admission.leases if self._run else ()
            lost = isinstance(error, LockLost) and any(hold.lost for hold in leases)
            retried = lost or isinstance(error, Retry | RetryJob | asyncio.CancelledError)
            tries_left = self._ctx["job_try"] < facts.worker.max_tries(self._job.name)
            again = retried and facts.worker.retries and tries_left
            due_in = (getattr(error, "defer_score", None) or 0) / 1000
            self._outcome = Queued(due_in) if again else "over"
            self._interrupted = isinstance(error, asyncio.CancelledError) and (
                running_task().cancelling() > 0
            )
            if lost and again:
                raise Retry from error
            raise
        self._outcome = "over"
        return outcome

    async def finish(self) -> None:
        # A timeout or an abort cancels only the body, and is final. A shutdown cancels us too.
        if self._interrupted and not running_task().cancelling():
            self._outcome = "over"
        if self._run is not None:
            # A shutdown now must not keep ARQ from storing the result, which is all that is left.
            with suppress(asyncio.CancelledError):
                for answer in self._run.end(self._outcome or Queued()):
                    await answer
                if self._outcome != "over" and not self.blocked:
                    await self._record_new_keys()

    def retry_error(self) -> Exception:
        return Retry()

    def pack(self, delay: float) -> bytes:
        self._score = _score_in(delay)
        return b"%d" % self._score

    async def put_back(self, delay: float, parked: bool) -> bool:
        facts, stamp, job_id = self._facts, self.stamp, self._ctx["job_id"]
        score = self._score if parked else _score_in(delay)
        try:
            if stamp.expires is None:
                stamp.expires = await self._has_own_expiry(job_id)
            expiry = -2 if stamp.expires else ms(delay) + facts.worker.expires_extra_ms
            tries = self._ctx["job_try"] - 1
            await facts.queues.put_back(
                self.queue, job_id, score, tries, self._restamped(), expiry, facts.worker.can_abort
            )
        except FAILURES as error:
            facts.stuck.began(f"job {job_id!r} waits in its slot ({error!r})")
            return False
        facts.stuck.ended()
        self.blocked = True
        if not parked:  # no line will call it
            self._facts.waker.pull_in(delay)
        return True

    async def _come_again(self, delay: float) -> None:
        self._outcome = Queued(delay)
        await self.put_back(delay, parked=False)

    def _stamp(self, job_id: str, job_try: int) -> Stamp:
        stamp = self._carried or Stamp(job_id, f"{job_id}:{self._payload['et']}")
        stamp = stamp if stamp.attempt == str(job_try) else stamp.for_attempt(str(job_try))
        stamp.granted = stamp.granted or job_try > (self._payload["t"] or 1)
        return stamp

    async def _record_new_keys(self) -> None:
        """Or the worker that runs the retry might not know to free what we took under them."""
        if any(keys.earlier for keys in self.stamp.rules.values()):
            with suppress(*FAILURES):
                await self._facts.queues.rewrite(self._ctx["job_id"], self._restamped())

    def _restamped(self) -> bytes:
        try:
            return self._facts.serialize({**self._payload, STAMP: self.stamp.dumps()})
        except Exception:
            log.exception("the worker's job_serializer cannot write a job that it has read")
            return b""

    async def _has_own_expiry(self, job_id: str) -> bool:
        """ARQ's default is a fixed time after the job is first due, and it records nothing more."""
        first_due = (
            await self._facts.queues.expires_at(job_id) - self._facts.worker.expires_extra_ms
        )
        earliest, latest = self._payload["et"], self._ctx["score"]
        return not earliest - CLOCK_SLACK_MS <= first_due <= latest + CLOCK_SLACK_MS

    def _task_ended(self, task: object) -> None:
        if self._run is not None:
            self._run.end(Queued())  # a hook may have raised
        self._run = self.refusal = None  # a cycle for each job would keep the collector busy
        if self.blocked:
            self._facts.waker.slot_handed_back()
        else:
            self._facts.waker.advance()
        loop_state = self._job.space.loop_state()
        if self.blocked and self._is_cron:
            loop_state.spawn(self._unmark())
        elif (
            not self.blocked
            and self._outcome is None
            and self._carried is not None
            and self._job.rules
        ):
            loop_state.spawn(self._tidy_up(self._carried))

    async def _unmark(self) -> None:
        # ARQ hides a cron job for a minute after any pick-up.
        with suppress(*FAILURES):
            await self._facts.queues.unmark(self._ctx["job_id"])

    async def _tidy_up(self, stamp: Stamp) -> None:
        # ARQ calls no hook for a job that is aborted before it starts, or is out of tries.
        with suppress(*FAILURES):
            if await self._facts.queues.wake(self.queue, stamp.job_id) == "gone":
                abandon(self._job, stamp)
