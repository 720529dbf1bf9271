"""Feeds called jobs to the worker, beside the messages of its broker.

Sent through the broker again, a called job would join the back of the queue, and its key would
stand still until the backlog was gone.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from time import monotonic

from taskiq import AckableMessage
from taskiq.utils import maybe_awaitable

from ...jobs.inbox import Inbox
from ...leases.loop_state import LoopState
from ...store.replies import Call
from .messages import rewrite
from .pickup import Station, current_pickup

log = logging.getLogger("aiolocks")

Message = bytes | AckableMessage

# Called jobs go first, but the broker's next message is passed over for no longer than this.
BROKER_TURN_EVERY = 0.05
HAND_BACK_AFTER = 0.25


class Feed:
    def __init__(
        self,
        loop_state: LoopState,
        station: Station,
        queue: str,
        source: AsyncGenerator[Message, None],
    ) -> None:
        self._loop_state = loop_state
        self._station = station
        self._source = source
        self._arrived = asyncio.Event()
        self._wanted = asyncio.Event()
        self._inbox = Inbox(loop_state, queue, self._arrived.set)
        self._ahead: Message | None = None  # read from the broker, and not yet given a slot
        self._broker_had_a_turn = monotonic()
        self._timer: asyncio.TimerHandle | None = None
        station.on_park = self._inbox.look_in

    async def messages(self) -> AsyncGenerator[Message, None]:
        reader = asyncio.create_task(self._read(), name="aiolocks broker reader")
        reader.add_done_callback(lambda _: self._arrived.set())
        try:
            while True:
                if (message := self._choose()) is not None:
                    yield message
                elif reader.done():
                    reader.result()
                    return
                else:
                    self._wanted.set()
                    self._arrived.clear()
                    await self._arrived.wait()
        finally:
            self._inbox.close()
            while reader.cancel():  # some clients swallow a cancellation
                await asyncio.wait([reader], timeout=0.1)
            await self._hand_back()

    def _choose(self) -> Message | None:
        # A lone hot key that gave up its slot could wait as long as a slow job lasts for another.
        overdue = len(self._inbox) > 1 and monotonic() - self._broker_had_a_turn > BROKER_TURN_EVERY
        if self._inbox and not (overdue and self._ahead is not None):
            if overdue:
                self._wanted.set()
            call = self._inbox.pop()
            return AckableMessage(data=call.body, ack=partial(self._acknowledge, call))
        message, self._ahead = self._ahead, None
        if message is not None:
            self._broker_had_a_turn = monotonic()
        return message

    async def _read(self) -> None:
        async with aclosing(self._source):
            while True:
                await self._wanted.wait()
                if self._ahead is None:
                    if (message := await anext(self._source, None)) is None:
                        return
                    self._ahead, self._read_at = message, monotonic()
                    self._arrived.set()
                    if isinstance(message, bytes) and self._timer is None:
                        self._watch_read_ahead()
                self._wanted.clear()

    def _watch_read_ahead(self) -> None:
        # A broker without acknowledgements has forgotten it, so a kill would lose it.
        self._timer = None
        if self._ahead is not None:
            left = self._read_at + HAND_BACK_AFTER - monotonic()
            if left > 0:
                self._timer = self._loop_state.store.loop.call_later(left, self._watch_read_ahead)
            else:
                self._loop_state.spawn(self._hand_back())

    async def _hand_back(self) -> None:
        message, self._ahead = self._ahead, None
        if message is None:
            return
        broker = self._station.broker
        try:
            parsed = broker.formatter.loads(getattr(message, "data", message))  # type: ignore[arg-type]
            parsed.parse_labels()
            await self._station.kick(rewrite(broker, parsed))
            if isinstance(message, AckableMessage):
                await maybe_awaitable(message.ack())
        except Exception:
            log.warning("could not hand a message back to the broker", exc_info=True)
            self._ahead = self._ahead or message
        self._arrived.set()

    async def _acknowledge(self, call: Call) -> None:
        pickup = current_pickup.get()
        if pickup is None or not pickup.is_parked:
            await self._loop_state.store.forget(call.shard, call.id)
