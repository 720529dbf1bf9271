"""An ARQ worker for tests, with its queue in memory."""

from ..extras import require

require("arq", "arq", "arq")

import asyncio
import warnings
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

from arq import ArqRedis
from arq.worker import Worker, get_kwargs

from .. import clock
from ..integrations.arq import Dispatcher
from ..store.layout import LONGEST
from .connection import Connection
from .server import Server

__all__ = ["running_worker"]


class _PromptWorker(Worker):
    """It polls when its queue has changed or a job is due, and not by the event loop's time."""

    def __init__(self, server: Server, **settings: Any) -> None:
        super().__init__(**settings)
        # A job's timeout is on the event loop's time, so it may run for any length of ours.
        self.in_progress_timeout_s = LONGEST
        self.polling = asyncio.Event()
        self._server = server
        self._changed = asyncio.Event()
        server.on_write.append(self._changed.set)

    async def heart_beat(self) -> None:
        """ARQ calls it at the end of each poll."""
        self.polling.set()
        await super().heart_beat()
        for task in self.tasks.values():  # its slot is freed after its last write
            task.add_done_callback(lambda _: self._changed.set())
        now = clock.time()
        later = (f"({now * 1000:.0f}", "inf", "WITHSCORES", "LIMIT", "0", "1")
        first = self._server.do("ZRANGEBYSCORE", self.queue_name, *later)
        timer = first and clock.call_later(
            round(float(first[1]) / 1000 - now, 4), self._changed.set
        )
        try:
            await self._changed.wait()
        finally:
            self._changed.clear()
            if timer:
                timer.cancel()


@asynccontextmanager
async def running_worker(
    settings: type | Mapping[str, Any], **overrides: Any
) -> AsyncIterator[Dispatcher]:
    """Run a worker with these settings on an empty queue, and yield a `Dispatcher` for it."""
    options: dict[str, Any] = get_kwargs(settings) | overrides  # type: ignore[arg-type]
    server = Server()
    pool = ArqRedis(Connection.pool(server))
    options |= {"redis_pool": pool, "poll_delay": 0, "burst": False, "handle_signals": False}
    worker = _PromptWorker(server, **options)
    pool.job_serializer, pool.job_deserializer = worker.job_serializer, worker.job_deserializer
    pool.default_queue_name, pool.expires_extra_ms = worker.queue_name, worker.expires_extra_ms
    running = asyncio.create_task(worker.async_run())
    running.add_done_callback(lambda _: worker.polling.set())
    try:
        await worker.polling.wait()
        if running.done():
            running.result()
        if not isinstance(queue := worker.ctx["redis"], Dispatcher):
            raise TypeError("these settings have no LockMiddleware")
        yield queue
    finally:
        with suppress(asyncio.CancelledError), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Call to deprecated close")  # ARQ's, of redis-py
            await worker.close()
        with suppress(asyncio.CancelledError):
            await running
