"""The one timer that keeps everything in an event loop alive."""

from collections.abc import Callable
from typing import Protocol

from .. import clock
from ..timer import Timer


class Kept(Protocol):
    due: float

    def tend(self, now: float) -> None:
        """Do what is due, and move `due` on."""

    def taken(self, token: str) -> None:
        """Redis has removed the holder with this token."""


def renewal_time(since: float, ttl: float) -> float:
    """At most a third of `ttl` later, on a grid so that many renewals share a batch."""
    due = since + ttl / 3
    return due - due % (ttl / 24)


class Renewer:
    def __init__(self) -> None:
        self.kept: dict[Kept, None] = {}  # a set with an order
        self._timer = Timer(self._tick)

    def keep(self, item: Kept) -> None:
        """Start keeping the item, or take note that it is due earlier."""
        self.kept[item] = None
        self._timer.fire_by(item.due)

    def tend_all(self) -> None:
        for item in self.kept:
            item.due = 0
            self._timer.fire_by(0)

    def stop(self) -> None:
        self._timer.cancel()

    def _tick(self) -> None:
        now = clock.monotonic()
        for item in [item for item in self.kept if item.due <= now]:
            item.tend(now)
        if self.kept:
            self._timer.fire_by(min(item.due for item in self.kept))


class Heartbeat:
    """Keeps up something that lasts `ttl`, until it is stopped. `beat` is given its new length."""

    __slots__ = ("_beat", "_renewer", "_ttl", "due")

    def __init__(self, renewer: Renewer, ttl: float, beat: Callable[[float], object]) -> None:
        self._renewer = renewer
        self._ttl = ttl
        self._beat = beat
        self.due = renewal_time(clock.monotonic(), ttl)
        renewer.keep(self)

    def tend(self, now: float) -> None:
        ttl = self._ttl + clock.lull()
        self.due = renewal_time(now, ttl)
        self._beat(ttl)

    def taken(self, token: str) -> None:
        """It keeps no lease."""

    def stop(self) -> None:
        self._renewer.kept.pop(self, None)
