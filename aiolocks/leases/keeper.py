"""The one timer that keeps everything in an event loop alive."""

import asyncio
from collections.abc import Callable
from contextvars import Context
from math import inf
from time import monotonic
from typing import Protocol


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
        self._due = inf
        self._timer: asyncio.TimerHandle | None = None

    def keep(self, name: object, item: Kept) -> None:
        """Start keeping the item, or take note that it is due earlier."""
        self.kept[name] = item
        if item.due < self._due:
            self._arm(item.due)

    def tend_all(self) -> None:
        for name, item in self.kept.items():
            item.due = 0
            self.keep(name, item)

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._due = None, inf

    def _arm(self, due: float) -> None:
        self.stop()
        self._due = due
        delay = max(due - monotonic(), 0.001)
        self._timer = asyncio.get_running_loop().call_later(delay, self._tick, context=Context())

    def _tick(self) -> None:
        self.stop()
        now = monotonic()
        for item in [item for item in self.kept.values() if item.due <= now]:
            item.tend(now)
        if self.kept:
            self._arm(min(item.due for item in self.kept.values()))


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
