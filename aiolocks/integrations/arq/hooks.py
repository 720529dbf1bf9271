"""What goes around one worker's own hooks, serializers and functions."""

import logging
import pickle
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from ... import frameworks
from ...errors import JobSkipped, LockError
from ...jobs.declaration import declaration_of
from ...jobs.job import Job
from ...locks import Locks, space_of
from .dispatcher import Dispatcher
from .functions import STAMP, jobs_among
from .internals import Entry, RunningWorker, worker_log
from .pickup import Pickup, WorkerFacts, current_pickup
from .queue import Queues
from .waker import Waker


class WorkerHooks:
    def __init__(self, locks: Locks, worker: RunningWorker, declared: Sequence[Entry]) -> None:
        """`declared` are the entries as the settings had them, before anybody else wrapped them."""
        self._locks = locks
        self._space = space = space_of(locks)
        self._worker = worker
        entries = dict(worker.entries)
        for each in declared:
            if each.name in entries and declaration_of(entries[each.name].coroutine) is None:
                entries[each.name] = each
        self._entries = list(entries.values())
        self._jobs = jobs_among(space, self._entries, worker.serializer)
        self._dumps = worker.serializer or pickle.dumps
        self._loads = worker.deserializer or pickle.loads
        if self._jobs:
            self._check_serializers()
            worker.stop_cleanly()
        worker.install(self, {name: _body(worker.entries[name].coroutine) for name in self._jobs})
        worker_log.addFilter(_is_worth_logging)
        _log_as_arq_does()

    def prepare(self) -> None:
        """A worker can be run more than once, and this is called each time."""
        worker = self._worker
        worker.keep_hooks_off_pool()
        queues = Queues(worker.pool)
        waker = Waker(self._space, queues, worker, self._jobs)
        self._facts = WorkerFacts(worker, queues, waker, self._dumps)
        worker.set_context("redis", Dispatcher(worker.pool, self._locks, functions=self._entries))
        if not worker.retries:  # a blocked job has not been tried, so it still has to come back
            worker.retry_only_if(lambda: bool((pickup := current_pickup.get()) and pickup.blocked))

    def serve(self) -> None:
        # Even with no rules left, jobs may have been parked before a deploy took them off. A burst
        # worker is often never closed, so it connects only if it has to.
        if self._jobs or not self._worker.is_burst:
            self._facts.waker.start()
            self._worker.when_stopped(self._facts.waker.stop)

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
        if not frameworks.under_arq_middleware.get():  # else the job's own code is reading another
            frameworks.under_arq_middleware.set(True)
            name = payload["f"]
            job = self._jobs.get(name)
            if job is None and STAMP in payload:  # it was sent when it still had rules
                job = Job(self._space, name)
            current_pickup.set(Pickup(self._facts, job, payload) if job else None)
        return payload

    async def on_startup(self, ctx: dict[Any, Any]) -> None:
        self.prepare()
        await self._worker.call_own_hook("on_startup", ctx)
        self.serve()

    async def on_job_start(self, ctx: dict[Any, Any]) -> None:
        if (pickup := current_pickup.get()) is not None:
            await pickup.start(ctx)
        await self._worker.call_own_hook("on_job_start", ctx)

    async def on_job_end(self, ctx: dict[Any, Any]) -> None:
        # The user's hook goes first, because it may be where the job's transaction commits.
        try:
            await self._worker.call_own_hook("on_job_end", ctx)
        finally:
            if (pickup := current_pickup.get()) is not None:
                await pickup.finish()

    async def on_shutdown(self, ctx: dict[Any, Any]) -> None:
        try:
            await self._facts.waker.close()
            await self._worker.call_own_hook("on_shutdown", ctx)
        finally:
            await self._locks.aclose()

    def _check_serializers(self) -> None:
        sample: dict[str, Any] = {"t": None, "f": "sample", "a": (), "k": {}, "et": 0, STAMP: "[]"}
        if self._loads(self._dumps(sample)).get(STAMP) != "[]":
            raise LockError(
                f"job_serializer drops the key {STAMP!r}, without which a unique job would be "
                "taken for its own duplicate"
            )


def _body(function: Callable[..., Any]) -> Callable[..., Any]:
    """Outermost, so that a tracing library never sees a blocked or skipped job as a failure."""

    @wraps(function)
    async def run(*args: Any, **kwargs: Any) -> Any:
        pickup = current_pickup.get()
        return await (pickup.call(function, args, kwargs) if pickup else function(*args, **kwargs))

    return run


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """ARQ would log a blocked job as started and retried, and a skipped one as an error.

    Each has a line of ours, which names the key.
    """
    if (pickup := current_pickup.get()) is None or record.funcName != "run_job":
        return True
    error = record.exc_info[1] if record.exc_info else None
    return not (pickup.blocked or (isinstance(error, JobSkipped) and error is pickup.refusal))


def _log_as_arq_does() -> None:
    """The `arq` command gives only its own logger a handler."""
    ours, arqs = logging.getLogger("aiolocks"), logging.getLogger("arq")
    if arqs.handlers and not ours.hasHandlers():
        ours.handlers = list(arqs.handlers)
        ours.setLevel(ours.level or arqs.level)
