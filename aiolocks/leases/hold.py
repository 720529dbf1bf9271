"""Owning a lease: its events, losing it and giving it back. renewal.py keeps it alive."""

from collections.abc import Callable, Sequence
from typing import Literal

from .. import clock
from ..errors import LockLost
from ..events import Acquired, Lost, Released
from ..store.failures import Failure
from ..store.store import Answer
from .loop_state import LoopState
from .renewal import USABLE, Reason, Renewal
from .request import Request
from .space import LockSpace

# won -> held -> ended. Only a hold that has been "held" fires events, so one that is given back
# because another key was busy is never heard of. A loss is apart from this: it is ended afterwards.
State = Literal["won", "held", "ended"]

_WHY = {
    "taken": "Redis no longer has this lease (it was released by force or elsewhere, or forgotten)",
    "expired": "the lease ran out before it was renewed",
    "max_hold": "it was held for max_hold",
}


class Hold:
    __slots__ = (
        *("space", "request", "key", "token", "fence", "since", "expires", "state", "loss"),
        *("renewal", "_cause", "_reports", "on_loss", "_ended_at"),
    )

    def __init__(
        self,
        space: LockSpace,
        request: Request,
        token: str,
        fence: int,
        since: float,
        expires: float,
    ) -> None:
        """`since` and `expires` are on the monotonic clock."""
        self.space = space
        self.request = request
        self.key = request.key
        self.token = token
        self.fence = fence
        self.since = since
        self.expires = expires
        self.state: State = "won"
        self.loss: Reason | None = None
        self.renewal: Renewal | None = None
        self._cause = ""
        self._reports = False
        self.on_loss: Callable[[Hold], None] | None = None

    @property
    def ended(self) -> bool:
        return self.state == "ended"

    @property
    def lost(self) -> bool:
        return self.loss is not None or (
            self.state != "ended" and clock.monotonic() >= self.expires
        )

    def error(self) -> LockLost:
        holder = f"token {self.token} (fence {self.fence})"
        why = self._cause or _WHY[self.loss or "taken"]
        return LockLost(f"{holder} lost the lock {self.key!r}: {why}", self.key, holder)

    def begin(self, waited: float | None) -> None:
        """Its holder relies on it from here on. A restored lease has not `waited`."""
        self.state, self._reports = "held", self.request.is_lease
        listeners = self.space.listeners
        if listeners.by_name["acquired"] and not self.request.silent and waited is not None:
            listeners.emit(Acquired(self.key, *self._names(), self.fence, waited))

    def keep_alive(self, loop_state: LoopState, confirmed: float) -> None:
        """`confirmed` is when the request was sent that Redis last answered with a full `ttl`."""
        self.renewal = Renewal(self, loop_state, self.space.ttl, confirmed)

    def stop_renewing(self) -> None:
        if self.renewal is not None:
            self.renewal.stop()
            self.renewal = None

    def renew(self, ttl: float, exactly: bool) -> Answer[bool]:
        sent = clock.monotonic()
        expires = sent + ttl * USABLE
        if exactly:  # it may take effect even if no reply comes
            self._expire_at(min(self.expires, expires))

        # In a callback, because the holder's task must be suspended when a loss cancels it.
        def answered(answer: Answer[bool]) -> None:
            outcome = None if answer.cancelled() else answer.result()
            if outcome is True:
                self._expire_at(expires if exactly else max(self.expires, expires))
            elif outcome is False:
                self.lose("taken" if clock.monotonic() < self.expires else "expired")

        store = self.space.loop_state().store
        answer = store.renew(self.request.shard, self.key, self.token, ttl, exactly)
        answer.add_done_callback(answered)
        return answer

    def lose(self, reason: Reason, cause: str = "") -> None:
        if self.loss is None and self.state != "ended":
            self.stop_renewing()
            self._cause = cause
            self._report(reason)
            if self.on_loss is not None:
                self.on_loss(self)

    def disown(self) -> None:
        """End it here without a release: that is up to another process, or it is a rate's."""
        self.stop_renewing()
        self.state = "ended"

    def let_go(self, back_in: float | None = None) -> Answer[bool]:
        """Queue the release. Its answer goes to `settle`.

        An ordered job that will be `back_in` so many seconds keeps its place.
        """
        store = (self.renewal.loop_state if self.renewal else self.space.loop_state()).store
        self.disown()
        self._ended_at = now = clock.monotonic()
        return self.request.leave(store, self.token, back_in, self.expires - now)

    def keep_room(self, seconds: float) -> None:
        """Give it back, but have its room kept for the same waiter for a while."""
        self.disown()
        self.request.keep_room(self.space.loop_state().store, self.token, seconds)

    def settle(self, release: Answer[bool]) -> None:
        """Report how the hold ended, even if its release has no answer."""
        if self.loss is not None:
            return
        was_held = release.result() if release.done() and not release.cancelled() else None
        if was_held is not True:
            if self._ended_at >= self.expires:
                return self._report("expired")
            # A release that Redis got late, or never, says nothing against work that ended in time.
            if was_held is False and clock.monotonic() < self.expires:
                return self._report("taken")
            if isinstance(was_held, Failure) and was_held.own:
                self._cause = was_held.reason
                return self._report("taken")
        if self._reports and self.space.listeners.by_name["released"]:
            held = self._ended_at - self.since
            self.space.listeners.emit(Released(self.key, *self._names(), self.fence, held))

    async def release(self) -> bool:
        """Whether Redis freed a lock that was held to the end."""
        return await release([self])

    def _expire_at(self, expires: float) -> None:
        self.expires = expires
        if self.renewal is not None:
            self.renewal.schedule()

    def _report(self, reason: Reason) -> None:
        self.loss = reason
        if self._reports:
            held = clock.monotonic() - self.since
            self.space.listeners.emit(Lost(self.key, *self._names(), self.fence, held, reason))

    def _names(self) -> tuple[str | None, str | None]:
        job = self.request.job
        return (job.get("name"), job.get("job_id")) if job else (None, None)


async def release(holds: Sequence[Hold]) -> bool:
    """Whether Redis freed them all, and all were held to the end. Raises if it refuses to."""
    leaving, freed, refusal = [], True, None
    for hold in holds:
        if hold.state == "ended":
            freed = False
        else:
            leaving.append((hold, hold.let_go()))
    try:
        for hold, answer in leaving:
            if (outcome := await answer) is not True:
                freed = False
                if isinstance(outcome, Failure) and outcome.own:
                    refusal = outcome.error(hold.key)
    finally:
        for hold, answer in leaving:
            hold.settle(answer)
            freed = freed and hold.loss is None
    if refusal is not None:
        raise refusal
    return freed
