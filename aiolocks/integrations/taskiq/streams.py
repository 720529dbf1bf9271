"""Rescues the messages that a stopping worker has read from a Redis stream and not started.

The broker reads a hundred at a time. Left alone, they come back after its `idle_timeout` of ten
minutes, and an ordered line would stand still behind one of them for as long.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any
from uuid import UUID

from redis.asyncio import Redis
from taskiq import AckableMessage, AsyncBroker
from taskiq.utils import maybe_awaitable

from ...jobs.run import home_of
from ...leases.space import LockSpace
from ...store.store import JobRef, result
from .messages import read_stamp

PAGE = 200


class UnreadBatch:
    def __init__(self, broker: AsyncBroker, space: LockSpace) -> None:
        self._broker: Any = broker
        self._space = space
        self._started: set[bytes] = set()  # and not acknowledged yet

    @staticmethod
    def applies_to(broker: AsyncBroker) -> bool:
        """Only under the default, random consumer name is all that is pending ours alone."""
        try:
            UUID(getattr(broker, "consumer_name", ""))
        except ValueError:
            return False
        return hasattr(broker, "consumer_group_name") and hasattr(broker, "additional_streams")

    def start(self, message: AckableMessage) -> None:
        data, ack = message.data, message.ack

        async def acknowledge() -> None:
            await maybe_awaitable(ack())
            self._started.discard(data)

        self._started.add(data)
        message.ack = acknowledge

    def give_up(self, message: AckableMessage) -> None:
        self._started.discard(message.data)

    async def rescue(self, queue: str) -> None:
        """Park those that have rules or, with no `queue`, let any worker claim them at once."""
        broker, started = self._broker, set(self._started)
        group, consumer = broker.consumer_group_name, broker.consumer_name
        async with self._client() as redis:
            for stream in (broker.queue_name, *broker.additional_streams):
                async for entry_id, data in self._pending(redis, stream):
                    if data in started or (park := self._parking_for(data)) is None:
                        continue
                    if queue:
                        await park(queue)
                        await redis.xack(stream, group, entry_id)
                    else:
                        idle = broker.idle_timeout
                        await redis.xclaim(
                            stream, group, consumer, 0, [entry_id], idle, justid=True
                        )

    def _parking_for(self, data: bytes) -> Callable[[str], Awaitable[None]] | None:
        try:
            message = self._broker.formatter.loads(data)
        except Exception:  # which is for the next worker to report
            return None
        if (stamp := read_stamp(message)) is None or not stamp.rules:
            return None

        async def park(queue: str) -> None:
            store, home = self._space.loop_state().store, home_of(stamp, self._space.layout)
            ref = JobRef(queue=queue, job_id=message.task_id)
            await result(store.store_message(home, stamp.attempt, ref, "", 0, data))
            store.share(home, queue, stamp.attempt)

        return park

    async def _pending(self, redis: Any, stream: str) -> AsyncIterator[tuple[bytes, bytes]]:
        broker, start = self._broker, "-"
        mine = (broker.consumer_group_name, PAGE, broker.consumer_name)
        while page := await redis.xpending_range(stream, mine[0], start, "+", *mine[1:]):
            for entry_id in (each["message_id"] for each in page):
                for _, fields in await redis.xrange(stream, entry_id, entry_id):
                    yield entry_id, fields[b"data"]
            start = f"({page[-1]['message_id'].decode()}"

    def _client(self) -> AbstractAsyncContextManager[Any]:
        broker = self._broker
        if hasattr(broker, "connection_pool"):
            return Redis(connection_pool=broker.connection_pool)
        if hasattr(broker, "sentinel"):
            return broker.sentinel.master_for(broker.master_name)  # type: ignore[no-any-return]
        return nullcontext(broker.redis)
