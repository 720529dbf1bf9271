"""One delivery of a Taskiq message that has rules, or was parked."""

import asyncio
import logging
from collections.abc import Awaitable
from contextvars import ContextVar
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, Literal, NoReturn

from taskiq import (
    BrokerMessage,
    InMemoryBroker,
    SmartRetryMiddleware,
    TaskiqMessage,
    TaskiqResult,
)
from taskiq.exceptions import NoResultError

from ... import clock
from ...errors import JobSkipped, LockBusy, RetryAfter
from ...jobs.delivery import Delivery, Interrupted
from ...jobs.job import Job
from ...jobs.pools import PASS, write_pass
from ...jobs.redelivery import SENT_AT
from ...jobs.rule import Outcome, Queued
from ...jobs.run import Run
from ...jobs.stamp import Stamp, new_id
from ...store.replies import Call
from ...store.store import Store
from . import internals
from .internals import Arrival, Vanish
from .messages import LABEL, PIPELINE_STEP, delay_of, rewrite
from .results import Results
from .worker import Worker

log = logging.getLogger("aiolocks")


HAND_BACK_EVERY = 0.5

current_pickup: ContextVar[Pickup | None] = ContextVar("aiolocks_pickup", default=None)


@dataclass(frozen=True, slots=True)
class ParkedAck:
    """Acknowledges a message that has come out of parking."""

    store: Store
    call: Call

    async def __call__(self) -> None:
        # Taskiq acknowledges a task that it does not know before any hook, so with no pick-up.
        # That one stays parked, for a worker that does.
        if current_pickup.get() is not None:
            await self.store.forget(self.call.shard, self.call.id)


