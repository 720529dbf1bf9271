"""Every reach into ARQ's worker. `check` refuses a version in which one of them would miss."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from typing import Any, Protocol, cast

from arq import ArqRedis, constants
from arq.cron import CronJob
from arq.worker import Function, Worker

from ... import frameworks

Hook = Callable[[dict[Any, Any]], Awaitable[Any]]
Entry = Function | CronJob

worker_log = logging.getLogger("arq.worker")

_ATTACHED = "_aiolocks"
_HOOKS = ("on_startup", "on_job_start", "on_job_end", "on_shutdown")

# What each method of Worker has to use for our hooks to be called, and our changes to count.
_USES = {
    "main": ("on_startup",),
    "close": ("on_shutdown",),
    "start_jobs": ("job_counter", "max_jobs", "sem", "tasks"),
    "run_job": (
        *("job_deserializer", "job_serializer", "functions", "on_job_start", "on_job_end"),
        *("job_tasks", "retry_jobs"),
    ),
}
# queue.lua has these written out.
_KEYS = {
    "job_key_prefix": "arq:job:",
    "in_progress_key_prefix": "arq:in-progress:",
    "retry_key_prefix": "arq:retry:",
    "result_key_prefix": "arq:result:",
    "abort_jobs_ss": "arq:abort",
}


@cache
def _stock_names(method: str) -> tuple[str, ...]:
    """From the module's code, since tracing libraries replace the methods themselves."""
    module: Any = find_spec("arq.worker")
    code = module.loader.get_code(module.name)
    for name in ("Worker", method):
        code = next((c for c in code.co_consts if getattr(c, "co_name", "") == name), None)
        if code is None:
            return ()
    return cast("tuple[str, ...]", code.co_names)


def check() -> None:
    found = {
        f"{name} in Worker.{method}": name in _stock_names(method)
        for method, names in _USES.items()
        for name in names
    }
    found |= {f"key {key!r}": getattr(constants, n, None) == key for n, key in _KEYS.items()}
    frameworks.refuse_unless_known("arq", found)


class Hooks(Protocol):
    """What we put around a worker's own hooks and serializers."""

    def serialize(self, data: dict[str, Any]) -> bytes: ...
    def deserialize(self, data: bytes) -> Any: ...
    async def on_startup(self, ctx: dict[Any, Any]) -> None: ...
    async def on_job_start(self, ctx: dict[Any, Any]) -> None: ...
    async def on_job_end(self, ctx: dict[Any, Any]) -> None: ...
    async def on_shutdown(self, ctx: dict[Any, Any]) -> None: ...


class RunningWorker:
    """The worker knows best: `create_worker` and the command line can override its settings."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.queue = worker.queue_name
        self.entries: dict[str, Entry] = dict(worker.functions)
        self.is_burst = worker.burst
        self.can_abort = worker.allow_abort_jobs
        self.expires_extra_ms = worker.expires_extra_ms
        self.serializer = worker.job_serializer
        self.deserializer = worker.job_deserializer
        self._own_hooks: dict[str, Hook | None] = {name: getattr(worker, name) for name in _HOOKS}

    @classmethod
    def without_hooks(cls, method: str) -> "RunningWorker | None":
        """The worker whose `method` is calling, unless it has our hooks. ARQ hands it to nobody."""
        frame = frameworks.calling_frame(Worker, method)
        worker = frame and frame.f_locals["self"]
        return None if worker is None or hasattr(worker, _ATTACHED) else cls(worker)

    @property
    def pool(self) -> ArqRedis:
        """A worker that is closed and run again makes another."""
        return self._worker.pool

    def keep_hooks_off_pool(self) -> None:
        """A pool that the worker makes copies its serializers, and ours are for pick-ups alone."""
        worker, pool = self._worker, self.pool
        if pool.job_serializer == worker.job_serializer:
            pool.job_serializer = self.serializer
        if pool.job_deserializer == worker.job_deserializer:
            pool.job_deserializer = self.deserializer

    def install(self, hooks: Hooks, bodies: dict[str, Any]) -> None:
        worker = self._worker
        setattr(worker, _ATTACHED, True)
        worker.job_serializer, worker.job_deserializer = hooks.serialize, hooks.deserialize
        for name in self._own_hooks:
            setattr(worker, name, getattr(hooks, name))
        for name, body in bodies.items():
            worker.functions[name] = replace(self.entries[name], coroutine=body)

    async def call_own_hook(self, name: str, ctx: dict[Any, Any]) -> None:
        if (hook := self._own_hooks[name]) is not None:
            await hook(ctx)

    def set_context(self, name: str, value: object) -> None:
        self._worker.ctx[name] = value

    def when_stopped(self, callback: Callable[[], None]) -> None:
        if self._worker.main_task is not None:
            self._worker.main_task.add_done_callback(lambda _: callback())

    # Tries

    def max_tries(self, name: str) -> int:
        own = self.entries[name].max_tries
        return self._worker.max_tries if own is None else own

    @property
    def retries(self) -> bool:
        return self._worker.retry_jobs is True

    def retry_only_if(self, condition: Callable[[], bool]) -> None:
        self._worker.retry_jobs = cast(bool, _Condition(condition))

    # Slots

    @property
    def takes_jobs(self) -> bool:
        worker = self._worker
        if not worker.allow_pick_jobs or worker.max_burst_jobs >= 0:
            return False
        return worker.main_task is None or not worker.main_task.done()

    @property
    def free_slots(self) -> int:
        return self._worker.max_jobs - self._worker.job_counter

    async def start(self, job_id: bytes) -> bool:
        """Whether this worker started it. Never cancel this: ARQ would leak the slot."""
        worker = self._worker
        if not self.takes_jobs:
            return False
        before = worker.tasks.get(job_id.decode())
        try:
            await worker.start_jobs([job_id])
        except Exception:
            worker.job_counter -= 1
            worker.sem.release()
            raise
        return worker.tasks.get(job_id.decode()) not in (before, None)

    async def stop_stragglers(self) -> None:
        """ARQ misses a job that was still being started when it cancelled the others."""
        worker = self._worker
        while late := [task for task in worker.tasks.values() if not task.done()]:
            for body in worker.job_tasks.keys() & worker.tasks.keys():
                if not worker.tasks[body].cancelling():
                    worker.tasks[body].cancel()
            await asyncio.wait(late, timeout=0.01)


class _Condition:
    def __init__(self, holds: Callable[[], bool]) -> None:
        self._holds = holds

    def __bool__(self) -> bool:
        return self._holds()
