"""How a decorated function learns that a worker has already taken its lock for it."""

import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from ..leases.core import after_fork
from ..leases.hold import Hold
from ..leases.scope import Scope, current_scope, enter, innermost, running_task
from .claim import Claim
from .rules import Job, Overlap, Unique

T = TypeVar("T")
Rule = Overlap | Unique

admitted: "ContextVar[Admission | None]" = ContextVar("aiolocks_admitted", default=None)
after_fork(lambda: admitted.set(None))


class Admission:
    """It covers one call of the function at a time. A call from inside that is a direct one."""

    hold: Hold | None = None
    claim: Claim | None = None
    refusal: BaseException | None = None  # raised in place of the body
    open = True
    ran_here = False

    def __init__(self, overlap: Overlap | None, unique: Unique | None) -> None:
        self._unused: list[Rule | None] = [overlap, unique]
        self.in_thread = threading.Lock()

    def covers(self, rule: Rule) -> bool:
        return (self.open or self.refusal is not None) and rule in self._unused

    def claim_to_hand_on(self, job: Job, key: str) -> Claim | None:
        """The running job's claim, if this dispatch is of the job itself."""
        claim = self.claim
        if claim is None or claim.ended or claim.rule.until != "finished":
            return None
        return claim if claim.rule is job.unique and claim.key == key else None

    async def run(self, rule: Rule, body: Callable[[], Awaitable[T]]) -> T:
        with self._using(rule) as hold:
            if hold is None:
                return await body()
            scope = enter(hold, running_task(), current_scope())
            try:
                outcome = await body()
            except BaseException as error:
                if scope.was_stopped(error):
                    raise hold.error() from None
                raise
            finally:
                scope.close()
            if scope.was_stopped(None):  # the body swallowed the cancellation
                raise hold.error()
            return outcome

    def run_sync(self, rule: Rule, body: Callable[[], T]) -> T:
        with self._using(rule) as hold:
            return body() if hold is None else in_thread_scope(hold, body)

    @contextmanager
    def _using(self, rule: Rule) -> Iterator[Hold | None]:
        if self.refusal is not None:
            raise self.refusal
        hold = self.hold if isinstance(rule, Overlap) else None
        if hold is not None and hold.lost:
            raise hold.error()
        self._unused.remove(rule)
        try:
            yield hold
        finally:
            self._unused.append(rule)


def in_thread_scope(hold: Hold, body: Callable[[], T]) -> T:
    """Nothing can stop a thread, so its scope only makes the lease known."""
    scope = Scope(hold, threading.current_thread(), current_scope())
    innermost.set(scope)
    try:
        return body()
    finally:
        scope.close()
