"""A broker's receiving side, as its pick-ups need to know it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from contextvars import Context

from taskiq import AckableMessage, AsyncBroker, BrokerMessage
from taskiq.receiver import Receiver

from ...jobs.delivery import Interrupted
from ...jobs.inbox import Inbox
from ...leases.space import LockSpace
from ...trouble import Trouble
from .messages import rewrite
from .streams import UnreadBatch

Kick = Callable[[BrokerMessage], Awaitable[None]]


class Worker:
    def __init__(self, broker: AsyncBroker, kick: Kick, space: LockSpace) -> None:
        self.unread = UnreadBatch(broker, space) if UnreadBatch.applies_to(broker) else None
        self.broker = broker
        self.queue = ""  # set once it is known that messages can be parked
        self.inbox: Inbox | None = None
        self.redelivers_after: float | None = None
        self.listens = False  # or has: its deliveries run in tasks of their own
        self.on_slot_to_lend: Callable[[], None] = lambda: None
        self._kick = kick
        self._stopping = False
        self._waits: dict[asyncio.Timeout, Receiver] = {}
        self._lent: set[asyncio.Task[None]] = set()
        self._stuck = Trouble("the failure to give messages back to the broker")

    def start(self, redelivers_after: float | None, inbox: Inbox | None) -> None:
        self.listens, self._stopping = True, False
        self.redelivers_after, self.inbox = redelivers_after, inbox

    async def stop(self) -> None:
        """Taskiq waits for its deliveries, so those that only wait have to end."""
        self._stopping = True
        for wait in self._waits:
            if not wait.expired():
                wait.reschedule(0)
        await self.rescue_unread()
        if self._lent:
            await asyncio.wait(self._lent)

    async def rescue_unread(self) -> None:
        if self.unread is not None and self.listens:
            try:
                await self.unread.rescue(self.queue)
            except Exception as error:  # the broker still has them, and brings them back later
                self._stuck.began(repr(error))

    @asynccontextmanager
    async def waiting_in_slot(self, receiver: Receiver) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(0 if self._stopping else None) as wait:
                self._waits[wait] = receiver
                try:
                    self.on_slot_to_lend()
                    yield
                finally:
                    del self._waits[wait]
        except TimeoutError:
            raise Interrupted from None

    @property
    def can_lend_a_slot(self) -> bool:
        """A delivery that only waits runs no body, so a called job may run in its stead."""
        return len(self._waits) > len(self._lent) and not self._stopping

    def run_in_lent_slot(self, message: AckableMessage) -> None:
        receiver = next(iter(self._waits.values()))
        task = asyncio.create_task(receiver.callback(message), context=Context())
        self._lent.add(task)
        task.add_done_callback(self._lent.discard)
        task.add_done_callback(lambda _: self.on_slot_to_lend())

    async def hand_back(self, data: bytes) -> bool:
        """For a message that has not run, and that its broker has forgotten."""
        try:
            message = self.broker.formatter.loads(data)
            message.parse_labels()
            await self._kick(rewrite(self.broker, message))
        except Exception as error:
            self._stuck.began(repr(error))
            return False
        self._stuck.ended()
        return True
