"""A decorated function that is called directly takes the same lock, and waits in place."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import LockBusy
from ..leases.acquire import Acquisition
from ..leases.hold import Hold
from ..leases.request import Request
from ..leases.scope import (
    TaskScope,
    current_scope,
    leave,
    refuse_reentry,
    running_task,
    task_of_this_thread,
)
from ..leases.space import LockSpace
from ..leases.threads import Errand
from ..store.store import JobRef
from .admission import in_thread_scope
from .rules import Overlap
from .skipping import skip


@dataclass(slots=True)
class DirectCall:
    space: LockSpace
    rule: Overlap
    name: str
    key: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    async def run(self, body: Callable[[], Any]) -> Any:
        task, outer = running_task(), current_scope()
        refuse_reentry(outer, self.space, self.key, task)
        scope = TaskScope([await self._win()], task, outer, None)
        try:
            outcome = await body()
        except BaseException as error:
            await leave(scope, error)
            raise
        await leave(scope, None)
        return outcome

    def run_sync(self, body: Callable[[], Any]) -> Any:
        for owner in (threading.current_thread(), task_of_this_thread()):
            refuse_reentry(current_scope(), self.space, self.key, owner)
        # Leaving the `with` of a plain lock is one step, which no interrupt can skip.
        with (inside := threading.Lock()):
            errand = Errand(self._win, Hold.release, inside.locked)
            hold = errand.start()
            try:
                outcome = in_thread_scope(hold, body, inside.locked)
            finally:
                errand.finish()
        if hold.loss is not None:
            raise hold.error()
        return outcome

    async def _win(self) -> Hold:
        space, rule, key = self.space, self.rule, self.key
        wait = 0 if rule.on_busy == "skip" else rule.max_wait
        terms = (
            rule.ttl or space.ttl,
            rule.limit,
            wait != 0,
            rule.max_hold,
            JobRef(name=self.name),
        )
        acquisition = Acquisition(space, [Request(key, space.layout.shard(key), *terms)])
        try:
            return (await acquisition.win(wait))[0]
        except LockBusy as error:
            if rule.on_busy != "skip":
                raise
            holder = error.holder or ""
            raise skip(
                space, self.name, None, key, "busy", holder, self.args, self.kwargs
            ) from None
