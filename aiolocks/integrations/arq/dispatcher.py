"""The producer's side: an ArqRedis whose `enqueue_job` follows the job rules."""

import inspect
import pickle
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from datetime import datetime, timedelta
from typing import Any
from uuid import uuid4

from arq import ArqRedis
from arq.jobs import Job as ArqJob
from arq.jobs import serialize_job
from arq.utils import timestamp_ms, to_ms, to_unix_ms

from ...errors import JobSkipped
from ...jobs.dispatch import Dispatch, Dropped
from ...jobs.holding import holding
from ...locks import Locks, space_of
from . import internals
from .functions import STAMP, entry, jobs_among
from .outbox import Outbox
from .queue import NewJob, Queues

_payload: ContextVar[bytes | None] = ContextVar("aiolocks_payload", default=None)


class HeldJob(ArqJob):
    """The handle of a job that was dispatched before it was known to be a duplicate."""

    skipped: JobSkipped | None = None

    def give_way(self, dropped: Dropped) -> bool:
        """Whether the handle now stands for the job that has the claim."""
        drop, error = dropped
        if drop.on_duplicate == "existing" and error.holder_job_id is not None:
            self.job_id, self._queue_name = error.holder_job_id, drop.queue or self._queue_name
            return True
        self.skipped = error
        if drop.on_duplicate == "raise":
            raise error
        return False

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
        internals.check()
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
        self._outbox = Outbox(self, self._queues)
        entries = [entry(function) for function in functions]
        self._jobs = jobs_among(self._space, entries, self._serialize)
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
        """As ARQ's own, by name or by function. Returns None for a duplicate that is skipped."""
        name = function if isinstance(function, str) else self._name_of(function)
        job_id, queue = _job_id or uuid4().hex, _queue_name or self.default_queue_name
        if _defer_until and _defer_by:
            raise RuntimeError("use either 'defer_until' or 'defer_by' or neither, not both")

        def due_in(now: int) -> int:
            return to_unix_ms(_defer_until) - now if _defer_until else to_ms(_defer_by) or 0

        job, held = self._jobs.get(name), holding()
        dispatch = None
        if job is not None:
            dispatch = Dispatch(
                *(job, job_id, args, kwargs),
                delay=due_in(timestamp_ms()) / 1000,
                queue=queue,
                is_gone=self._queues.has_lost,
            )

        def serialize(data: dict[str, Any]) -> bytes:
            if dispatch is not None:
                dispatch.stamp.expires = bool(_expires)
                data[STAMP] = dispatch.stamp.dumps()
            return self._serialize(data)

        # Now, so that bad arguments fail before anything is claimed or committed.
        payload = serialize_job(name, args, kwargs, _job_try, timestamp_ms(), serializer=serialize)
        handle = HeldJob(job_id, self, queue, self.job_deserializer)
        arqs_own = super().enqueue_job
        queued = False

        async def put() -> bool:
            nonlocal queued
            # One round trip, where ARQ takes three. But a tracing library has to see the call that
            # it has wrapped, and a script that was sent twice could run the job twice.
            if internals.is_stock(arqs_own) and not self._queues.may_resend:
                delay = due_in(now := timestamp_ms())
                expiry = to_ms(_expires) or delay + self.expires_extra_ms
                queued = await self._outbox.send(
                    NewJob(queue, job_id, now + delay, expiry, payload)
                )
                return queued
            reset = _payload.set(payload)
            try:
                sent = await arqs_own(
                    name,
                    _job_id=job_id,
                    _queue_name=queue,
                    _defer_until=_defer_until,
                    _defer_by=_defer_by,
                    _expires=_expires,
                )
                queued = sent is not None
            finally:
                _payload.reset(reset)
            return queued

        async def send() -> bool:
            """Whether the handle stands for a job."""
            if dispatch is None:
                return await put()
            dropped = await dispatch.send(put)
            return queued if dropped is None else handle.give_way(dropped)

        if held is not None:
            held.sends.append(send)
            return handle
        return handle if await send() else None

    def _name_of(self, function: Any) -> str:
        known = entry(function)
        if known.coroutine is function and inspect.unwrap(function) in self._names:
            return self._names[inspect.unwrap(function)]
        if known.name not in self._jobs:
            self._jobs.update(jobs_among(self._space, [known], self._serialize))
        return known.name
