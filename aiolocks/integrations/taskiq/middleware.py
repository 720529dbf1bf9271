"""Puts the pieces on a broker."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from contextvars import ContextVar
from typing import Any

from taskiq import AsyncBroker, InMemoryBroker, TaskiqMessage, TaskiqMiddleware, TaskiqResult
from taskiq.brokers.shared_broker import AsyncSharedBroker

from ... import clock, options
from ...errors import LockError, LockUnavailable
from ...jobs.admission import admitted
from ...jobs.holding import held_dispatches
from ...leases.scope import innermost, running_task
from ...locks import Locks, space_of
from . import internals
from .brokers import BrokerFacts, refuse_broadcast
from .feed import Feed
from .internals import Arrival, Callback, Message, Vanish
from .messages import read_stamp, restore_delay
from .pickup import ParkedAck, Pickup, current_pickup
from .sending import Sender
from .serving import Serving
from .tasks import Tasks
from .worker import Worker

DECIDE_WITHIN = 1.0  # after that the worker starts, and its blocked tasks wait in their slots

_JOB_STATE: tuple[ContextVar[Any], ...] = (current_pickup, admitted, innermost, held_dispatches)
_in_memory: ContextVar[Any] = ContextVar("aiolocks_in_memory", default=False)


class LockMiddleware(TaskiqMiddleware):
    """Guards `.kiq()` and the worker alike. Its place among the other middlewares does not matter.

    Blocked messages are parked in Redis, and a worker refuses to start where that is less safe than
    its broker. `park=True` accepts that, and with `park=False` they wait in their slots. `queue`
    names the workers that share parked messages, in place of a name derived from the broker.
    """

    def __init__(self, locks: Locks, *, park: bool | None = None, queue: str | None = None) -> None:
        super().__init__()
        space_of(locks)
        if not (queue is None or (isinstance(queue, str) and queue)):
            raise ValueError(f"queue must be a name or None, not {queue!r}")
        self._locks = locks
        self._park = park if park is None else options.flag("park", park)
        self.queue = queue

    def set_broker(self, broker: AsyncBroker) -> None:
        internals.check()
        refuse_broadcast(broker)
        if any(isinstance(each, _Hooks) for each in broker.middlewares):
            raise TypeError("this broker has LockMiddleware already")
        super().set_broker(broker)
        internals.put_first(broker, _Hooks(broker, self._locks, self._park, self.queue))


class _Hooks(TaskiqMiddleware):
    def __init__(
        self, broker: AsyncBroker, locks: Locks, park: bool | None, queue: str | None
    ) -> None:
        self.broker = broker
        self._space = space = space_of(locks)
        self._facts = BrokerFacts(broker, space)
        self._tasks = Tasks(broker, space)
        self._serving = Serving(broker, space, self._tasks, self._facts, park, queue)
        internals.mute_no_result_warning_if(_is_coming_again)
        self._worker = Worker(broker, broker.kick, space)
        self._sender = Sender(broker, self._tasks, broker.kick, self._facts.can_delay)
        self._listen_to_broker = broker.listen
        broker.kick = self._sender.kick  # type: ignore[method-assign]
        if isinstance(broker, InMemoryBroker):
            internals.wrap_in_memory_deliveries(broker, self._apart_from_its_sender)
        elif not isinstance(broker, AsyncSharedBroker):  # which has nothing to listen to
            broker.listen = self._listen  # type: ignore[method-assign]

    async def startup(self) -> None:
        self._tasks.own_jobs()
        if self.broker.is_worker_process and not isinstance(self.broker, InMemoryBroker):
            with suppress(LockUnavailable, TimeoutError):
                async with asyncio.timeout(DECIDE_WITHIN):
                    await self._serving.may_park()

    async def shutdown(self) -> None:
        await self._worker.rescue_unread()  # again, for those that were waiting in their slots
        await self._space.aclose()

    def pre_send(self, message: TaskiqMessage) -> TaskiqMessage:
        self._sender.prepare(message)
        return message

    def post_send(self, message: TaskiqMessage) -> None:
        self._sender.report(message)

    async def pre_execute(self, message: TaskiqMessage) -> TaskiqMessage:
        restore_delay(message)
        job, stamp = self._tasks.job(message.task_name), read_stamp(message)
        if job is None or not (job.rules or stamp):
            return message
        if (arrival := Arrival.of_caller()) is None:
            raise LockError("LockMiddleware's hooks can only be called by Taskiq's Receiver")
        was_parked = isinstance(getattr(arrival.message, "ack", None), ParkedAck)
        if job.rules or was_parked or (stamp and stamp.rules):
            current_pickup.set(pickup := Pickup(self._worker, job, message, arrival))
            if not _in_memory.get():
                running_task().add_done_callback(pickup.close_with)
            await pickup.start(stamp)
        return message

    async def post_execute(self, message: TaskiqMessage, result: TaskiqResult[Any]) -> None:
        if (pickup := current_pickup.get()) is not None:
            await pickup.finish(result)

    def _apart_from_its_sender(self, callback: Callback) -> Callback:
        """An in-memory job runs in its sender's task, or in a copy of its context."""

        async def deliver(*args: Any, **kwargs: Any) -> None:
            internals.put_first(self.broker, self)
            outside = [(each, each.set(None)) for each in _JOB_STATE]
            outside.append((_in_memory, _in_memory.set(True)))
            ended: Any = "by an error"
            try:
                with suppress(Vanish):
                    await callback(*args, **kwargs)
                ended = "cleanly"
            finally:
                if (pickup := current_pickup.get()) is not None:
                    pickup.close(ended)
                for variable, token in outside:
                    variable.reset(token)

        return deliver

    async def _listen(self) -> AsyncGenerator[Message]:
        internals.put_first(self.broker, self)  # a tracing library may have put itself there
        source, feed = self._listen_to_broker(), None
        deciding = asyncio.create_task(self._decide_on_parking())
        if (queue := self._serving.queue) is not None:
            feed = Feed(self._space.loop_state(), self._worker, queue, source)
            source = feed.messages(unless_failed=deciding)
        self._worker.start(self._facts.redelivers_after, feed.inbox if feed else None)
        chores = [deciding]
        try:
            await asyncio.wait(chores, timeout=DECIDE_WITHIN)
            if feed is not None:
                chores.append(asyncio.create_task(self._serving.look_for_other_queues(feed.inbox)))
            if deciding.done():
                deciding.result()
            async for message in source:
                yield message
        finally:
            for chore in chores:
                chore.cancel()
            try:
                async with aclosing(source):
                    if feed is not None:
                        feed.inbox.close()
            finally:
                await self._worker.stop()

    async def _decide_on_parking(self) -> None:
        while True:
            try:
                if await self._serving.may_park():
                    self._worker.queue = self._serving.queue or ""
                return
            except LockUnavailable:
                await clock.sleep(1)


def _is_coming_again() -> bool:
    return (pickup := current_pickup.get()) is not None and pickup.is_coming_again
