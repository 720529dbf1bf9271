"""The holder's side of a lease: renewing it, losing it and giving it back."""

import asyncio
from collections.abc import Callable
from functools import partial
from math import inf
from time import monotonic
from typing import Literal, Protocol

from ..errors import LockLost
from ..events import Acquired, Lost, Released
from ..store.failures import Failure
from ..store.store import Answer, JobRef
from .core import Core
from .keeper import renewal_time
from .runtime import Runtime

Reason = Literal["taken", "expired", "max_hold"]

# The holder stops a little before Redis lets the next one in.
_USABLE = 0.98
_RENEW_WITH = _USABLE - 1 / 3  # the share of its ttl that it has left by then

_WHY = {
    "taken": "Redis no longer has this lease (it was released by force or elsewhere, or forgotten)",
    "expired": "the lease ran out before it was renewed",
    "max_hold": "it was held for max_hold",
}


class Heir(Protocol):
    def inherit(self, token: str, expires: float) -> tuple[str, str, str] | None: ...


class Hold:
    # The usual values live on the class, to keep acquiring cheap.
    loss: Reason | None = None
    ended = False
    quiet = False
    contended = False
    heir: Heir | None = None  # the next in line, if it is in this event loop
    on_loss: Callable[[], None] | None = None
    due = inf
    _runtime: Runtime | None = None
    _renewing = False
    _announced = False
    stop_at = inf

    def __init__(
        self,
        core: Core,
        shard: str,
        key: str,
        token: str,
        fence: int,
        ttl: float,
        confirmed: float,
        job: JobRef | None = None,
    ) -> None:
        """`confirmed` is when the request was sent that Redis answered with a full `ttl`."""
        self.core = core
        self.shard = shard
        self.key = key
        self.token = token
        self.fence = fence
        self.ttl = ttl
        self.job = job
        self.name: object = token  # in the keeper
        self.since = monotonic()
        self._confirmed = confirmed
        self.expires = confirmed + ttl * _USABLE

    @property
    def lost(self) -> bool:
        return self.loss is not None or (not self.ended and monotonic() >= self.expires)

    @property
    def loop(self) -> asyncio.AbstractEventLoop | None:
        """The event loop that renews it."""
        return self._runtime.store.loop if self._runtime else None

    def error(self) -> LockLost:
        holder = f"token {self.token} (fence {self.fence})"
        why = _WHY[self.loss or "taken"]
        return LockLost(f"{holder} lost the lock {self.key!r}: {why}", self.key, holder)

    def announce(self, waited: float) -> None:
        if self.core.listeners.by_name["acquired"]:
            self.core.listeners.emit(Acquired(self.key, *self._names(), self.fence, waited))

    def keep(self, runtime: Runtime, max_hold: float | None) -> None:
        """Renew from now on."""
        self._runtime = runtime
        if max_hold is not None:
            self.stop_at = self.since + max_hold
        if self.ttl < 16:
            runtime.store.link.hurry_for(self.ttl)
        self._schedule()

    def stop_keeping(self) -> None:
        if self._runtime is not None:
            self._runtime.keeper.kept.pop(self.name, None)
            self._runtime = None

    def tend(self, now: float) -> None:
        if now >= self.expires:
            self.lose("expired")
        elif now >= self.stop_at:
            self.lose("max_hold")
        elif self._runtime is not None:
            self._renewing = True
            self.renew(self.ttl, exactly=False).add_done_callback(self._renewal_ended)
            self._schedule()

    def renew(self, ttl: float, exactly: bool) -> Answer:
        now = monotonic()
        if exactly:  # it may take effect even if no reply comes
            self.expires = min(self.expires, now + ttl * _USABLE)
            self._schedule()
        store = self.core.runtime().store
        answer = store.renew(self.shard, self.key, self.token, ttl, exactly)
        # In a callback, because the holder's task must be suspended when a loss cancels it.
        answer.add_done_callback(partial(self._renewed, now, now + ttl * _USABLE, exactly))
        return answer

    def lose(self, reason: Reason) -> None:
        if self.loss is None and not self.ended:
            self.stop_keeping()
            self._report(reason)
            if self.on_loss is not None:
                self.on_loss()

    def let_go(self, keep_place: bool = False) -> Answer:
        """Queue the release. Its answer, or None for want of one, goes to `settle`."""
        runtime = self._runtime or self.core.runtime()
        self.stop_keeping()
        self.ended = True
        self._let_go_at = monotonic()
        heir = None
        if self.heir is not None:
            if self.loss is None and not keep_place:
                heir = self.heir.inherit(self.token, self.expires)
            self.heir = None  # or a hot key's holds would all stay linked
        if heir is not None:  # or it would be reported after the heir's "acquired"
            self._announce_release()
        elif self.contended:  # others are probably waiting too
            runtime.store.link.rush(self.shard)
        place = self.job.get("id", "") if self.job else ""
        left = self.expires - self._let_go_at
        return runtime.store.release(
            self.shard, self.key, self.token, place, keep_place, heir, left
        )

    def settle(self, was_held: bool | Failure | None) -> bool:
        """Say whether the lock was held to the end."""
        if self.loss is not None:
            return False
        if was_held is not True:
            if self._let_go_at >= self.expires:
                self._report("expired")
                return False
            # A release that Redis got late, or never, says nothing against work that ended in time.
            if was_held is False and monotonic() < self.expires:
                self._report("taken")
                return False
        self._announce_release()
        return True

    def _announce_release(self) -> None:
        if self.core.listeners.by_name["released"] and not (self.quiet or self._announced):
            self._announced, held = True, self._let_go_at - self.since
            self.core.listeners.emit(Released(self.key, *self._names(), self.fence, held))

    def settle_by(self, answer: Answer) -> None:
        self.settle(answer.result() if answer.done() and not answer.cancelled() else None)

    async def release(self) -> bool:
        if self.ended:
            return False
        try:
            was_held = await self.let_go()
        except asyncio.CancelledError:
            self.settle(None)
            raise
        return self.settle(was_held)

    def _schedule(self) -> None:
        if self._runtime is not None:
            due, ttl, usual = self.expires, self.ttl, self.core.ttl
            if not self._renewing:
                # A long lease needs no renewal for a while, but a loss should still be noticed.
                check_at = renewal_time(self._confirmed, ttl if ttl < usual else usual)
                due -= ttl * _RENEW_WITH
                due = check_at if check_at < due else due
            self.due = due if due < self.stop_at else self.stop_at
            self._runtime.keeper.keep(self.name, self)

    def _renewed(self, sent: float, expires: float, exactly: bool, answer: Answer) -> None:
        if answer.cancelled():
            return
        if answer.result() is True:
            self._confirmed = sent
            self.expires = expires if exactly else max(self.expires, expires)
            self._schedule()
        elif answer.result() is False:
            self.lose("taken" if monotonic() < self.expires else "expired")

    def _renewal_ended(self, answer: Answer) -> None:
        outcome = answer.result()
        self._renewing = False
        self._schedule()
        if type(outcome) is Failure and outcome.permanent:  # asking again at once would spin
            self.due = min(monotonic() + self.ttl / 12, self.expires, self.stop_at)

    def _report(self, reason: Reason) -> None:
        self.loss = reason
        if not self.quiet:
            held = monotonic() - self.since
            self.core.listeners.emit(Lost(self.key, *self._names(), self.fence, held, reason))

    def _names(self) -> tuple[str | None, str | None]:
        return (self.job.get("name"), self.job.get("job_id")) if self.job else (None, None)
