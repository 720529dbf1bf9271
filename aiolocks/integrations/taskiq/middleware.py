"""Puts the pieces on a broker."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from contextvars import Context, ContextVar, copy_context
from typing import Any

from taskiq import AsyncBroker, InMemoryBroker, TaskiqMessage, TaskiqMiddleware, TaskiqResult

from ... import options
from ...errors import LockUnavailable
from ...jobs.admission import admitted
from ...jobs.holding import held_dispatches
from ...leases.scope import innermost
from ...locks import Locks, space_of
from .brokers import BrokerFacts, refuse_broadcast
from .feed import Feed, Message
from .messages import read_stamp, restore_delay
from .pickup import Pickup, Station, add_stand_in, current_pickup
from .sending import Sender
from .tasks import Tasks

log = logging.getLogger("aiolocks")

_JOB_STATE: tuple[ContextVar[Any], ...] = (current_pickup, admitted, innermost, held_dispatches)
_before_job: ContextVar[Context | None] = ContextVar("aiolocks_before_job", default=None)


class LockMiddleware(TaskiqMiddleware):
    """Guards `.kiq()` and the worker alike. Its place among the other middlewares does not matter.

    Blocked messages are parked in Redis where that is no less safe than the broker. `park` decides
    it outright. `queue` names the workers that share parked messages, in place of a name that is
    derived from the broker's address and queue.
    """

    def __init__(self, locks: Locks, *, park: bool | None = None, queue: str | None = None) -> None:
        super().__init__()
        space_of(locks)
        if not (queue is None or (isinstance(queue, str) and queue)):
            raise ValueError(f"queue must be a name or None, not {queue!r}")
        self._locks = locks
        self._park = park if park is None else options.flag("park", park)
        self._queue = queue

    def set_broker(self, broker: AsyncBroker) -> None:
        refuse_broadcast(broker)
        if any(isinstance(each, _Hooks) for each in broker.middlewares):
            raise TypeError("this broker has LockMiddleware already")
        super().set_broker(broker)
        # First in the list is last to be told of the end, after every commit and every retry.
        broker.middlewares.insert(0, _Hooks(broker, self._locks, self._park, self._queue))


class _Hooks(TaskiqMiddleware):
    def __init__(
        self, broker: AsyncBroker, locks: Locks, park: bool | None, queue: str | None
    ) -> None:
        self.broker = broker
        self._space = space_of(locks)
        self._park = park
        self._queue = queue
        self._facts = BrokerFacts(broker, self._space)
        self._tasks = Tasks(broker, self._space)
        self._station = Station(broker, broker.kick, self._facts.redelivers_after)
        self._sender = Sender(broker, self._tasks, broker.kick, self._facts.can_delay)
        self._listen_to_broker = broker.listen
        self._in_memory = isinstance(broker, InMemoryBroker)
        broker.kick = self._sender.kick  # type: ignore[method-assign]
        if not self._in_memory:
            broker.listen = self._listen  # type: ignore[method-assign]
        add_stand_in(broker)

    def startup(self) -> None:
        self._tasks.check_all()

    async def shutdown(self) -> None:
        await self._space.aclose()

    def pre_send(self, message: TaskiqMessage) -> TaskiqMessage:
        self._sender.prepare(message)
        return message

    def post_send(self, message: TaskiqMessage) -> None:
        self._sender.report(message)

    async def pre_execute(self, message: TaskiqMessage) -> TaskiqMessage:
        if self._in_memory:  # the job runs in its sender's task, or in a copy of its context
            _before_job.set(copy_context())
            for variable in _JOB_STATE:
                variable.set(None)
        restore_delay(message)
        job, stamp = self._tasks.job(message.task_name), read_stamp(message)
        if job is None and stamp is not None and stamp.parked:
            job = self._tasks.job_without_rules(message.task_name)
        if job is not None:
            current_pickup.set(pickup := Pickup(self._station, job, message))
            await pickup.start(stamp)
        return message

    async def post_execute(self, message: TaskiqMessage, result: TaskiqResult[Any]) -> None:
        if (pickup := current_pickup.get()) is not None:
            await pickup.finish(result)
        if self._in_memory and (before := _before_job.get()) is not None:
            for variable in (*_JOB_STATE, _before_job):
                variable.set(before.get(variable))

    async def _listen(self) -> AsyncGenerator[Message, None]:
        queue = self._queue or self._facts.queue_name()
        deciding = asyncio.create_task(self._decide_on_parking(queue))
        try:
            await asyncio.wait([deciding], timeout=1)
            feed = Feed(self._space.loop_state(), self._station, queue, self._listen_to_broker())
            async with aclosing(feed.messages()) as messages:
                async for message in messages:
                    yield message
        finally:
            deciding.cancel()

    async def _decide_on_parking(self, queue: str) -> None:
        park = self._park
        while park is None:
            try:
                park = await self._facts.parking_is_safe()
            except LockUnavailable:
                await asyncio.sleep(1)
        self._station.queue = queue if park else ""
        if not park and self._park is None:
            log.info(
                "blocked tasks will go round through the broker, because Redis at %s could lose "
                "parked ones: turn on AOF there, or pass park=True",
                self._space.servers.address,
            )
