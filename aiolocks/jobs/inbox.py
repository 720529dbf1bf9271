"""The calls that a worker has taken for its queue, and not yet found a slot for."""

import json
from collections.abc import Callable
from functools import partial

from .. import clock
from ..leases.loop_state import LoopState
from ..store.replies import Call
from ..store.store import Answer, ms
from ..timer import Timer

POLL_EVERY = 1.0
SHARE_AFTER = 0.1
ROOM = 64
TAKE_AT_ONCE = 8
QUEUE_TURN_EVERY = 0.05

_POINTER = b"\0aiolocks pointer "


def pointer_to(home: str, message_id: str) -> bytes:
    """What a line keeps for a job whose message is in another shard."""
    return _POINTER + json.dumps([home, message_id]).encode()


class Inbox:
    """Taking a call does not remove it from Redis, so nothing here is lost with the process."""

    def __init__(self, loop_state: LoopState, queue: str, on_call: Callable[[], object]) -> None:
        self.queues = [queue]
        self._loop_state = loop_state
        self._store = loop_state.store
        self._on_call = on_call
        self._calls: dict[str, tuple[Call, float]] = {}  # with the time that each came
        self._saturated = False  # no slot has come free for SHARE_AFTER
        self._behind = False  # Redis has due calls that there was no room for
        self._closed = False
        self._up_since = self._queue_had_a_turn = clock.monotonic()
        self._polling: Answer[float | None] | None = None
        self._poll_timer = Timer(self._poll)
        self._share_timer = Timer(self._check_progress)
        loop_state.serve([*loop_state.inboxes, self])
        self.look_in(0)

    def __len__(self) -> int:
        return len(self._calls)

    @property
    def has_room(self) -> bool:
        return not self._saturated and len(self._calls) < ROOM

    @property
    def longest_wait(self) -> float:
        """Of a call that is here, of which there has to be one."""
        return clock.monotonic() - next(iter(self._calls.values()))[1]

    @property
    def queue_is_overdue(self) -> bool:
        """Called jobs get the free slots first, but the queue is not passed over for long.

        With only one call waiting the queue gets no turn: if a slow job took that slot, the call's
        key would stand still for as long as the job lasts.
        """
        return (
            len(self._calls) > 1 and clock.monotonic() - self._queue_had_a_turn > QUEUE_TURN_EVERY
        )

    def queue_had_a_turn(self) -> None:
        self._queue_had_a_turn = clock.monotonic()

    def also_serve(self, queue: str) -> None:
        if not self._closed and queue not in self.queues:
            self.queues.append(queue)
            self._loop_state.serve(self._loop_state.inboxes)

    def pop(self) -> Call:
        call, _ = self._calls.pop(next(iter(self._calls)))
        if not self._calls:
            self._saturated = False
            if self._behind:
                self.ring(None)
        return call

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._loop_state.serve([each for each in self._loop_state.inboxes if each is not self])
        self._poll_timer.cancel()
        self._share_timer.cancel()
        self._share()
        self._calls.clear()

    def look_in(self, seconds: float) -> None:
        """Something comes due by then."""
        if not self._closed:
            self._poll_timer.fire_within(max(seconds, 0.01))

    def ring(self, shard: str | None) -> None:
        """Take the calls that are due, in one shard or in all."""
        if not self.has_room:
            self._behind = True
            return
        if shard is None:
            self._behind = False
        lull = ms(clock.lull())
        for each in self._store.layout.all_shards if shard is None else (shard,):
            for queue in self.queues:
                self._polling = self._store.take(each, queue, TAKE_AT_ONCE, lull)
                self._polling.add_done_callback(self._taken)

    def receive(self, call: Call) -> None:
        if call.body.startswith(_POINTER):
            home, message_id = json.loads(call.body.removeprefix(_POINTER))
            fetching = self._store.fetch(home, call.queue, message_id)
            fetching.add_done_callback(partial(self._fetched, call))
            return
        self._calls[call.id] = call, clock.monotonic()
        self._share_timer.fire_within(SHARE_AFTER)
        self._on_call()

    def _fetched(self, pointer: Call, found: Answer[bool]) -> None:
        if found.result() is False:
            self._store.dismiss(pointer.shard, pointer.key, pointer.waiter_id, "gone")

    def _poll(self) -> None:
        self.look_in(POLL_EVERY + clock.lull())
        if self._polling is None or self._polling.done():
            self._loop_state.alarms.sweep_all()
            self.ring(None)
            self._tend_order()

    def _tend_order(self) -> None:
        """A worker that is full could not start an absent job, so no timeout runs meanwhile."""
        if self._saturated:
            self._up_since = clock.monotonic()
            return
        for shard in self._store.layout.shards:
            for queue in self.queues:
                tending = self._store.tend_order(shard, queue, clock.monotonic() - self._up_since)
                tending.add_done_callback(self._tended)

    def _tended(self, answer: Answer[float | None]) -> None:
        if isinstance(due := answer.result(), float):
            self.look_in(due)

    def _taken(self, answer: Answer[float | None]) -> None:
        if isinstance(due := answer.result(), float):
            self._behind = self._behind or due == 0
            self.look_in(due)

    def _check_progress(self) -> None:
        if self._calls and not self._saturated:
            if (waited := self.longest_wait) < SHARE_AFTER:
                self._share_timer.fire_within(SHARE_AFTER - waited)
            else:
                # We keep them too: if every worker is full, the first free slot should get them.
                self._saturated = True
                self._share()

    def _share(self) -> None:
        for call, _ in self._calls.values():
            self._store.share(call.shard, call.queue, call.id)
