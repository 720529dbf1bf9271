"""One delivery of a Taskiq message whose task has rules.

Taskiq cannot skip a message from a hook: raising there loses it. So a delivery that must not run
is renamed to a stand-in task, whose one dependency raises before any of the user's are opened.
"""

import asyncio
import logging
import sys
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, field
from hashlib import blake2b
from types import FrameType
from typing import Any

from taskiq import (
    AsyncBroker,
    BrokerMessage,
    InMemoryBroker,
    SmartRetryMiddleware,
    TaskiqDepends,
    TaskiqMessage,
    TaskiqResult,
)
from taskiq.exceptions import NoResultError
from taskiq.receiver import Receiver

from ...errors import JobSkipped
from ...jobs.delivery import Delivery
from ...jobs.rules import Job
from ...jobs.run import Run
from ...jobs.stamp import Stamp, new_id
from ...jobs.threads import PASS, write_pass
from ...leases.scope import running_task
from ...trouble import Trouble
from .messages import LABEL, PIPELINE_STEP, delay_of, rewrite

log = logging.getLogger("aiolocks")

STAND_IN = "aiolocks:blocked"
STAY_IN_SLOT = 0.5

current_pickup: "ContextVar[Pickup | None]" = ContextVar("aiolocks_pickup", default=None)


@dataclass(slots=True)
class Station:
    """The broker, as its pick-ups need to know it."""

    broker: AsyncBroker
    kick: Callable[[BrokerMessage], Awaitable[None]]
    redelivers_after: float
    queue: str = ""  # set once it is known that messages can be parked
    on_park: Callable[[float], object] = float
    stuck: Trouble = field(default_factory=lambda: Trouble("the failure to put blocked jobs back"))


