"""Delivers events, so that nothing a listener does can reach a lock or a job."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from inspect import isawaitable
from typing import Any, get_args

from . import options
from .event_log import EventLog
from .events import Event, EventName

log = logging.getLogger("aiolocks")

Listener = Callable[[Any], object]

LISTENER_TIMEOUT = 60.0

_NAMES: tuple[str, ...] = get_args(EventName)


class Listeners:
    def __init__(self) -> None:
        # Tuples, so that a listener may remove itself while it runs.
        self.by_name: dict[str, tuple[Listener, ...]] = dict.fromkeys(_NAMES, ())
        self._tasks: set[asyncio.Task[None]] = set()
        self._event_log = EventLog()
        for name in ("skipped", "lost", "overtaken", "deferred"):
            self.add(name, self._event_log)

    @staticmethod
    def names(name: str) -> tuple[str, ...]:
        return _NAMES if options.choice("event", name, *_NAMES, "*") == "*" else (name,)

    def add(self, name: str, listener: Listener) -> None:
        if not callable(listener):
            raise TypeError(f"listener must be callable, not {listener!r}")
        for each in self.names(name):
            self.by_name[each] += (listener,)

    def remove(self, name: str, listener: Listener) -> None:
        for each in self.names(name):
            self.by_name[each] = tuple(other for other in self.by_name[each] if other != listener)

    def emit(self, event: Event) -> None:
        for listener in self.by_name[event.name]:
            try:
                outcome = listener(event)
            except Exception, asyncio.CancelledError:
                log.exception("listener %r failed on %r", listener, event)
                continue
            if outcome is not None and isawaitable(outcome):
                task = asyncio.create_task(_finish(listener, event, outcome))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)

    async def drain(self, timeout: float) -> None:
        """Give this loop's async listeners a moment to finish, and then stop them."""
        self._event_log.flush()
        loop, current = asyncio.get_running_loop(), asyncio.current_task()
        if tasks := [t for t in list(self._tasks) if t.get_loop() is loop and t is not current]:
            _, hanging = await asyncio.wait(tasks, timeout=timeout)
            for task in hanging:
                task.cancel()
            await asyncio.wait(tasks, timeout=timeout)


async def _finish(listener: Listener, event: Event, outcome: Awaitable[object]) -> None:
    try:
        async with asyncio.timeout(LISTENER_TIMEOUT):
            await outcome
    except Exception:
        log.exception("listener %r failed on %r", listener, event)
