"""How a decorated function learns that a worker has already applied its rules for it."""

import inspect
import threading
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar

from ..errors import LockLost, RetryAfter
from ..leases.hold import Hold
from ..leases.scope import TaskScope, ThreadScope, current_scope, running_task
from ..leases.space import after_fork
from .declaration import Declaration
from .rule import Permit

Inside = tuple[tuple["Admission", Declaration], ...]

admitted: ContextVar[Admission | None] = ContextVar("aiolocks_admitted", default=None)
after_fork(lambda: admitted.set(None))

# The wrappers that the running code is inside. Tasks that a body starts keep this, so that they
# are not covered even after the body has returned.
_inside: ContextVar[Inside] = ContextVar("aiolocks_inside", default=())


class Admission:
    """It covers one call of the function at a time. A call from inside that is a direct one."""

    def __init__(
        self,
        declaration: Declaration | None,
        permits: Sequence[Permit] = (),
        on_start: Callable[[], None] = lambda: None,
        retry_error: Callable[[], Exception] | None = None,
    ) -> None:
        """`retry_error` makes what is raised in place of the body's RetryAfter."""
        self.permits = permits
        self.on_start = on_start
        self.retry_after: float | None = None
        self._retry_error = retry_error
        self.leases: Sequence[Hold] = ()  # whose loss stops the body
        self.open = True  # until the pick-up ends
        self.in_child = False  # the body runs in a process pool
        self.in_thread = threading.Lock()  # held while a sync body runs
        self._unused = list(declaration.layers) if declaration else []

    def covers(self, layer: Declaration) -> bool:
        # A thread that the worker has given up on may still be between two of the job's wrappers.
        usable = self.open or self.in_thread.locked()
        return usable and layer in self._unused and (self, layer) not in _inside.get()

    async def run[T](self, layer: Declaration, guards: bool, body: Callable[[], Awaitable[T]]) -> T:
        leases, outside = self._use(layer, guards)
        scope = TaskScope(leases, running_task(), current_scope(), None) if leases else None
        error = None
        try:
            return await body()
        except BaseException as caught:
            error = caught
            self._note_retry(caught)
            raise
        finally:
            self._unused.append(layer)
            _inside.set(outside)
            if scope is not None:
                scope.close()
                # Even if the body swallowed the cancellation.
                if scope.was_stopped(error) and (lost := scope.lost) is not None:
                    raise lost.error() from None

    def run_sync[T](self, layer: Declaration, guards: bool, body: Callable[[], T]) -> T:
        outermost = not any(admission is self for admission, _ in _inside.get())
        with self.in_thread if outermost else nullcontext():
            leases, outside = self._use(layer, guards)
            try:
                if outermost and not self.open:
                    raise LockLost("the job had ended before its body got a thread")
                return in_thread_scope(leases, body, lambda: True) if leases else body()
            except RetryAfter as error:
                self._note_retry(error)
                raise
            finally:
                self._unused.append(layer)
                _inside.set(outside)

    def _note_retry(self, error: BaseException) -> None:
        if isinstance(error, RetryAfter) and self._retry_error is not None:
            self.retry_after = error.seconds
            raise self._retry_error() from None

    def _use(self, layer: Declaration, guards: bool) -> tuple[Sequence[Hold], Inside]:
        leases = self.leases if guards else ()
        for hold in leases:
            if hold.lost:
                raise hold.error()
        self._unused.remove(layer)
        self.on_start()
        outside = _inside.get()
        _inside.set((*(each for each in outside if each[0] is self), (self, layer)))
        return leases, outside


def in_thread_scope[T](
    holds: Sequence[Hold], body: Callable[[], T], inside: Callable[[], bool]
) -> T:
    scope = ThreadScope(holds, inside)
    try:
        outcome = body()
    finally:
        scope.close()
    if inspect.iscoroutine(outcome):
        outcome.close()
        raise TypeError(
            f"{outcome.__qualname__} would run after its lock is released, because a plain "
            "function wraps it: put without_overlapping next to the async function"
        )
    return outcome
