"""The library's time. Tests and the simulator replace it here, and nowhere else.

Write `clock.monotonic()`: a name that is imported from this module would miss the replacement.
The Lua reads its server's TIME, which in a server that runs in memory is `clock.time()`.

A limit on how long we wait for a socket, a thread or a user's hook is left to asyncio, since those
go no faster when a test moves this clock.
"""

import asyncio
import time as system
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from typing import Protocol


class Handle(Protocol):
    def cancel(self) -> None: ...


monotonic: Callable[[], float] = system.monotonic
time: Callable[[], float] = system.time
grain = 0.001  # a timer may fire this much too early


def call_later(seconds: float, callback: Callable[[], object]) -> Handle:
    # An empty context, or the timer would keep its caller's variables alive.
    return asyncio.get_running_loop().call_later(seconds, callback, context=Context())


def lull() -> float:
    """For how long it is certain that no process will die and no notice will be lost.

    Heartbeats and polls add this to their period, so that a virtual day need not play each of them.
    """
    return 0.0


async def sleep(seconds: float) -> None:
    over = asyncio.Event()
    timer = call_later(seconds, over.set)
    try:
        await over.wait()
    finally:
        timer.cancel()


@contextmanager
def replaced(**parts: object) -> Iterator[None]:
    """Use these in place of the names above, in the whole process."""
    before = {name: globals()[name] for name in parts}
    globals().update(parts)
    try:
        yield
    finally:
        globals().update(before)
