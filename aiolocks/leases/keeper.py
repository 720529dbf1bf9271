"""The one timer that keeps everything in an event loop alive."""

from collections.abc import Callable
from time import monotonic
from typing import Protocol

from ..timer import Timer


class Kept(Protocol):
    due: float

    def tend(self, now: float) -> None:
        """Do what is due, and move `due` on."""


def renewal_time(since: float, ttl: float) -> float:
    """At most a third of `ttl` later, on a grid so that many renewals share a call."""
    due = since + ttl / 3
    return due - due % (ttl / 24)


class Keeper:
    def __init__(self) -> None:
        self.kept: dict[object, Kept] = {}
        self._timer = Timer(self._tick)

    def keep(self, name: object, item: Kept) -> None:
        """Start keeping the item, or take note that it is due earlier."""
        self.kept[name] = item
        self._timer.fire_by(item.due)

    def tend_all(self) -> None:
        for name, item in self.kept.items():
            item.due = 0
            self.keep(name, item)

    def stop(self) -> None:
        self._timer.cancel()

    def _tick(self) -> None:
        now = monotonic()
        for item in [item for item in self.kept.values() if item.due <= now]:
            item.tend(now)
        if self.kept:
            self._timer.fire_by(min(item.due for item in self.kept.values()))


class Heartbeat:
    """Calls `beat` in time to keep up something that lasts `ttl`, until it is stopped."""

    __slots__ = ("_beat", "_keeper", "_ttl", "due")

    def __init__(self, keeper: Keeper, ttl: float, beat: Callable[[], object]) -> None:
        self._keeper = keeper
        self._ttl = ttl
        self._beat = beat
        self.due = renewal_time(monotonic(), ttl)
        keeper.keep(self, self)

    def tend(self, now: float) -> None:
        self.due = renewal_time(now, self._ttl)
        self._beat()

    def stop(self) -> None:
        self._keeper.kept.pop(self, None)
