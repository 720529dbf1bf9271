"""`hold_dispatches`: keeping dispatches back until a transaction has committed."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar

import anyio

Send = Callable[[], Awaitable[object]]

held_dispatches: ContextVar[Held | None] = ContextVar("aiolocks_held", default=None)


class Held:
    def __init__(self, outer: Held | None) -> None:
        self.outer = outer
        self.open = True
        self.sends: list[Send] = []


def holding() -> Held | None:
    """The innermost block that is still open. A task can outlive the one that it started in."""
    held = held_dispatches.get()
    while held is not None and not held.open:
        held = held.outer
    return held


@asynccontextmanager
async def hold_dispatches() -> AsyncIterator[None]:
    held = Held(holding())
    held_dispatches.set(held)
    try:
        yield
    finally:
        held.open = False
        held_dispatches.set(held.outer)
    if (outer := holding()) is not None:
        outer.sends += held.sends
    elif held.sends:
        await _send_despite_cancellation(held.sends)


async def _send_despite_cancellation(sends: list[Send]) -> None:
    # The transaction has committed, so a client that hangs up now must not cost us its jobs.
    sending = asyncio.create_task(_send_all(sends))
    try:
        await asyncio.shield(sending)
    except asyncio.CancelledError:
        with anyio.CancelScope(shield=True):
            await asyncio.wait([sending])
        raise


async def _send_all(sends: list[Send]) -> None:
    failures = []
    for send in sends:  # one at a time, to keep their order in the queue
        try:
            await send()
        except Exception as error:
            failures.append(error)
    if failures:
        raise ExceptionGroup(f"{len(failures)} of {len(sends)} held dispatches failed", failures)
