"""The code that a lease covers: which leases it is inside, and stopping it when one is lost."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, cast

from ..errors import LockReentry, LockUnavailable
from .hold import Hold, release
from .loop_state import briefly
from .space import LockSpace, after_fork

Task = asyncio.Task[Any]

innermost: ContextVar[Scope | None] = ContextVar("aiolocks_scope", default=None)
after_fork(lambda: innermost.set(None))


class Scope:
    """`owner` is the task or thread that runs the code. Tasks that it starts only inherit it."""

    __slots__ = ("holds", "outer", "owner")

    def __init__(self, holds: Sequence[Hold], owner: object, outer: Scope | None) -> None:
        self.holds = holds
        self.owner = owner
        self.outer = outer

    @property
    def is_open(self) -> bool:
        return not all(hold.ended for hold in self.holds)

    @property
    def lost(self) -> Hold | None:
        for hold in self.holds:
            if hold.loss is not None:
                return hold
        return None

    def close(self) -> None:
        if innermost.get() is self:
            innermost.set(self.outer)


class TaskScope(Scope):
    """A scope whose code is cancelled if the lease is lost."""

    __slots__ = ("_cancelled", "_tasks")

    def __init__(
        self, holds: Sequence[Hold], task: Task, outer: Scope | None, maker: Task | None
    ) -> None:
        """`maker` built the block. `gather` and `wait_for` enter a block in a task of their own,
        which then ends, and the code that the lease covers goes on in the maker."""
        self.holds, self.owner, self.outer = holds, task, outer
        self._tasks = [(task, task.cancelling())]  # with the cancellations that are not ours
        if maker is not None and maker is not task:
            self._tasks.append((maker, maker.cancelling()))
        self._cancelled: tuple[Task, int] | None = None
        for hold in holds:
            hold.on_loss = self._cancel
        innermost.set(self)

    def was_stopped(self, error: BaseException | None) -> bool:
        """Stop watching. True if the code ended by our cancellation and nobody else's."""
        for hold in self.holds:
            hold.on_loss = None
        if self._cancelled is None:
            return False
        task, cancelling = self._cancelled
        alone = task.uncancel() <= cancelling
        return alone and (error is None or isinstance(error, asyncio.CancelledError))

    def _cancel(self, lost: Hold) -> None:
        for task, cancelling in self._tasks:
            if self._cancelled is None and task.cancel(f"lost the lock {lost.key!r}"):
                self._cancelled = task, cancelling


class ThreadScope(Scope):
    """Nothing can stop a thread, so its scope only makes the lease known.

    `inside` tells whether the thread is still there, since an interrupt can keep it from closing.
    """

    __slots__ = ("_inside",)

    def __init__(self, holds: Sequence[Hold], inside: Callable[[], bool]) -> None:
        super().__init__(holds, threading.current_thread(), current_scope())
        self._inside = inside
        innermost.set(self)

    @property
    def is_open(self) -> bool:
        return super().is_open and self._inside()


def current_scope() -> Scope | None:
    scope = innermost.get()
    while scope is not None and not scope.is_open:
        scope = scope.outer
    return scope


def task_of_this_thread() -> Task | None:
    return asyncio.current_task() if asyncio._get_running_loop() else None


def refuse_reentry(
    scope: Scope | None, space: LockSpace, key: str, owner: object, wait: float | None = None
) -> None:
    """Another Locks on the same server counts as a rival, unless waiting for it could never end."""
    while scope is not None:
        for hold in scope.holds if scope.owner is owner and scope.is_open else ():
            same = hold.space is space or (wait is None and hold.space.identity == space.identity)
            if hold.key == key and same and not hold.ended:
                holder = f"this task (fence {hold.fence})"
                message = f"{key!r} is already held by {holder}, which would wait for itself"
                raise LockReentry(f"the lock {message}", key, holder)
        scope = scope.outer


# Every caller is a coroutine, so there always is one.
running_task = cast("Callable[[], asyncio.Task[Any]]", asyncio.current_task)


async def leave(scope: TaskScope, error: BaseException | None) -> None:
    """End an `async with` block: release, and raise LockLost if the lease did not last."""
    holds, stopped = scope.holds, scope.was_stopped(error)
    scope.close()
    if error is None:
        await release(holds)
    elif isinstance(error, Exception):
        with suppress(LockUnavailable):  # the block's own error goes first
            await release(holds)
    else:
        with suppress(RuntimeError):  # a generator may be closed when no event loop is left
            leaving = [(hold, hold.let_go()) for hold in holds if not hold.ended]
            try:
                if leaving and not isinstance(error, GeneratorExit):
                    await briefly(asyncio.gather(*[answer for _, answer in leaving]))
            finally:
                for hold, answer in leaving:
                    hold.settle(answer)
    if (lost := scope.lost) is not None and (error is None or stopped):
        raise lost.error() from None
