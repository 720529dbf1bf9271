"""A one-shot timer that only ever moves earlier."""

from collections.abc import Callable
from math import inf

from . import clock


class Timer:
    """Calls `callback` at the earliest time that it was given since it last fired."""

    __slots__ = ("_callback", "_handle", "when")

    def __init__(self, callback: Callable[[], object]) -> None:
        self.when = inf  # on the monotonic clock
        self._callback = callback
        self._handle: clock.Handle | None = None

    def fire_by(self, when: float) -> None:
        if when < self.when:
            self.cancel()
            self.when = when
            delay = max(when - clock.monotonic(), clock.grain)
            self._handle = clock.call_later(delay, self._fire)

    def fire_within(self, seconds: float) -> None:
        self.fire_by(clock.monotonic() + seconds)

    def cancel(self) -> None:
        if self._handle is not None:
            self._handle.cancel()
        self._handle, self.when = None, inf

    def _fire(self) -> None:
        self._handle, self.when = None, inf
        self._callback()
