"""One delivery of a message at a time, however often its broker delivers it."""

from functools import partial

from .. import clock
from ..leases.loop_state import LoopState
from ..leases.renewer import Heartbeat
from ..store.replies import MessageState
from ..store.store import Answer, JobRef, result
from .delivery import Delivery

SENT_AT = "sent"  # among the stamp's extras: the wall-clock time of the latest send
COPY_DUE_IN = 2.0
SHORTEST_HIDING = 30.0


class Marker:
    """Says in Redis that this pick-up is running the message."""

    def __init__(
        self, loop_state: LoopState, delivery: Delivery, shard: str, token: str, ttl: float
    ) -> None:
        self._loop_state = loop_state
        self._store = loop_state.store
        self._delivery = delivery
        self._marker = (shard, delivery.message_id, token)
        self._ttl = ttl
        self._heartbeat: Heartbeat | None = None

    async def begin(self) -> MessageState:
        if self._heartbeat is None:
            renew = partial(self._store.renew_marker, *self._marker)
            self._heartbeat = Heartbeat(self._loop_state.renewer, self._ttl, renew)
        was_parked = bool(self._delivery.parked_in)
        return await result(self._store.begin(*self._marker, self._ttl, was_parked))

    async def park_copy(self, ref: JobRef) -> None:
        """It runs only if the delivery that is running now never finishes."""
        body = self._delivery.pack(0)
        await result(self._store.store_message(*self._marker[:2], ref, "", COPY_DUE_IN, body))

    def finish(self, ran: bool, dealt_with: bool) -> Answer[bool] | None:
        """If the message `ran`, no copy of it has to.

        A parked message that was `dealt_with` but never acknowledged is hidden for as long as its
        broker would take to redeliver it, or is deleted if that broker never would.
        """
        if self._heartbeat is None:
            return None
        self._heartbeat.stop()
        self._heartbeat = None
        delivery, hide = self._delivery, 0.0
        if delivery.parked_in and dealt_with:
            if delivery.redelivers_after is None:
                ran = True
            else:
                hide = max(delivery.redelivers_after, SHORTEST_HIDING)
        return self._store.finish(*self._marker, ran, self._may_have_a_copy(), hide)

    def _may_have_a_copy(self) -> bool:
        # The broker's time runs from when it let the message go, which may be long before we saw
        # it, but not before it was sent. Half of it allows for the sender's clock.
        after = self._delivery.redelivers_after
        sent_at: float = self._delivery.stamp.extras.get(SENT_AT, 0)
        return after is not None and clock.time() - sent_at >= after / 2
