"""The producer's side.

No hook can stop a send or see it fail, so the work is done around `broker.kick`. Taskiq wraps
whatever that raises, and builds the handle after `post_send`, so that is where the caller is told.
"""

from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

from taskiq import AsyncBroker, BrokerMessage, TaskiqMessage

from ... import clock
from ...errors import LockError
from ...jobs.dispatch import Dispatch, Dropped
from ...jobs.holding import holding
from ...jobs.pools import PASS
from ...jobs.redelivery import SENT_AT
from ...jobs.stamp import Stamp, new_id
from .messages import LABEL, PIPELINE_STEP, delay_of, read_stamp
from .pickup import current_pickup, next_try
from .results import Results
from .tasks import Tasks
from .worker import Kick


@dataclass(slots=True)
class _Outgoing:
    message: TaskiqMessage
    label: str | None
    dispatch: Dispatch | None
    dropped: Dropped | None = None
    error: LockError | None = None


_prepared: ContextVar[_Outgoing | None] = ContextVar("aiolocks_prepared", default=None)
_kicked: ContextVar[_Outgoing | None] = ContextVar("aiolocks_kicked", default=None)


class Sender:
    def __init__(self, broker: AsyncBroker, tasks: Tasks, kick: Kick, can_delay: bool) -> None:
        self._can_delay = can_delay
        self._broker = broker
        self._results = Results(broker)
        self._tasks = tasks
        self._kick = kick

    def prepare(self, message: TaskiqMessage) -> None:
        message.kwargs.pop(PASS, None)
        carried = read_stamp(message)
        if carried is not None and carried.job_id == message.task_id:
            # A retry: its claim and its place are still those of the first dispatch.
            message.labels[LABEL] = next_try(carried).dumps()
            _prepared.set(None)
            return
        message.labels.pop(LABEL, None)
        job, dispatch, stamp = self._tasks.job(message.task_name), None, None
        if job is None:  # the worker may know it to have rules, and must not take two sends for one
            stamp = Stamp(message.task_id, new_id())
        elif job.rules:
            dispatch = Dispatch(
                *(job, message.task_id, message.args, message.kwargs),
                # To SmartRetryMiddleware, the same label only means the delay before a retry.
                delay=delay_of(message),
                held_back=self._can_delay,
                is_gone=self._results.has_finished,
            )
            stamp = dispatch.stamp
            if stamp.granted and PIPELINE_STEP in message.labels:
                # Dropped here, it would leave its pipeline waiting for ever. The worker claims it.
                dispatch, stamp.granted = None, False
        if stamp is not None:
            stamp.attempt, stamp.extras[SENT_AT] = stamp.dispatch, round(clock.time(), 1)
            message.labels[LABEL] = stamp.dumps()
        _prepared.set(_Outgoing(message, message.labels.get(LABEL), dispatch))

    async def kick(self, message: BrokerMessage) -> None:
        outgoing = _prepared.get()
        _prepared.set(None)
        expected = outgoing and (outgoing.message.task_name, outgoing.label)
        if outgoing is None or expected != (message.task_name, message.labels.get(LABEL)):
            outgoing = None
            await self._kick(message)
            if (pickup := current_pickup.get()) is not None:
                pickup.note_send(message)
        elif (held := holding()) is not None:
            held.sends.append(partial(self._send_held, outgoing, message))
            outgoing = None
        else:
            try:
                # Where reading a result deletes it, two callers cannot share the first one's.
                own_handle = not self._results.can_be_read_twice
                outgoing.dropped = await self._send(outgoing, message, own_handle)
            except LockError as error:
                outgoing.error = error
        _kicked.set(outgoing)

    def report(self, message: TaskiqMessage) -> None:
        if (outgoing := _kicked.get()) is None:
            return
        _kicked.set(None)
        if outgoing.error is not None:
            raise outgoing.error
        if outgoing.dropped is not None:
            drop, error = outgoing.dropped
            # A scheduler that is raised at keeps a one-off schedule, and sends it again and again.
            if drop.on_duplicate == "raise" and not self._broker.is_scheduler_process:
                raise error
            if self._results.can_be_read_twice:
                message.task_id = error.holder_job_id or message.task_id

    async def _send(
        self, outgoing: _Outgoing, message: BrokerMessage, own_handle: bool
    ) -> Dropped | None:
        """With `own_handle`, a duplicate's result is stored, to say that it was skipped."""

        async def put() -> bool:
            await self._kick(message)
            return True

        if outgoing.dispatch is None:
            await put()
            return None
        dropped = await outgoing.dispatch.send(put)
        rival = dropped and dropped.error.holder_job_id
        if dropped and (own_handle or not rival) and rival != message.task_id:
            await self._results.store_failure(outgoing.message, dropped.error)
        return dropped

    async def _send_held(self, outgoing: _Outgoing, message: BrokerMessage) -> None:
        dropped = await self._send(outgoing, message, own_handle=True)
        if dropped is not None and dropped.drop.on_duplicate == "raise":
            raise dropped.error
