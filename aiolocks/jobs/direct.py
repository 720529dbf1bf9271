"""A decorated function that is called directly takes the job's leases, and waits in place."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import inf
from typing import Any

from .. import clock
from ..errors import LockBusy, RetryAfter
from ..leases.acquire import Acquisition, Standing
from ..leases.hold import Hold, release
from ..leases.rates import pause_all, spend
from ..leases.request import Request
from ..leases.scope import (
    TaskScope,
    current_scope,
    leave,
    refuse_reentry,
    running_task,
    task_of_this_thread,
)
from ..leases.threads import Errand, run_errand
from ..store.store import JobRef
from .admission import in_thread_scope
from .declaration import Declaration
from .demands import gather_requests
from .job import Applied, render
from .rule import Arguments, Drop
from .skipping import skip
from .stamp import Keys, new_id


class DirectCall:
    def __init__(
        self, declaration: Declaration, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._space = declaration.space
        self._name = name = declaration.function.__name__
        self._call = args, kwargs
        self._standing = Standing()
        self._began, self._waited = clock.monotonic(), 0.0  # in tries before this one
        self._requests = {}
        if rules := [rule for rule in declaration.own_rules if rule.applies_to_direct_calls]:
            parameters = declaration.parameters
            values = parameters.bind(args, kwargs)
            arguments = Arguments(declaration.name, values, parameters, (), clock.time())
            applied = [Applied(r, Keys(r.kind, render(r, arguments), [])) for r in rules]
            ref = JobRef(id=new_id(), name=name)
            self._requests = gather_requests(self._space, applied, lambda: arguments, ref)

    async def run(self, body: Callable[[], Any]) -> Any:
        if not self._requests:
            return await body()
        task, outer = running_task(), current_scope()
        self._refuse_reentry(task)
        while True:
            scope = TaskScope(await self._win(), task, outer, None)
            try:
                outcome = await body()
            except BaseException as error:
                await leave(scope, error)
                if not (isinstance(error, RetryAfter) and await self._pause(error)):
                    raise
            else:
                await leave(scope, None)
                return outcome

    def run_sync(self, body: Callable[[], Any]) -> Any:
        if not self._requests:
            return body()
        self._refuse_reentry(threading.current_thread())
        self._refuse_reentry(task_of_this_thread())
        while True:
            # Leaving the `with` of a plain lock is one step, which no interrupt can skip.
            with (inside := threading.Lock()):
                errand = Errand(self._win, release, inside.locked)
                holds = errand.start()
                try:
                    outcome = in_thread_scope(holds, body, inside.locked)
                except BaseException as error:
                    errand.finish(ignore_errors=True)
                    pause = partial(self._pause, error) if isinstance(error, RetryAfter) else None
                    if pause is not None and run_errand(pause, inside.locked):
                        continue
                    raise
                errand.finish()
            for hold in holds:
                if hold.loss is not None:
                    raise hold.error()
            return outcome

    def _refuse_reentry(self, owner: object) -> None:
        for request in self._requests:
            if request.is_lease:
                refuse_reentry(current_scope(), self._space, request.key, owner)

    async def _win(self) -> Sequence[Hold]:
        """The leases. Any rates have been charged."""
        acquisition = Acquisition(self._space, list(self._requests), self._standing)
        try:
            holds = await acquisition.win(self._time_left)
        except LockBusy:
            blocked = acquisition.blocked
            if self._requests[blocked.request].on_busy != "skip":
                raise
            drop = Drop(blocked.request.key, "busy", blocked.busy.holder or blocked.busy.held_by)
            raise skip(self._space, drop, self._name, None, *self._call) from None
        spend(holds, late=len(holds) > 1)
        self._standing.ticket = self._standing.ticket or str(holds[0].fence)
        return [hold for hold in holds if hold.request.is_lease]

    async def _pause(self, error: RetryAfter) -> bool:
        """Whether the call is to wait for its rates and run again."""
        paused = await pause_all(self._space, self._requests, error.seconds)
        self._waited = clock.monotonic() - self._began
        return paused and all(self._time_left(each) > 0 for each in self._requests)

    def _time_left(self, request: Request) -> float:
        max_wait = self._requests[request].max_wait
        return inf if max_wait is None else max_wait - self._waited
