"""Every reach into ARQ. `check` refuses a version in which one of them would miss."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from itertools import takewhile
from types import MethodType
from typing import Any, Protocol, cast

from arq import ArqRedis, connections, constants
from arq.cron import CronJob
from arq.worker import Function, Worker

from ... import frameworks

Hook = Callable[[dict[Any, Any]], Awaitable[Any]]
Entry = Function | CronJob
Slot = Callable[[str, int], None]  # runs a job that is marked as running, given its id and score

worker_log = logging.getLogger("arq.worker")

STOP_WITHIN = 3.0

_ATTACHED = "_aiolocks"
_HOOKS = ("on_startup", "on_job_start", "on_job_end", "on_shutdown")

# What each method has to use for our hooks to be called, our changes to count, and our stand-ins
# to do as it does.
_USES = {
    "ArqRedis.enqueue_job": (
        *("job_key_prefix", "result_key_prefix", "expires_extra_ms", "psetex", "zadd"),
    ),
    "Worker.main": ("on_startup",),
    "Worker.close": ("on_shutdown",),
    "Worker.start_jobs": (
        *("job_counter", "max_jobs", "sem", "tasks", "run_job"),
        *("in_progress_key_prefix", "in_progress_timeout_s"),
    ),
    "Worker.run_job": (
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
    owner, _, _ = method.partition(".")
    module: Any = find_spec({"Worker": "arq.worker", "ArqRedis": "arq.connections"}[owner])
    code = module.loader.get_code(module.name)
    for name in method.split("."):
        code = next((c for c in code.co_consts if getattr(c, "co_name", "") == name), None)
        if code is None:
            return ()
    return cast("tuple[str, ...]", code.co_names)


def check() -> None:
    found = {
        f"{name} in {method}": name in _stock_names(method)
        for method, names in _USES.items()
        for name in names
    }
    found |= {f"key {key!r}": getattr(constants, n, None) == key for n, key in _KEYS.items()}
    frameworks.refuse_unless_known("arq", found)


def is_stock(method: Any) -> bool:
    """Whether a bound method of ArqRedis is ARQ's own. A wrapper may copy its name and its code."""
    function = method.__func__ if type(method) is MethodType else None
    return getattr(function, "__globals__", None) is vars(connections)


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
        self._cancelled_run: object = None  # the main task, once it has been told to stop
        self.is_burst = worker.burst
        self.can_abort = worker.allow_abort_jobs
        self.expires_extra_ms = worker.expires_extra_ms
        self.serializer = worker.job_serializer
        self.deserializer = worker.job_deserializer
        self._own_hooks: dict[str, Hook | None] = {name: getattr(worker, name) for name in _HOOKS}

    @classmethod
    def without_hooks(cls, method: str) -> RunningWorker | None:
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
        if self.is_draining or worker.max_burst_jobs >= 0:
            return False
        return worker.main_task is None or not worker.main_task.done()

    @property
    def free_slots(self) -> int:
        return self._worker.max_jobs - self._worker.job_counter

    @asynccontextmanager
    async def reserve(self, most: int) -> AsyncIterator[list[Slot]]:
        """Free slots, counted as `start_jobs` counts them. Pop one to use it."""
        worker, slots = self._worker, list[Slot]()
        try:
            while len(slots) < most and self.free_slots > 0 and self.takes_jobs:
                await worker.sem.acquire()  # at once: it has more places than there are slots
                worker.job_counter += 1
                slots.append(self._run_job)
            yield slots
        finally:
            for _ in slots:
                self._free_slot()

    def _run_job(self, job_id: str, score: int) -> None:
        task = asyncio.create_task(self._worker.run_job(job_id, score))
        task.add_done_callback(lambda _: self._free_slot())
        self._worker.tasks[job_id] = task

    def _free_slot(self) -> None:
        self._worker.job_counter -= 1
        self._worker.sem.release()

    # Stopping

    @property
    def is_stopping(self) -> bool:
        # Not `main_task.cancelling()`, which redis-py's own timeouts also make true.
        main = self._worker.main_task
        return main is not None and (main is self._cancelled_run or main.cancelled())

    @property
    def is_draining(self) -> bool:
        return self.is_stopping or not self._worker.allow_pick_jobs

    @property
    def marker_lasts(self) -> float:
        return float(self._worker.in_progress_timeout_s)

    def stop_cleanly(self) -> None:
        """At a signal ARQ cancels its tasks wherever they are, and only copes inside a job's body.

        Anywhere else it leaves the job marked as running for minutes, and skips `on_shutdown`.
        """
        worker, start_jobs = self._worker, self._worker.start_jobs

        async def start_jobs_to_the_end(job_ids: list[bytes]) -> None:
            remaining: Any = takewhile(lambda _: not self.is_stopping, job_ids)
            starting = asyncio.create_task(start_jobs(remaining))
            try:
                await asyncio.shield(starting)
            except asyncio.CancelledError:
                self._cancelled_run = worker.main_task
                # It may yet fail, as the worker closes its pool, and that is no news.
                starting.add_done_callback(lambda _: starting.cancelled() or starting.exception())
                await asyncio.wait([starting], timeout=STOP_WITHIN)
                raise

        worker.start_jobs = start_jobs_to_the_end  # type: ignore[method-assign]
        worker.tasks = _Pickups(worker, lambda: self.is_stopping)

    async def wait_for_pickups(self) -> None:
        """ARQ misses one that was still being started when it waited for the others."""
        if late := [each for each in self._worker.tasks.values() if not each.done()]:
            for each in late:
                each.cancel()
            await asyncio.wait(late)


class _Pickups(dict[str, Any]):
    """Stands in for `Worker.tasks`."""

    def __init__(self, worker: Worker, is_stopping: Callable[[], bool]) -> None:
        super().__init__(worker.tasks)
        self._bodies = worker.job_tasks
        self._is_stopping = is_stopping

    def __setitem__(self, job_id: str, task: asyncio.Task[Any]) -> None:
        def is_in_body() -> bool:
            return job_id in self._bodies and not self._bodies[job_id].done()

        super().__setitem__(job_id, pickup := _CancelledInBody(task, is_in_body))
        if self._is_stopping():
            pickup.cancel()


class _CancelledInBody(asyncio.Future[Any]):
    """Ends as `task` does, and holds a cancellation back until that is in the job's body."""

    def __init__(self, task: asyncio.Task[Any], is_in_body: Callable[[], bool]) -> None:
        super().__init__()
        self._task = task
        self._is_in_body = is_in_body
        self._cancel_by: float | None = None
        task.add_done_callback(self._task_ended)

    def cancel(self, msg: Any = None) -> bool:
        if self._cancel_by is None and not self.done():
            self._cancel_by = self.get_loop().time() + STOP_WITHIN
            self._try_to_cancel(self._cancel_by)
        return not self.done()

    def _try_to_cancel(self, deadline: float) -> None:
        loop = self.get_loop()
        if self._is_in_body() or loop.time() > deadline:  # a hook of the user's may never end
            self._task.cancel()
        elif not self._task.done():
            loop.call_later(0.002, self._try_to_cancel, deadline)

    def _task_ended(self, task: asyncio.Task[Any]) -> None:
        if task.cancelled():
            super().cancel()
        elif (error := task.exception()) is not None:
            self.set_exception(error)
        else:
            self.set_result(task.result())


class _Condition:
    def __init__(self, holds: Callable[[], bool]) -> None:
        self._holds = holds

    def __bool__(self) -> bool:
        return self._holds()
