"""What users hold: a lease."""

import asyncio
from collections.abc import Awaitable, Coroutine
from types import TracebackType
from typing import Any, Self

from .. import clock, options
from ..errors import LockError
from ..options import Duration
from ..store.store import result
from .acquire import Acquisition, at_most
from .hold import Hold
from .request import Request
from .scope import (
    TaskScope,
    current_scope,
    leave,
    refuse_reentry,
    running_task,
)
from .space import LockSpace


class Lease:
    """One acquisition of a lock. As an `async with` block, it is renewed and then released."""

    __slots__ = ("_hold", "_maker", "_scope")

    def __init__(self, hold: Hold, maker: asyncio.Task[Any] | None = None) -> None:
        self._hold = hold
        self._maker = maker

    @property
    def key(self) -> str:
        return self._hold.key

    @property
    def token(self) -> str:
        """Names this acquisition, for `Locks.restore`."""
        return self._hold.token

    @property
    def fence(self) -> int:
        """Higher than that of every earlier holder of the key."""
        return self._hold.fence

    @property
    def lost(self) -> bool:
        """True once the lease is known to be gone, or has run out by this process's clock."""
        return self._hold.lost

    async def extend(self, ttl: Duration) -> None:
        """Set the time left. Raises LockLost if the lease is gone."""
        await self._where_it_is_kept(self._renew(options.seconds("ttl", ttl), exactly=True))

    async def release(self) -> bool:
        """Give the lock back, and say whether Redis has freed it and it was still held."""
        return await self._where_it_is_kept(self._hold.release())

    async def __aenter__(self) -> Self:
        hold, task = self._hold, running_task()
        outer = current_scope()
        refuse_reentry(outer, hold.space, hold.key, task)
        if hold.on_loss is not None:
            raise RuntimeError(f"the lease on {hold.key!r} is already in an `async with` block")
        sent = clock.monotonic()
        try:
            await self._renew(hold.request.ttl, exactly=False)
        except asyncio.CancelledError:
            hold.let_go()
            raise
        hold.stop_renewing()
        hold.keep_alive(hold.space.loop_state(), sent)
        self._scope = TaskScope([hold], task, outer, self._maker)
        return self

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await leave(self._scope, error)

    def __repr__(self) -> str:
        return f"<Lease key={self.key!r} fence={self.fence} lost={self.lost}>"

    def _where_it_is_kept[T](self, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
        # Sync code reaches a lease through an event loop of its own.
        loop = renewal.loop_state.store.loop if (renewal := self._hold.renewal) else None
        if loop is None or loop is asyncio.get_running_loop():
            return work
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))

    async def _renew(self, ttl: float, exactly: bool) -> None:
        hold = self._hold
        if hold.ended or hold.loss or not await result(hold.renew(ttl, exactly), hold.key):
            raise hold.error()


async def acquire(space: LockSpace, request: Request, wait: float | None) -> Lease:
    refuse_reentry(current_scope(), space, request.key, running_task(), wait)
    (hold,) = await Acquisition(space, [request]).win(at_most(wait))
    return Lease(hold, running_task())


def current_lease(key: str | None = None) -> Lease:
    """The lease on `key` that the running job or block holds, or else the innermost one.

    Raises LockError if there is none, or if there are several and no key says which.
    """
    scope = current_scope()
    while scope is not None:
        held = [hold for hold in scope.holds if not (hold.request.former or hold.ended)]
        if key is None:
            held = [hold for hold in held if not hold.request.implied] or held
        if key is None and len(held) > 1:
            keys = ", ".join(repr(hold.key) for hold in held)
            raise LockError(f"several locks are held here ({keys}): write current_lease(key)")
        for hold in held if scope.is_open else ():
            if key is None or key in (hold.key, hold.request.alias):
                return Lease(hold)
        scope = scope.outer
    which = "" if key is None else f" on {key!r}"
    raise LockError(
        f"no lease{which} is held here: use without_overlapping or `async with` a lock", key
    )
