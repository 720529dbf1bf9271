"""A decorated function that is called directly takes the same lock, and waits in place."""

import asyncio
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import LockBusy
from ..leases.core import Core
from ..leases.hold import Hold
from ..leases.scope import current_scope, enter, leave, refuse_reentry, running_task
from ..leases.waiter import Waiter
from ..store.store import JobRef
from .admission import in_thread_scope
from .rules import Overlap
from .skipping import skip
from .threads import block_on


@dataclass(slots=True)
class DirectCall:
    core: Core
    rule: Overlap
    name: str
    key: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    async def run(self, body: Callable[[], Any]) -> Any:
        task, outer = running_task(), current_scope()
        refuse_reentry(outer, self.core, self.key, task)
        scope = enter(await self._win(), task, outer)
        try:
            outcome = await body()
        except BaseException as error:
            await leave(scope, error)
            raise
        await leave(scope, None)
        return outcome

    def run_sync(self, body: Callable[[], Any]) -> Any:
        for owner in (threading.current_thread(), _task_of_this_thread()):
            refuse_reentry(current_scope(), self.core, self.key, owner)
        hold = block_on(self._win())
        try:
            outcome = in_thread_scope(hold, body)
        finally:
            block_on(hold.release())
        if hold.loss is not None:
            raise hold.error()
        return outcome

    async def _win(self) -> Hold:
        core, rule, key, runtime = self.core, self.rule, self.key, self.core.runtime()
        shard, ref = core.layout.shard(key), JobRef(name=self.name)
        waiter = Waiter(core, runtime, shard, key, rule.ttl or core.ttl, rule.limit, ref)
        try:
            hold = await waiter.win(0 if rule.on_busy == "skip" else rule.max_wait)
        except LockBusy:
            if rule.on_busy != "skip":
                raise
            holder = waiter.place.holder or waiter.place.held_by
            raise skip(core, self.name, None, key, "busy", holder, self.args, self.kwargs) from None
        hold.keep(runtime, rule.max_hold)
        hold.announce(hold.since - waiter.began)
        return hold


def _task_of_this_thread() -> "asyncio.Task[Any] | None":
    try:
        return asyncio.current_task()
    except RuntimeError:
        return None
