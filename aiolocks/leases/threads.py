"""Leases for sync code. An event loop of our own waits for them and renews them.

A signal handler can raise in the caller's thread between any two instructions. So that thread owns
nothing: it only sends messages, by calls that are atomic, and the loop notices if it has gone.
"""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from queue import SimpleQueue
from typing import Any

from .. import clock
from ..errors import LockUnavailable
from ..timer import Timer

LOOK_EVERY = 0.05


class _Background:
    """The loop, and the errands that are under way on it. One timer looks at them all."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._looks: dict[asyncio.Task[None], Callable[[], None]] = {}
        self._timer = Timer(self._look)

    def watch(self, task: asyncio.Task[None], look: Callable[[], None]) -> None:
        self._looks[task] = look
        task.add_done_callback(self._looks.pop)
        self._timer.fire_within(LOOK_EVERY)

    def _look(self) -> None:
        if self._looks:
            self._timer.fire_within(LOOK_EVERY + clock.lull())
        for look in self._looks.values():
            look()


_backgrounds: dict[int, _Background] = {}  # by pid, since a fork has none of the threads


def _background() -> _Background:
    pid = os.getpid()
    if pid not in _backgrounds:
        # Known only once its thread runs, or an interrupt could leave a loop that nobody runs.
        new = _Background()
        threading.Thread(target=new.loop.run_forever, name="aiolocks", daemon=True).start()
        if _backgrounds.setdefault(pid, new) is not new:  # another thread was first
            new.loop.call_soon_threadsafe(new.loop.stop)
    return _backgrounds[pid]


def background_loop() -> asyncio.AbstractEventLoop:
    return _background().loop


def on_an_event_loop() -> bool:
    return asyncio._get_running_loop() is not None


class Errand[T]:
    """Gets something for a thread, and gives it back when the thread says so or has left.

    `wanted` tells whether the thread is still inside the code that uses it. With nothing to
    give back, it is over when `start` returns.
    """

    def __init__(
        self,
        get: Callable[[], Awaitable[T]],
        give_back: Callable[[T], Awaitable[object]] | None,
        wanted: Callable[[], bool],
    ) -> None:
        self._get = get
        self._give_back = give_back
        self._wanted = wanted
        self._background, self._pid = _background(), os.getpid()
        self._replies: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        self._done = asyncio.Event()
        self._getting: asyncio.Task[None] | None = None

    def start(self) -> T:
        return self._ask(self._spawn)  # type: ignore[no-any-return]

    def finish(self, ignore_errors: bool = False) -> None:
        if self._pid == os.getpid():  # a forked child has no part in it, and no thread to ask
            with suppress(*[LockUnavailable] * ignore_errors):
                self._ask(self._done.set)

    def _ask(self, callback: Callable[[], object]) -> Any:
        self._background.loop.call_soon_threadsafe(callback, context=Context())
        value, error = self._replies.get()
        if error is not None:
            raise error
        return value

    def _spawn(self) -> None:
        if self._wanted():
            self._getting = self._background.loop.create_task(self._run())
            self._background.watch(self._getting, self._look)

    async def _run(self) -> None:
        try:
            value = await self._get()
            self._getting = None
            self._replies.put((value, None))
            if self._give_back is not None:
                await self._done.wait()
                await self._give_back(value)
                self._replies.put((None, None))
        except Exception as error:
            self._replies.put((None, error))

    def _look(self) -> None:
        if self._wanted():
            return
        if self._getting is not None:
            self._getting.cancel()
            self._getting = None  # a second cancellation could cut its clean-up short
        else:
            self._done.set()


def run_errand[T](work: Callable[[], Awaitable[T]], wanted: Callable[[], bool]) -> T:
    """One with nothing to give back."""
    return Errand(work, None, wanted).start()
