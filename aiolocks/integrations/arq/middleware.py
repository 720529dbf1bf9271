"""The worker's side. ARQ has no middleware, so the settings get a hook that finds the worker."""

import pickle
from collections.abc import Mapping
from typing import Any, cast

from ...locks import Locks, space_of
from . import internals
from .functions import entry, jobs_among
from .hooks import WorkerHooks
from .internals import RunningWorker


class LockMiddleware:
    """Decorates a settings class, or takes a dict of `Worker` arguments and returns a new one."""

    def __init__(self, locks: Locks) -> None:
        space_of(locks)
        self._locks = locks

    def __call__[S: type | Mapping[str, Any]](self, settings: S) -> S:
        internals.check()
        # ARQ reads a class's own attributes only.
        given = dict(settings if isinstance(settings, Mapping) else vars(settings))
        if isinstance(getattr(given.get("on_startup"), "__self__", None), _Finder):
            raise TypeError("these settings have LockMiddleware already")
        finder = _Finder(self._locks, given)
        changes = {"on_startup": finder.on_startup, "job_deserializer": finder.deserialize}
        if isinstance(settings, Mapping):
            return cast(S, {**given, **changes})
        for name, value in changes.items():
            setattr(settings, name, value)
        return settings


class _Finder:
    """Puts our hooks on the worker as it starts, or at its first job if `on_startup` is gone."""

    def __init__(self, locks: Locks, given: dict[str, Any]) -> None:
        self._locks = locks
        self._on_startup = given.get("on_startup")
        self._loads = given.get("job_deserializer") or pickle.loads
        listed = [*(given.get("functions") or ()), *(given.get("cron_jobs") or ())]
        self._entries = [entry(each) for each in listed]
        jobs_among(space_of(locks), self._entries)  # so that a mistake fails at import

    async def on_startup(self, ctx: dict[Any, Any]) -> None:
        hooks = self._attach("main")
        if self._on_startup is not None:
            await self._on_startup(ctx)
        if hooks is not None:
            hooks.serve()

    def deserialize(self, data: bytes) -> Any:
        if (hooks := self._attach("run_job")) is None:
            return self._loads(data)
        hooks.serve()
        return hooks.deserialize(data)

    def _attach(self, caller: str) -> WorkerHooks | None:
        if (worker := RunningWorker.without_hooks(caller)) is None:
            return None
        if worker.deserializer == self.deserialize:
            worker.deserializer = self._loads
        if worker.pool.job_deserializer == self.deserialize:
            worker.pool.job_deserializer = self._loads
        hooks = WorkerHooks(self._locks, worker, self._entries)
        hooks.prepare()
        return hooks
