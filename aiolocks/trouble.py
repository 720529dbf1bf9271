"""Logs a lasting problem once when it begins, and once when it is over."""

import logging

from . import clock
from .timer import Timer

log = logging.getLogger("aiolocks")


class Trouble:
    """`what` is a noun phrase: "the outage of Redis at host:6379".

    With `over_after`, it also ends by itself once it has not been seen for that many seconds.
    """

    def __init__(self, what: str, over_after: float | None = None) -> None:
        self._what = what
        self._over_after = over_after
        self._since: float | None = None
        self._last_seen = 0.0
        self._timer = Timer(self._end_when_quiet)

    @property
    def ongoing(self) -> bool:
        return self._since is not None

    def began(self, cause: str) -> None:
        """Call it each time that the problem shows. Only the first is logged."""
        self._last_seen = clock.monotonic()
        if self._since is None:
            self._since = self._last_seen
            log.warning("%s began: %s", self._what, cause)
            self._end_when_quiet()

    def ended(self) -> None:
        if self._since is not None:
            log.info("%s is over after %.1f s", self._what, clock.monotonic() - self._since)
            self.forget()

    def forget(self) -> None:
        """Stop following it, without claiming that it is over."""
        self._timer.cancel()
        self._since = None

    def _end_when_quiet(self) -> None:
        if self._over_after is None:
            return
        if (left := self._last_seen + self._over_after - clock.monotonic()) <= 0:
            self.ended()
        else:
            self._timer.fire_within(left)
