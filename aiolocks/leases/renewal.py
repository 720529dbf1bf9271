"""Keeping one lease alive, and noticing when that has failed."""

from math import inf
from typing import Literal, Protocol

from .. import clock
from ..store.failures import Failure
from ..store.store import Answer
from .loop_state import LoopState
from .renewer import renewal_time
from .request import Request

Reason = Literal["taken", "expired", "max_hold"]

# The holder stops a little before Redis lets the next one in.
USABLE = 0.98
_LEFT_AT_RENEWAL = USABLE - 1 / 3  # as a share of the ttl
_SHORT_TTL = 16


class Renewable(Protocol):
    request: Request
    token: str
    since: float
    expires: float

    def renew(self, ttl: float, exactly: bool) -> Answer[bool]: ...
    def lose(self, reason: Reason, cause: str = "") -> None: ...


class Renewal:
    __slots__ = ("_check_at", "_hold", "_usual_ttl", "due", "loop_state", "stop_at")

    def __init__(
        self, hold: Renewable, loop_state: LoopState, usual_ttl: float, sent: float
    ) -> None:
        ttl, max_hold = hold.request.ttl, hold.request.max_hold
        self.loop_state = loop_state
        self.stop_at = inf if max_hold is None else hold.since + max_hold
        self._hold = hold
        # A long lease needs no renewal for a while, but a loss should be noticed as soon as usual.
        self._usual_ttl = usual_ttl = min(ttl, usual_ttl)
        self.due = due = renewal_time(sent, usual_ttl)
        self._check_at: float | None = due  # None while a renewal is on its way
        if max_hold is None and ttl >= _SHORT_TTL:  # nothing else can come first
            loop_state.renewer.keep(self)
        else:
            self._hurry()
            self.schedule()

    def schedule(self) -> None:
        due = self._hold.expires
        if self._check_at is not None:
            due = min(due - self._hold.request.ttl * _LEFT_AT_RENEWAL, self._check_at)
        self.due = min(due, self.stop_at)
        self.loop_state.renewer.keep(self)

    def stop(self) -> None:
        self.loop_state.renewer.kept.pop(self, None)

    def taken(self, token: str) -> None:
        if token == self._hold.token:
            self._hold.lose("taken")

    def tend(self, now: float) -> None:
        hold = self._hold
        if now >= hold.expires:
            hold.lose("expired")
        elif now >= self.stop_at:
            hold.lose("max_hold")
        elif self in self.loop_state.renewer.kept:  # an earlier item's loss may have ended this one
            self._check_at = None
            self._hurry()
            lull = clock.lull()
            answer = hold.renew(hold.request.ttl + lull, exactly=False)
            answer.add_done_callback(lambda _: self._answered(now, lull, answer.result()))
            self.schedule()

    def _hurry(self) -> None:
        if (ttl := self._hold.request.ttl) < _SHORT_TTL:
            self.loop_state.store.link.hurry_for(ttl)

    def _answered(self, sent: float, lull: float, outcome: bool | Failure) -> None:
        hold = self._hold
        if isinstance(outcome, Failure) and outcome.own:
            hold.lose("taken", outcome.reason)
        elif self in self.loop_state.renewer.kept:
            self._check_at = renewal_time(sent, self._usual_ttl + lull) if outcome is True else sent
            self.schedule()
            if isinstance(outcome, Failure) and outcome.permanent:  # asking at once would spin
                self.due = min(
                    clock.monotonic() + hold.request.ttl / 12, hold.expires, self.stop_at
                )