class Pickup(Delivery):
    refusal: Exception | None = None  # the task fails with this in place of its body
    _run: Run | None = None
    # "settled": it ran or never will. "elsewhere": it was parked, handed back or run elsewhere.
    _state: Literal["starting", "settled", "elsewhere"] = "starting"
    _resent_in: float | None = None

    def __init__(self, worker: Worker, job: Job, message: TaskiqMessage, arrival: Arrival) -> None:
        self._worker = worker
        self._job = job
        self._message = message
        self._arrival = arrival
        self._retries = message.labels.get("_retries")
        self._in_memory = isinstance(worker.broker, InMemoryBroker)
        self.args, self.kwargs = message.args, message.kwargs
        self.queue, self.redelivers_after = worker.queue, worker.redelivers_after
        self.expects_sender = PIPELINE_STEP not in message.labels
        self.is_gone = Results(worker.broker).has_finished
        if isinstance(ack := getattr(arrival.message, "ack", None), ParkedAck):
            self.parked_in, self.queue, self.message_id = (
                ack.call.shard,
                ack.call.queue,
                ack.call.id,
            )

    async def start(self, carried: Stamp | None) -> None:
        """Raises Vanish unless the delivery is to go on to the other middlewares."""
        message = self._message
        message.kwargs.pop(PASS, None)
        stamp = carried or _stamp_on_arrival(message, self.redelivers_after is not None)
        self.stamp, stamp.job_id = stamp, message.task_id
        self.message_id = self.message_id or stamp.attempt
        self._was_blocked = stamp.times_blocked > 0
        try:
            self._run = Run(self._job, self)
            may_run = await self._run.start()
        except Interrupted:
            await self._step_out()
        except Exception as error:
            await self._refuse(error)
        else:
            if not may_run:
                await self._vanish("elsewhere", acknowledge=not self.parked_in)
        self._state = "settled"
        # Whatever sends this message again, by whichever way, sends the next try.
        if self._job.rules:
            message.labels[LABEL] = next_try(stamp).dumps()
        else:
            message.labels.pop(LABEL, None)
        in_pool = self._job.is_sync and self._arrival.uses_a_process_pool
        if in_pool and self._run is not None and self.refusal is None:
            message.kwargs[PASS] = write_pass(self._run.admission, self._run.token)

    @property
    def is_coming_again(self) -> bool:
        return self._run is not None and self._run.admission.retry_after is not None

    def note_send(self, message: BrokerMessage) -> None:
        if message.task_id == self._message.task_id:
            self._resent_in = delay_of(message)

    async def finish(self, result: TaskiqResult[Any]) -> None:
        self._message.kwargs.pop(PASS, None)
        if self._run is not None:
            if isinstance(returned := result.return_value, RetryAfter):  # from a process pool
                self._run.admission.retry_after = returned.seconds
            if (seconds := self._run.admission.retry_after) is not None:
                result.is_err, result.error = True, await self._come_again(self._run, seconds)
                result.return_value = None
            if self._resent_in is None:
                self._resent_in = self._scheduled_retry()
            for answer in self._run.end(self._outcome, abandoned=result.is_err):
                await answer

    def close(self, ended: Literal["cleanly", "by an error", "by cancellation"]) -> None:
        """The delivery is over. `finish` is not reached if a teardown or another hook raises."""
        run, self._run = self._run, None  # a cycle for each job would keep the collector busy
        if run is not None:
            run.end(self._outcome, abandoned=True)
            ran = self._state == "settled" and ended == "cleanly"
            run.close(ran, interrupted=ended == "by cancellation" or self._state == "elsewhere")

    def close_with(self, task: asyncio.Task[Any]) -> None:
        if task.cancelled():
            self.close("by cancellation")
        else:  # asking for the exception would keep asyncio from logging it
            self.close("cleanly" if task._exception is None else "by an error")

    def retry_error(self) -> Exception:
        self._message.labels.pop(PIPELINE_STEP, None)  # or taskiq-pipelines fails the pipeline
        return NoResultError()

    def pack(self, delay: float) -> bytes:
        self.stamp.parked = True
        return self._restamped()

    async def put_back(self, delay: float, parked: bool) -> bool:
        if parked and self._worker.inbox is not None:
            self._worker.inbox.look_in(delay)
        return parked

    async def in_slot[T](self, waiting: Awaitable[T]) -> T:
        broker = self._worker.broker
        if isinstance(broker, InMemoryBroker) and broker.await_inplace and not self._was_blocked:
            waiting.close()  # type: ignore[attr-defined]
            raise Interrupted  # this is its sender's task, which may be the very holder
        async with self._worker.waiting_in_slot(self._arrival.receiver):
            return await waiting

    @property
    def _outcome(self) -> Outcome:
        if self._resent_in is not None:
            return Queued(self._resent_in)
        return "over" if self._state == "settled" else Queued()

    async def _come_again(self, run: Run, seconds: float) -> Exception:
        """Park the task as a new attempt, after RetryAfter. Returns what this one ends with."""
        try:
            delay = await run.retry_after(seconds)
        except LockBusy as error:
            return error
        worker, stamp = self._worker, self.stamp
        message = worker.broker.formatter.loads(self._arrival.data)  # as it was before it ran
        message.parse_labels()
        stamp.attempt, stamp.parked = new_id(), bool(self.queue)
        body = rewrite(worker.broker, message, **{LABEL: stamp.dumps()}).message
        if not (self.queue and await run.parking.park_anew(stamp.attempt, delay, body)):
            for answer in run.end(Queued(delay)):  # others may have its locks meanwhile
                await answer
            await clock.sleep(delay)
            stamp.parked = False
            await self._hand_back(rewrite(worker.broker, message, **{LABEL: stamp.dumps()}).message)
        elif worker.inbox is not None:
            worker.inbox.look_in(delay)
        if self._arrival.is_acknowledged_by_hand(self._message):
            await self._arrival.acknowledge()
        self._resent_in = delay
        return NoResultError()

    async def _hand_back(self, body: bytes) -> None:
        if isinstance(broker := self._worker.broker, InMemoryBroker):
            internals.deliver_in_memory(broker, body)
            return
        while not await self._worker.hand_back(body):
            await clock.sleep(HAND_BACK_EVERY)

    async def _refuse(self, error: Exception) -> None:
        message, skipped = self._message, isinstance(error, JobSkipped)
        # A pipeline has to hear that its step will not run, and an unknown caller could not take
        # a cancellation.
        own_task = self._worker.listens or self._in_memory
        if skipped and own_task and PIPELINE_STEP not in message.labels:
            self._state = "settled"
            for answer in self._run.end("over") if self._run else ():
                await answer
            await Results(self._worker.broker).store_failure(message, error)
            await self._vanish("settled", acknowledge=True)
        if skipped:
            message.labels["retry_on_error"] = False
        else:
            log.error("task %r, id %r, fails: %s", message.task_name, message.task_id, error)
        self.refusal = error
        self._arrival.fail_if(_current_refusal)

    async def _step_out(self) -> NoReturn:
        """Leave the slot without having run, and without being lost."""
        self._state, self.stamp.parked, worker = "elsewhere", False, self._worker
        self.close("by cancellation")
        if isinstance(self._arrival.message, bytes):
            await self._hand_back(self._restamped())
        elif worker.unread is not None:
            worker.unread.give_up(self._arrival.message)
        raise Vanish

    async def _vanish(self, state: Literal["settled", "elsewhere"], acknowledge: bool) -> NoReturn:
        self._state = state
        if acknowledge:
            await self._arrival.acknowledge()
        self.close("cleanly")
        raise Vanish

    def _restamped(self) -> bytes:
        return rewrite(self._worker.broker, self._message, **{LABEL: self.stamp.dumps()}).message

    def _scheduled_retry(self) -> float | None:
        """SmartRetryMiddleware with a schedule source sends nothing. It only counts the retry."""
        message = self._message
        if (retries := message.labels.get("_retries")) != self._retries:
            for each in self._worker.broker.middlewares:
                if isinstance(each, SmartRetryMiddleware) and each.schedule_source is not None:
                    return each.make_delay(message, int(retries or 0))
        return None


def next_try(stamp: Stamp) -> Stamp:
    stamp = stamp.for_attempt(new_id())
    stamp.extras = {**stamp.extras, SENT_AT: round(clock.time(), 1)}
    return stamp


def _current_refusal() -> Exception | None:
    return pickup.refusal if (pickup := current_pickup.get()) is not None else None


def _stamp_on_arrival(message: TaskiqMessage, may_be_a_copy: bool) -> Stamp:
    """With no stamp, a copy can only be known by being the same in every way."""
    content = repr(
        (message.task_id, message.task_name, message.labels, message.args, message.kwargs)
    )
    attempt = blake2b(content.encode(), digest_size=12).hexdigest() if may_be_a_copy else new_id()
    return Stamp(message.task_id, attempt, attempt=attempt)
