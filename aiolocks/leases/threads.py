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
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from ..errors import LockUnavailable
from ..timer import Timer

T = TypeVar("T")

LOOK_EVERY = 0.05

_loops: dict[int, asyncio.AbstractEventLoop] = {}  # by pid, since a fork has none of the threads
_tasks: set["asyncio.Task[None]"] = set()


def background_loop() -> asyncio.AbstractEventLoop:
    pid = os.getpid()
    if pid not in _loops:
        # Known only once its thread runs, or an interrupt could leave a loop that nobody runs.
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, name="aiolocks", daemon=True).start()
        if _loops.setdefault(pid, loop) is not loop:  # another thread was first
            loop.call_soon_threadsafe(loop.stop)
    return _loops[pid]


def on_an_event_loop() -> bool:
    return asyncio._get_running_loop() is not None


class Errand(Generic[T]):
    """Gets something for a thread, and gives it back when the thread says so or has left.

    `wanted` tells whether the thread is still inside the code that uses it.
    """

    def __init__(
        self,
        get: Callable[[], Awaitable[T]],
        give_back: Callable[[T], Awaitable[object]],
        wanted: Callable[[], bool],
    ) -> None:
        self._get = get
        self._give_back = give_back
        self._wanted = wanted
        self._loop, self._pid = background_loop(), os.getpid()
        self._replies: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        self._timer = Timer(self._look)
        self._done = asyncio.Event()
        self._getting: asyncio.Task[None] | None = None

    def start(self) -> T:
        return self._ask(self._spawn)  # type: ignore[no-any-return]

    def finish(self, ignore_errors: bool = False) -> None:
        if self._pid == os.getpid():  # a forked child has no part in it, and no thread to ask
            with suppress(*[LockUnavailable] * ignore_errors):
                self._ask(self._done.set)

    def _ask(self, callback: Callable[[], object]) -> Any:
        self._loop.call_soon_threadsafe(callback, context=Context())
        value, error = self._replies.get()
        if error is not None:
            raise error
        return value

    def _spawn(self) -> None:
        if self._wanted():
            self._getting = task = self._loop.create_task(self._run())
            _tasks.add(task)
            task.add_done_callback(_tasks.discard)
            self._timer.fire_within(LOOK_EVERY)

    async def _run(self) -> None:
        try:
            value = await self._get()
            self._getting = None
            self._replies.put((value, None))
            await self._done.wait()
            await self._give_back(value)
            self._replies.put((None, None))
        except Exception as error:
            self._replies.put((None, error))
        finally:
            self._timer.cancel()

    def _look(self) -> None:
        if self._wanted():
            self._timer.fire_within(LOOK_EVERY)
        elif self._getting is not None:
            self._getting.cancel()
        else:
            self._done.set()


def run_errand(work: Callable[[], Awaitable[T]], wanted: Callable[[], bool]) -> T:
    """One with nothing to give back."""
    errand: Errand[T] = Errand(work, partial(asyncio.sleep, 0), wanted)
    value = errand.start()
    errand.finish()
    return value
