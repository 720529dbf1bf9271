"""Notices a connection that has gone silent, without a timer for each reply."""

import asyncio
from contextvars import Context

_TICKS = 4


class Watchdog:
    """Counts ticks, not seconds, so that a blocked event loop is not blamed on the server."""

    def __init__(self) -> None:
        self.quiet_ticks = 0
        self._interval = 0.0
        self._timeout: asyncio.Timeout | None = None
        self._timer: asyncio.TimerHandle | None = None

    def watch(self, patience: float) -> asyncio.Timeout:
        """A block that raises TimeoutError unless `quiet_ticks` is reset every so often."""
        self.quiet_ticks = 0
        self._timeout = asyncio.Timeout(None)
        if self._timer is None or patience / _TICKS < self._interval:
            self._interval = patience / _TICKS
            self._arm()
        return self._timeout

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _arm(self) -> None:
        self.stop()
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(self._interval, self._tick, context=Context())

    def _tick(self) -> None:
        assert self._timeout is not None
        self._timer = None
        self.quiet_ticks += 1
        try:
            self._timeout.reschedule(0 if self.quiet_ticks > _TICKS else None)
        except RuntimeError:
            return  # the block has ended
        self._arm()
