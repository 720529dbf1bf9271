"""The producer's side.

No hook can stop a send or see it fail, so the work is done around `broker.kick`. Taskiq wraps
whatever that raises, and builds the handle after `post_send`, so that is where the caller is told.
"""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from taskiq import AsyncBroker, BrokerMessage, TaskiqMessage, TaskiqResult

from ...errors import LockError
from ...jobs.dispatch import Dispatch, Duplicate, stamp_for
from ...jobs.holding import holding
from ...jobs.stamp import Stamp, new_id
from ...jobs.threads import PASS
from .messages import LABEL, PIPELINE_STEP, delay_of, read_stamp
from .pickup import current_pickup
from .tasks import Tasks

Kick = Callable[[BrokerMessage], Awaitable[None]]


@dataclass(slots=True)
class _Outgoing:
    task_name: str
    label: str | None
    dispatch: Dispatch | None
    duplicate: Duplicate | None = None
    error: LockError | None = None


_prepared: ContextVar[_Outgoing | None] = ContextVar("aiolocks_prepared", default=None)
_kicked: ContextVar[_Outgoing | None] = ContextVar("aiolocks_kicked", default=None)


class Sender:
    def __init__(self, broker: AsyncBroker, tasks: Tasks, kick: Kick, can_delay: bool) -> None:
        self._can_delay = can_delay
        self._broker = broker
        self._tasks = tasks
        self._kick = kick

    def prepare(self, message: TaskiqMessage) -> None:
        message.kwargs.pop(PASS, None)
        carried = read_stamp(message)
        if carried is not None and carried.job_id == message.task_id:
            # A retry: its claim and its place are still those of the first dispatch.
            message.labels[LABEL] = carried.for_attempt(new_id()).dumps()
            _prepared.set(None)
            return
        message.labels.pop(LABEL, None)
        dispatch = None
        if (job := self._tasks.job(message.task_name)) is not None:
            stamp = stamp_for(job, message.task_id, message.args, message.kwargs)
            stamp.attempt = stamp.dispatch
            if job.unique is not None and PIPELINE_STEP in message.labels:
                stamp.granted = False  # dropped here, it would leave its pipeline waiting for ever
            else:
                dispatch = Dispatch(job, stamp, message.args, message.kwargs, delay_of(message))
                # To SmartRetryMiddleware, the same label only means the delay before a retry.
                dispatch.held_back = self._can_delay
            message.labels[LABEL] = stamp.dumps()
        elif self._broker.find_task(message.task_name) is None:
            # The worker may know it to have locks, and must not take two sends for one.
            message.labels[LABEL] = Stamp(
                message.task_id, new_id(), "", "", attempt=new_id()
            ).dumps()
        _prepared.set(_Outgoing(message.task_name, message.labels.get(LABEL), dispatch))

    async def kick(self, message: BrokerMessage) -> None:
        outgoing = _prepared.get()
        _prepared.set(None)
        expected = outgoing and (outgoing.task_name, outgoing.label)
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
                outgoing.duplicate = await self._send(outgoing, message)
            except LockError as error:
                outgoing.error = error
        _kicked.set(outgoing)

    def report(self, message: TaskiqMessage) -> None:
        if (outgoing := _kicked.get()) is None:
            return
        _kicked.set(None)
        if outgoing.error is not None:
            raise outgoing.error
        if (duplicate := outgoing.duplicate) is not None:
            # A scheduler that is raised at keeps a one-off schedule, and sends it again and again.
            if duplicate.raises and not self._broker.is_scheduler_process:
                raise duplicate.error
            message.task_id = duplicate.holder_job_id or message.task_id

    async def _send(self, outgoing: _Outgoing, message: BrokerMessage) -> Duplicate | None:
        async def put() -> bool:
            await self._kick(message)
            return True

        if outgoing.dispatch is None:
            await put()
            return None
        return await outgoing.dispatch.send(put)

    async def _send_held(self, outgoing: _Outgoing, message: BrokerMessage) -> None:
        if (duplicate := await self._send(outgoing, message)) is None:
            return
        if duplicate.holder_job_id != message.task_id:  # the caller has its own handle already
            skipped: TaskiqResult[Any] = TaskiqResult(
                is_err=True, return_value=None, execution_time=0, error=duplicate.error
            )
            await self._broker.result_backend.set_result(message.task_id, skipped)
        if duplicate.raises:
            raise duplicate.error