class Pickup(Delivery):
    refusal: Exception | None = None
    skipped: JobSkipped | None = None
    _run: Run | None = None
    _settled = False  # it ran, or never will
    _resent_in: float | None = None

    def __init__(self, station: Station, job: Job, message: TaskiqMessage) -> None:
        self._station = station
        self._job = job
        self._message = message
        self._retries = message.labels.get("_retries")
        self.args, self.kwargs = message.args, message.kwargs
        self.queue, self.redelivers_after = station.queue, station.redelivers_after
        self.expects_claim = PIPELINE_STEP not in message.labels
        # post_execute is not called if a dependency's teardown or another hook raises.
        running_task().add_done_callback(self._task_ended)

    @property
    def is_parked(self) -> bool:
        return self._run is not None and self._run.parked

    async def start(self, carried: Stamp | None) -> None:
        message, broker = self._message, self._station.broker
        message.kwargs.pop(PASS, None)
        self.stamp = stamp = carried or _stamp_on_arrival(message, bool(self.redelivers_after))
        stamp.job_id, self.message_id = message.task_id, stamp.attempt
        self.stay = STAY_IN_SLOT
        if isinstance(broker, InMemoryBroker):
            self.stay = 0 if broker.await_inplace and not stamp.times_blocked else None
        try:
            self._job.complete(stamp, self.args, self.kwargs)
            self._run = Run(self._job, self)
            self._settled = await self._run.start()
            if not self._settled:
                self._refuse(NoResultError())
        except JobSkipped as error:
            self._settled, self.skipped = True, error
            self._refuse(error if PIPELINE_STEP in message.labels else NoResultError())
            message.labels["retry_on_error"] = False
        except Exception as error:
            self._settled = True
            self._refuse(error)
        # Whatever sends this message again, by whichever way, sends the next try.
        message.labels[LABEL] = stamp.for_attempt(new_id()).dumps()
        if self._job.is_sync and self.refusal is None and self._run and _uses_a_process_pool():
            message.kwargs[PASS] = write_pass(self._run.admission, self._run.token)

    def stop(self) -> Exception:
        """Called by the stand-in. A job that has ended is itself again for the other hooks."""
        if self._settled:
            self._message.task_name = self._job.name
            del self._message.labels["ack_type"]
            if self._ack_type is not None:
                self._message.labels["ack_type"] = self._ack_type
        assert self.refusal is not None
        return self.refusal

    def note_send(self, message: BrokerMessage) -> None:
        if message.task_id == self._message.task_id:
            self._resent_in = delay_of(message)

    async def finish(self, result: TaskiqResult[Any]) -> None:
        self._message.kwargs.pop(PASS, None)
        if self.skipped is not None:
            result.error = self.skipped
        if self._run is not None:
            due_in = self._scheduled_retry() if self._resent_in is None else self._resent_in
            again = due_in is not None or not self._settled
            for answer in self._run.end(again, due_in or 0, abandoned=result.is_err):
                await answer
        if isinstance(self._station.broker, InMemoryBroker):  # the task may be the sender's own
            running_task().remove_done_callback(self._task_ended)
            if self._run is not None:
                self._run.close(self._settled)

    def pack(self, delay: float) -> bytes:
        self.stamp.parked = True
        return self._as_message().message

    async def put_back(self, delay: float, parked: bool) -> bool:
        if parked:
            self._station.on_park(delay)
            return True
        if self.stay is None:
            return False
        self.stamp.parked = False
        broker = self._station.broker
        try:
            if isinstance(broker, InMemoryBroker):
                task = asyncio.create_task(broker.receiver.callback(self._as_message().message))
                broker._running_tasks.add(task)
                task.add_done_callback(broker._running_tasks.discard)
            else:
                await self._station.kick(self._as_message())
        except Exception as error:
            self._station.stuck.began(f"task {self.stamp.job_id!r} waits in its slot ({error!r})")
            return False
        self._station.stuck.ended()
        return True

    def _as_message(self) -> BrokerMessage:
        return rewrite(self._station.broker, self._message, **{LABEL: self.stamp.dumps()})

    def _refuse(self, error: Exception) -> None:
        self.refusal, labels = error, self._message.labels
        if self._run is not None:
            self._run.admission.refusal = error
        self._message.task_name = STAND_IN
        if not self._settled:
            labels.pop(PIPELINE_STEP, None)  # or taskiq-pipelines fails the whole pipeline
        self._ack_type = labels.get("ack_type")
        labels["ack_type"] = "when_saved"  # there is no body to acknowledge it by hand

    def _scheduled_retry(self) -> float | None:
        """SmartRetryMiddleware with a schedule source sends nothing. It only counts the retry."""
        message = self._message
        if (retries := message.labels.get("_retries")) != self._retries:
            for each in self._station.broker.middlewares:
                if isinstance(each, SmartRetryMiddleware) and each.schedule_source is not None:
                    return each.make_delay(message, int(retries or 0))
        return None

    def _task_ended(self, task: "asyncio.Task[Any]") -> None:
        if self._run is not None:
            self._run.end(self._resent_in is not None, self._resent_in or 0, abandoned=True)
            # Asking for the exception would keep asyncio from logging it.
            ran = self._settled and not task.cancelled() and task._exception is None
            self._run.close(ran, interrupted=task.cancelled())
        self._run = None  # a cycle for each job would keep the collector busy


def _stamp_on_arrival(message: TaskiqMessage, may_be_a_copy: bool) -> Stamp:
    """With no stamp, a copy can only be known by being the same in every way."""
    content = repr(
        (message.task_id, message.task_name, message.labels, message.args, message.kwargs)
    )
    attempt = blake2b(content.encode(), digest_size=12).hexdigest() if may_be_a_copy else new_id()
    return Stamp(message.task_id, new_id(), "", "", attempt=attempt)


def _uses_a_process_pool() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), Receiver):
        frame = frame.f_back
    return frame is not None and isinstance(frame.f_locals["self"].executor, ProcessPoolExecutor)


def add_stand_in(broker: AsyncBroker) -> None:
    async def refuse() -> None:
        pickup = current_pickup.get()
        raise NoResultError if pickup is None else pickup.stop()

    async def blocked(*, _: Any = TaskiqDepends(refuse)) -> None:  # noqa: B008
        """Never runs."""

    broker.register_task(blocked, task_name=STAND_IN)
    if isinstance(broker, InMemoryBroker):  # its receiver was built before any task existed
        broker.receiver._prepare_task(STAND_IN, blocked)
    logging.getLogger("taskiq.receiver.receiver").addFilter(_is_not_about_a_refusal)


def _is_not_about_a_refusal(record: logging.LogRecord) -> bool:
    """Taskiq warns of each delivery that has no result. Blocks and skips have their own events."""
    pickup = current_pickup.get() if record.funcName == "run_task" else None
    return pickup is None or not isinstance(pickup.refusal, NoResultError | JobSkipped)
