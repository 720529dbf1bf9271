"""The worker's side. ARQ has no middleware, so this rewrites the worker's settings."""

import logging
import pickle
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import replace
from functools import wraps
from typing import Any, TypeVar, cast

from arq.cron import CronJob
from arq.worker import Function

from ...errors import JobSkipped, LockError
from ...jobs.callers import ARQ_MIDDLEWARE_MARK
from ...jobs.rules import rules_of
from ...locks import Locks, space_of
from .dispatcher import Dispatcher
from .functions import STAMP, entry, jobs_among
from .pickup import Pickup, Station, current_pickup
from .queue import Queues
from .waker import Waker
from .worker import Slots, calling_worker, setting

S = TypeVar("S", bound="type | Mapping[str, Any]")

_WRAPPED = "__aiolocks_entry__"

current_station: ContextVar[Station | None] = ContextVar("aiolocks_station", default=None)


class LockMiddleware:
    """Decorates a settings class, or takes a dict of `Worker` arguments and returns a new one."""

    def __init__(self, locks: Locks) -> None:
        space_of(locks)
        self._locks = locks

    def __call__(self, settings: S) -> S:
        # ARQ reads a class's own attributes only.
        given = dict(settings if isinstance(settings, Mapping) else vars(settings))
        if isinstance(getattr(given.get("on_startup"), "__self__", None), _Hooks):
            raise TypeError("these settings have LockMiddleware already")
        changes = _Hooks(self._locks, given).changes
        if isinstance(settings, Mapping):
            return cast(S, {**given, **changes})
        for name, value in changes.items():
            setattr(settings, name, value)
        return settings


class _Hooks:
    def __init__(self, locks: Locks, given: dict[str, Any]) -> None:
        self._locks = locks
        self._given = given
        functions = [_wrap(entry(each)) for each in given.get("functions") or ()]
        self._cron_jobs = [_wrap(each) for each in given.get("cron_jobs") or ()]
        self._entries = [*functions, *self._cron_jobs]
        if not self._entries:
            raise ValueError("the settings have no functions or cron_jobs of their own")
        self._jobs = jobs_among(space_of(locks), self._entries)
        self._dumps = given.get("job_serializer") or pickle.dumps
        self._loads = given.get("job_deserializer") or pickle.loads
        self.changes = {
            "functions": functions,
            "cron_jobs": self._cron_jobs,
            "job_serializer": self.serialize,
            "job_deserializer": self.deserialize,
            "on_startup": self.on_startup,
            "on_shutdown": self.on_shutdown,
            "on_job_start": self.on_job_start,
            "on_job_end": self.on_job_end,
        }
        if not given.get("retry_jobs", True):
            self.changes["retry_jobs"] = _OnlyWhenBlocked()

    def serialize(self, data: dict[str, Any]) -> bytes:
        try:
            return self._dumps(data)
        except Exception:
            if not isinstance(data.get("r"), JobSkipped):
                raise
            return self._dumps({**data, "r": str(data["r"])})  # still a failure, but it says why

    def deserialize(self, data: bytes) -> Any:
        """The only place where ARQ shows a job's name and arguments before it runs the job."""
        payload = self._loads(data)
        if (station := current_station.get()) is not None:
            current_station.set(None)  # the job's own code may read other jobs
            job = self._jobs.get(payload["f"])
            current_pickup.set(Pickup(station, job, payload) if job else None)
        return payload

    async def on_startup(self, ctx: dict[Any, Any]) -> None:
        worker, pool, given = calling_worker(), ctx["redis"], self._given
        self._check_serializers(setting(worker, self.changes, "job_deserializer"))
        retries = bool(setting(worker, given, "retry_jobs"))
        if worker is not None and not retries:
            worker.retry_jobs = cast(bool, _OnlyWhenBlocked())
        queue, queues = (
            setting(worker, given, "queue_name") or pool.default_queue_name,
            Queues(pool),
        )
        max_tries = setting(worker, given, "max_tries")
        ctx["redis"] = Dispatcher(pool, self._locks, functions=self._entries)
        if pool.job_deserializer == self.deserialize:
            ctx["redis"].job_deserializer = self._loads
        await self._call_given("on_startup", ctx)
        logging.getLogger("arq.worker").addFilter(_is_not_a_skip)
        ctx[ARQ_MIDDLEWARE_MARK] = station = Station(
            queue=queue,
            queues=queues,
            waker=Waker(space_of(self._locks).loop_state(), queues, queue, Slots(worker)),
            serialize=self._dumps,
            max_tries={each.name: each.max_tries or max_tries for each in self._entries},
            cron_jobs=frozenset(each.name for each in self._cron_jobs),
            retries=retries,
            can_abort=setting(worker, given, "allow_abort_jobs"),
            expires_extra_ms=setting(worker, given, "expires_extra_ms"),
        )
        # Every pick-up is a task that inherits from this one, or from the waker's copy of it.
        current_station.set(station)
        station.waker.start()

    async def on_shutdown(self, ctx: dict[Any, Any]) -> None:
        try:
            if (station := ctx.pop(ARQ_MIDDLEWARE_MARK, None)) is not None:
                await station.waker.close()
            await self._call_given("on_shutdown", ctx)
        finally:
            await self._locks.aclose()

    async def on_job_start(self, ctx: dict[Any, Any]) -> None:
        if (pickup := current_pickup.get()) is not None:
            await pickup.start(ctx)
        await self._call_given("on_job_start", ctx)

    async def on_job_end(self, ctx: dict[Any, Any]) -> None:
        # The user's hook goes first, because it may be where the job's transaction commits.
        try:
            await self._call_given("on_job_end", ctx)
        finally:
            if (pickup := current_pickup.get()) is not None:
                await pickup.finish()

    async def _call_given(self, name: str, ctx: dict[Any, Any]) -> None:
        if (hook := self._given.get(name)) is not None:
            await hook(ctx)

    def _check_serializers(self, in_use: object) -> None:
        if in_use != self.deserialize:
            raise LockError("job_deserializer was replaced: set it before applying LockMiddleware")
        sample: dict[str, Any] = {"t": None, "f": "sample", "a": (), "k": {}, "et": 0, STAMP: "[]"}
        if self._loads(self._dumps(sample)).get(STAMP) != "[]":
            raise LockError(
                f"job_serializer drops the key {STAMP!r}, without which a unique job would be "
                "taken for its own duplicate"
            )


class _OnlyWhenBlocked:
    """`retry_jobs=False`, except that a blocked job, which has not been tried, comes back."""

    def __bool__(self) -> bool:
        pickup = current_pickup.get()
        return pickup is not None and pickup.blocked


def _wrap(given: Function | CronJob) -> Any:
    function: Callable[..., Any] = getattr(given.coroutine, _WRAPPED, given.coroutine)
    if rules_of(function) is None:
        return given

    @wraps(function)
    async def run(*args: Any, **kwargs: Any) -> Any:
        pickup = current_pickup.get()
        return await (pickup.call(function, args, kwargs) if pickup else function(*args, **kwargs))

    setattr(run, _WRAPPED, function)
    return replace(given, coroutine=run)


def _is_not_a_skip(record: logging.LogRecord) -> bool:
    """ARQ logs any job that raises as an error. A skip has its own line already."""
    pickup = current_pickup.get()
    error = record.exc_info[1] if record.exc_info else None
    return not (pickup is not None and isinstance(error, JobSkipped) and error is pickup.refusal)
