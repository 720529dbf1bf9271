"""The producer's side: an ArqRedis whose `enqueue_job` follows the job rules."""

import inspect
import pickle
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from datetime import datetime, timedelta
from functools import partial
from typing import Any
from uuid import uuid4

from arq import ArqRedis
from arq.jobs import Job as ArqJob
from arq.jobs import serialize_job
from arq.utils import timestamp_ms, to_ms, to_unix_ms

from ...errors import JobSkipped
from ...jobs.dispatch import Dispatch, Duplicate, stamp_for
from ...jobs.holding import holding
from ...locks import Locks, space_of
from .functions import STAMP, entry, jobs_among
from .queue import Queues

_payload: ContextVar[bytes | None] = ContextVar("aiolocks_payload", default=None)


class HeldJob(ArqJob):
    """The handle of a job that was dispatched before it was known to be a duplicate."""

    skipped: JobSkipped | None = None

    async def result(self, *args: Any, **kwargs: Any) -> Any:
        if self.skipped is not None:
            raise self.skipped
        return await super().result(*args, **kwargs)

    async def abort(self, **kwargs: Any) -> bool:
        return self.skipped is None and await super().abort(**kwargs)


class Dispatcher(ArqRedis):
    """Wraps an ARQ pool, and shares its connections and settings.

    `functions` is the worker's list. It tells which job names have locks.
    """

    def __init__(self, pool: ArqRedis, locks: Locks, *, functions: Iterable[Any] = ()) -> None:
        if not isinstance(pool, ArqRedis):
            raise TypeError(
                f"pool must be an ArqRedis from `await create_pool(...)`, not {type(pool).__name__}"
            )
        self._serialize = getattr(pool, "_serialize", pool.job_serializer or pickle.dumps)
        super().__init__(
            pool.connection_pool,
            job_serializer=lambda data: _payload.get() or self._serialize(data),
            job_deserializer=pool.job_deserializer,
            default_queue_name=pool.default_queue_name,
            expires_extra_ms=pool.expires_extra_ms,
        )
        self.auto_close_connection_pool = pool.auto_close_connection_pool
        self._pool = pool  # a pool that is collected closes its connections
        self._space = space_of(locks)
        self._queues = Queues(self)
        entries = [entry(function) for function in functions]
        self._jobs = jobs_among(self._space, entries)
        self._names = {inspect.unwrap(each.coroutine): each.name for each in reversed(entries)}

    async def enqueue_job(
        self,
        function: str | Callable[..., Any],
        *args: Any,
        _job_id: str | None = None,
        _queue_name: str | None = None,
        _defer_until: datetime | None = None,
        _defer_by: float | timedelta | None = None,
        _expires: float | timedelta | None = None,
        _job_try: int | None = None,
        **kwargs: Any,
    ) -> ArqJob | None:
        """As ARQ's own, by name or by function. Returns None for a duplicate."""
        name = function if isinstance(function, str) else self._name_of(function)
        job_id, queue = _job_id or uuid4().hex, _queue_name or self.default_queue_name
        job, held = self._jobs.get(name), holding()
        stamp = None if job is None else stamp_for(job, job_id, args, kwargs)

        def serialize(data: dict[str, Any]) -> bytes:
            if stamp is not None:
                stamp.expires = bool(_expires)
                data[STAMP] = stamp.dumps()
            return self._serialize(data)

        # Now, so that bad arguments fail before anything is claimed or committed.
        payload = serialize_job(name, args, kwargs, _job_try, timestamp_ms(), serializer=serialize)
        handle = HeldJob(job_id, self, queue, self.job_deserializer)
        enqueue = partial(
            super().enqueue_job,
            name,
            _job_id=job_id,
            _queue_name=queue,
            _defer_until=_defer_until,
            _defer_by=_defer_by,
            _expires=_expires,
        )
        queued = False

        async def put() -> bool:
            nonlocal queued
            reset = _payload.set(payload)
            try:
                queued = await enqueue() is not None
            finally:
                _payload.reset(reset)
            return queued

        async def send() -> None:
            if job is None or stamp is None:
                await put()
                return
            due = to_unix_ms(_defer_until) - timestamp_ms() if _defer_until else to_ms(_defer_by)
            delay = (due or 0) / 1000
            dispatch = Dispatch(job, stamp, args, kwargs, delay, queue, self._queues.is_gone)
            _report(await dispatch.send(put), handle)

        if held is not None:
            held.sends.append(send)
            return handle
        await send()
        return handle if queued else None

    def _name_of(self, function: Any) -> str:
        known = entry(function)
        if known.coroutine is function and inspect.unwrap(function) in self._names:
            return self._names[inspect.unwrap(function)]
        if known.name not in self._jobs:
            self._jobs.update(jobs_among(self._space, [known]))
        return known.name


def _report(duplicate: Duplicate | None, handle: HeldJob) -> None:
    if duplicate is not None:
        handle.skipped = duplicate.error
        if duplicate.raises:
            raise duplicate.error
