"""Timeouts that count ticks, not seconds, so that a blocked event loop is not blamed on the server.

However long a pass of the event loop takes, it is at most one tick.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from .. import clock

# Each is well above the passes that the work takes when the server answers at once.
_TICKS_FOR_A_REPLY = 4
_TICKS_FOR_A_HANDSHAKE = 50


class Watchdog:
    """Notices a connection that has gone silent, without a timer for each reply."""

    def __init__(self, patience: Callable[[], float], ticks: int = _TICKS_FOR_A_REPLY) -> None:
        self.quiet_ticks = 0
        self._patience = patience  # in seconds; it may change during a block
        self._ticks = ticks
        self._interval = 0.0
        self._timeout: asyncio.Timeout | None = None
        self._timer: clock.Handle | None = None

    def watch(self) -> asyncio.Timeout:
        """A block that raises TimeoutError unless `quiet_ticks` is reset every so often."""
        self.quiet_ticks = 0
        self._timeout = asyncio.Timeout(None)
        if self._timer is None or self._patience() / self._ticks < self._interval:
            self._arm()
        return self._timeout

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _arm(self) -> None:
        self.stop()
        self._interval = self._patience() / self._ticks
        self._timer = clock.call_later(self._interval, self._tick)

    def _tick(self) -> None:
        assert self._timeout is not None
        self._timer = None
        self.quiet_ticks += 1
        try:
            self._timeout.reschedule(0 if self.quiet_ticks > self._ticks else None)
        except RuntimeError:
            return  # the block has ended
        self._arm()


@asynccontextmanager
async def within(seconds: float) -> AsyncIterator[None]:
    """`asyncio.timeout` for a connect or a few questions."""
    watchdog = Watchdog(lambda: seconds, _TICKS_FOR_A_HANDSHAKE)
    try:
        async with watchdog.watch():
            yield
    finally:
        watchdog.stop()
