"""The code that a lease covers: which leases it is inside, and stopping it when one is lost."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, cast

from ..errors import LockReentry
from .core import Core, after_fork
from .hold import Hold
from .runtime import briefly

innermost: "ContextVar[Scope | None]" = ContextVar("aiolocks_scope", default=None)
after_fork(lambda: innermost.set(None))


class Scope:
    """`owner` is the task or thread that runs the code. Tasks that it starts only inherit it."""

    __slots__ = ("_cancelled", "_cancelling", "_task", "hold", "outer", "owner")

    def __init__(self, hold: Hold, owner: object, outer: "Scope | None") -> None:
        self.hold = hold
        self.owner = owner
        self.outer = outer

    def stop_on_loss(self, task: "asyncio.Task[Any]") -> None:
        self._task = task
        self._cancelled = False
        self._cancelling = task.cancelling()
        self.hold.on_loss = self._cancel

    def was_stopped(self, error: BaseException | None) -> bool:
        """End `stop_on_loss`. True if the code ended by our cancellation and nobody else's."""
        self.hold.on_loss = None
        if not self._cancelled:
            return False
        alone = self._task.uncancel() <= self._cancelling
        return alone and (error is None or isinstance(error, asyncio.CancelledError))

    def close(self) -> None:
        if innermost.get() is self:
            innermost.set(self.outer)

    def _cancel(self) -> None:
        self._cancelled = self._task.cancel(f"lost the lock {self.hold.key!r}")


def current_scope() -> Scope | None:
    scope = innermost.get()
    while scope is not None and scope.hold.ended:
        scope = scope.outer
    return scope


def refuse_reentry(
    scope: Scope | None, core: Core, key: str, owner: object, wait: float | None = None
) -> None:
    """Another Locks on the same server counts as a rival, unless waiting for it could never end."""
    while scope is not None:
        hold = scope.hold
        ours = hold.key == key and scope.owner is owner and not hold.ended
        if ours and (hold.core is core or (wait is None and hold.core.identity == core.identity)):
            holder = f"this task (fence {hold.fence})"
            message = f"the lock {key!r} is already held by {holder}, which would wait for itself"
            raise LockReentry(message, key, holder)
        scope = scope.outer


# Every caller is a coroutine, so there always is one.
running_task = cast("Callable[[], asyncio.Task[Any]]", asyncio.current_task)


def enter(hold: Hold, task: "asyncio.Task[Any]", outer: Scope | None) -> Scope:
    """Put the task under the lease."""
    scope = Scope(hold, task, outer)
    scope.stop_on_loss(task)
    innermost.set(scope)
    return scope


async def leave(scope: Scope, error: BaseException | None) -> None:
    """End an `async with` block: release, and raise LockLost if the lease did not last."""
    hold = scope.hold
    stopped = scope.was_stopped(error)
    scope.close()
    if hold.ended:
        pass
    elif error is None or isinstance(error, Exception):
        await hold.release()
    elif isinstance(error, GeneratorExit):  # there may be no loop left to wait on
        with suppress(RuntimeError):
            hold.let_go()
            hold.settle(None)
    else:
        answer = hold.let_go()
        try:
            await briefly(answer)
        finally:
            hold.settle_by(answer)
    if hold.loss is not None and (error is None or stopped):
        raise hold.error() from None
