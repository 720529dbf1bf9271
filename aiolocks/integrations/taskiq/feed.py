"""Feeds called jobs to the worker, beside the messages of its broker.

Sent through the broker again, a called job would join the back of the queue, and its key would
stand still until the backlog was gone.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from taskiq import AckableMessage

from ... import clock
from ...jobs.inbox import Inbox
from ...leases.loop_state import LoopState
from ...timer import Timer
from .internals import Message
from .pickup import ParkedAck
from .worker import Worker

HAND_BACK_AFTER = 0.25


class Feed:
    def __init__(
        self,
        loop_state: LoopState,
        worker: Worker,
        queue: str,
        source: AsyncGenerator[Message],
    ) -> None:
        self._loop_state = loop_state
        self._worker = worker
        self._source = source
        self._arrived = asyncio.Event()
        self._wanted = asyncio.Event()
        self.inbox = Inbox(loop_state, queue, self._called)
        self._ahead: Message | None = None  # read from the broker, and not yet given a slot
        self._read_at = 0.0
        self._timer = Timer(self._watch_read_ahead)
        worker.on_slot_to_lend = self._use_lent_slots

    async def messages(self, unless_failed: asyncio.Task[None]) -> AsyncGenerator[Message]:
        reader = asyncio.create_task(self._read(), name="aiolocks broker reader")
        for task in (reader, unless_failed):
            task.add_done_callback(lambda _: self._arrived.set())
        try:
            while True:
                if unless_failed.done():
                    unless_failed.result()
                if (message := self._choose()) is not None:
                    yield message
                elif reader.done():
                    return
                else:
                    self._wanted.set()
                    self._arrived.clear()
                    await self._arrived.wait()
        finally:
            self.inbox.close()
            self._timer.cancel()
            while reader.cancel():  # some clients swallow a cancellation
                await asyncio.wait([reader], timeout=0.1)
            await self._hand_back()
            if not reader.cancelled():
                reader.result()  # what the broker raised, even while it was being stopped

    def _called(self) -> None:
        self._arrived.set()
        self._use_lent_slots()

    def _use_lent_slots(self) -> None:
        # A full server refuses new jobs, which then sit in the slots that parked ones need.
        while self.inbox and self._worker.can_lend_a_slot:
            self._worker.run_in_lent_slot(self._pop())

    def _choose(self) -> Message | None:
        overdue = self.inbox.queue_is_overdue
        if self.inbox and not (overdue and self._ahead is not None):
            if overdue:
                self._wanted.set()
            return self._pop()
        message, self._ahead = self._ahead, None
        if message is not None:
            self.inbox.queue_had_a_turn()
            if self._worker.unread is not None and isinstance(message, AckableMessage):
                self._worker.unread.start(message)
        return message

    def _pop(self) -> AckableMessage:
        call = self.inbox.pop()
        return AckableMessage(data=call.body, ack=ParkedAck(self._loop_state.store, call))

    async def _read(self) -> None:
        async with aclosing(self._source):
            while True:
                await self._wanted.wait()
                if self._ahead is None:
                    if (message := await anext(self._source, None)) is None:
                        return
                    self._ahead, self._read_at = message, clock.monotonic()
                    self._arrived.set()
                    if isinstance(message, bytes):
                        self._timer.fire_within(HAND_BACK_AFTER)
                self._wanted.clear()

    def _watch_read_ahead(self) -> None:
        # A broker without acknowledgements has forgotten it, so a kill would lose it.
        if clock.monotonic() < self._read_at + HAND_BACK_AFTER:
            self._timer.fire_by(self._read_at + HAND_BACK_AFTER)
        elif self._ahead is not None:
            self._loop_state.spawn(self._hand_back())

    async def _hand_back(self) -> None:
        """One that the broker still waits to have acknowledged is the broker's to bring back."""
        if isinstance(message := self._ahead, bytes):
            self._ahead = None
            if not await self._worker.hand_back(message):
                self._ahead = self._ahead or message
            self._arrived.set()
