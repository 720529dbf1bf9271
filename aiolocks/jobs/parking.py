"""A blocked job: how long it may wait, and leaving its slot without losing its place."""

from math import inf

from .. import clock
from ..errors import LockBusy
from ..events import Deferred
from ..leases.acquire import Acquisition
from ..leases.loop_state import LoopState
from ..store.layout import MAX_MESSAGE_BYTES
from ..store.store import JobRef, result
from .backoff import delay_in_line
from .delivery import Delivery
from .inbox import pointer_to
from .rule import Wait, WhenBusy

# How long a job near the front of a line waits in its slot, while holders are being quick.
LINGER = 0.1
# The longest and the shortest that a job which can go nowhere waits before it tries again.
LONGEST_PAUSE, SHORTEST_PAUSE = 1.0, 0.1


class Parking:
    def __init__(
        self, loop_state: LoopState, delivery: Delivery, ref: JobRef, home: str, token: str
    ) -> None:
        """`home` is the shard for the job's message, whichever of its keys blocks it."""
        self.parked = False  # Redis has the job now
        self._listeners = loop_state.listeners
        self._store = loop_state.store
        self._delivery = delivery
        self._ref = ref
        self._home = home
        self._token = token
        self._lull = 0.0  # what was added to its last delay

    @property
    def waited(self) -> float:
        since = self._delivery.stamp.blocked_since
        return max(clock.time() - since, 0.0) if since else 0.0

    def count_block(
        self, wait: Wait, policy: WhenBusy, cause: str, not_before: float | None = None
    ) -> Wait:
        """Settle the delay, or raise LockBusy if the job has waited as long as it may."""
        stamp = self._delivery.stamp
        stamp.blocked_since = stamp.blocked_since or round(clock.time(), 3)
        stamp.times_blocked += 1
        if (left := self._time_left(policy)) <= 0:
            holder = str(wait.holder) if wait.holder else None
            message = f"{self._ref['name']} gave up after max_wait: {cause}"
            raise LockBusy(message, wait.key, holder, wait.delay or not_before)
        delay = wait.delay
        if delay is None:
            delay = delay_in_line(policy.backoff, stamp.times_blocked, wait.position)
            delay += not_before or 0
        delay = min(delay, left)
        # A job in a line will be called, so it comes back by itself only in case that fails.
        self._lull = min(clock.lull(), left - delay) if wait.position else 0.0
        return wait._replace(delay=delay + self._lull)

    async def stand_in_line(self, acquisition: Acquisition, wait: Wait, policy: WhenBusy) -> bool:
        """Park the job in the line that blocks it. False if it should try its keys again."""
        waiter, delivery = acquisition.blocked, self._delivery
        if (body := self._pack(wait)) is None:
            self.announce(wait)
            await delivery.in_slot(acquisition.wait(clock.monotonic() + self._time_left(policy)))
            return False
        if (
            wanted := waiter.busy.wanted_ahead
        ) and waiter.busy.position < wanted + waiter.request.limit:
            until = clock.monotonic() + min(LINGER, self._time_left(policy))
            if await acquisition.wait(until) or self._time_left(policy) <= 0:
                return False
        message_id, request = delivery.message_id, waiter.request
        if message_id and request.shard != self._home:
            await self._store_message(wait, body)
            message_id, body = "", pointer_to(self._home, message_id)
        place = (waiter.token, self._ref, message_id, wait.delay or 0, body)
        if await result(self._store.park(request.shard, request.key, *place), request.key):
            acquisition.step_aside()
            self.parked = True
        elif self.parked:  # the key came free between the two steps, so make the message due now
            self._store.share(self._home, delivery.queue, delivery.message_id)
        return self.parked

    async def stand_by(self, wait: Wait) -> None:
        """Park the job for a time, in no line."""
        if self._delivery.message_id and (body := self._pack(wait)) is not None:
            await self._store_message(wait, body)

    async def park_anew(self, message_id: str, delay: float, body: bytes) -> bool:
        """Park another attempt, beside the message that is running. False if Redis would not."""
        stored = self._store.store_message(self._home, message_id, self._ref, "", delay, body)
        return await stored is True

    async def leave_slot(self, wait: Wait) -> bool:
        """Hand the job back to its framework. False, after a pause, if it has to stay."""
        delivery, delay = self._delivery, wait.delay or 0
        self.parked = self.parked or bool(delivery.parked_in)
        left = await delivery.put_back(delay, self.parked)
        self.announce(wait)
        if not left:
            self.parked = False
            exact = wait.reason != "unavailable" and not delivery.stays_queued
            pause = delay if exact else max(min(delay, LONGEST_PAUSE), SHORTEST_PAUSE)
            await delivery.in_slot(clock.sleep(pause))
        return left

    def announce(self, wait: Wait) -> None:
        who = self._ref["name"], self._ref["job_id"]
        times = (wait.delay or 0.0) - self._lull, self.waited
        holder = wait.holder.job_id if wait.holder else None
        self._listeners.emit(Deferred(wait.key, *who, *times, holder, wait.reason, wait.position))

    def _pack(self, wait: Wait) -> bytes | None:
        body = self._delivery.pack(wait.delay or 0) if self._delivery.queue else None
        return body if body is not None and len(body) <= MAX_MESSAGE_BYTES else None

    async def _store_message(self, wait: Wait, body: bytes) -> None:
        message = (self._home, self._delivery.message_id, self._ref, self._token)
        await result(self._store.store_message(*message, wait.delay or 0, body), wait.key)
        self.parked = True

    def _time_left(self, policy: WhenBusy) -> float:
        return inf if policy.max_wait is None else round(policy.max_wait - self.waited, 5)
