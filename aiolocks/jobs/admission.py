"""How a decorated function learns that a worker has already taken its lock for it."""

import inspect
import threading
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from contextvars import ContextVar
from typing import TypeVar

from ..errors import LockLost
from ..leases.hold import Hold
from ..leases.scope import TaskScope, ThreadScope, current_scope, running_task
from ..leases.space import after_fork
from .claim import Claim
from .rules import Job, Overlap, Unique

T = TypeVar("T")
Rule = Overlap | Unique

admitted: "ContextVar[Admission | None]" = ContextVar("aiolocks_admitted", default=None)
after_fork(lambda: admitted.set(None))

# Tasks that a body starts keep this, so that they are not covered even after the body has returned.
_inside: "ContextVar[tuple[tuple[Admission, Rule], ...]]" = ContextVar(
    "aiolocks_inside", default=()
)


class Admission:
    """It covers one call of the function at a time. A call from inside that is a direct one."""

    hold: Hold | None = None
    claim: Claim | None = None
    refusal: BaseException | None = None  # raised in place of the body
    open = True
    in_child = False  # the body runs in a process pool

    def __init__(self, overlap: Overlap | None, unique: Unique | None) -> None:
        self._unused: list[Rule | None] = [overlap, unique]
        self.in_thread = threading.Lock()

    def covers(self, rule: Rule) -> bool:
        inside = _inside.get()
        # A thread that the worker has given up on is still between the job's two decorators.
        usable = self.open or self.refusal is not None or self.in_thread.locked()
        return usable and rule in self._unused and (self, rule) not in inside

    def claim_to_hand_on(self, job: Job, key: str) -> Claim | None:
        """The running job's claim, if this dispatch is of the job itself."""
        claim = self.claim
        if claim is None or claim.ended or claim.rule.until != "finished":
            return None
        return claim if claim.rule is job.unique and claim.key == key else None

    async def run(self, rule: Rule, body: Callable[[], Awaitable[T]]) -> T:
        hold, outside = self._use(rule)
        scope = None if hold is None else TaskScope([hold], running_task(), current_scope(), None)
        error = None
        try:
            return await body()
        except BaseException as caught:
            error = caught
            raise
        finally:
            self._unused.append(rule)
            _inside.set(outside)
            if scope is not None:
                scope.close()
                if scope.was_stopped(error):  # even if the body swallowed the cancellation
                    raise scope.holds[0].error() from None

    def run_sync(self, rule: Rule, body: Callable[[], T]) -> T:
        outermost = not any(admission is self for admission, _ in _inside.get())
        with self.in_thread if outermost else nullcontext():
            hold, outside = self._use(rule)
            try:
                if outermost and not self.open:
                    raise LockLost("the job had ended before its body got a thread")
                return body() if hold is None else in_thread_scope(hold, body, lambda: True)
            finally:
                self._unused.append(rule)
                _inside.set(outside)

    def _use(self, rule: Rule) -> "tuple[Hold | None, tuple[tuple[Admission, Rule], ...]]":
        if self.refusal is not None:
            raise self.refusal
        hold = self.hold if isinstance(rule, Overlap) else None
        if hold is not None and hold.lost:
            raise hold.error()
        self._unused.remove(rule)
        outside = _inside.get()
        _inside.set((*(each for each in outside if each[0] is self), (self, rule)))
        return hold, outside


def in_thread_scope(hold: Hold, body: Callable[[], T], inside: Callable[[], bool]) -> T:
    scope = ThreadScope([hold], inside)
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
