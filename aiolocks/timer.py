"""A one-shot timer that only ever moves earlier."""

import asyncio
from collections.abc import Callable
from contextvars import Context
from math import inf
from time import monotonic


class Timer:
    """Calls `callback` at the earliest time that it was given since it last fired."""

    __slots__ = ("_callback", "_handle", "when")

    def __init__(self, callback: Callable[[], object]) -> None:
        self.when = inf  # on the monotonic clock
        self._callback = callback
        self._handle: asyncio.Handle | None = None

    def fire_by(self, when: float) -> None:
        if when < self.when:
            self.cancel()
            self.when = when
            # An empty context, or the timer would keep its first caller's variables alive.
            self._handle = asyncio.get_running_loop().call_later(
                max(when - monotonic(), 0.001), self._fire, context=Context()
            )

    def fire_within(self, seconds: float) -> None:
        self.fire_by(monotonic() + seconds)

    def cancel(self) -> None:
        if self._handle is not None:
            self._handle.cancel()
        self._handle, self.when = None, inf

    def _fire(self) -> None:
        self._handle, self.when = None, inf
        self._callback()
