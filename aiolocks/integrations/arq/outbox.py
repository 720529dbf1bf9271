"""Sends jobs to ARQ's queue. Those that come while one is on its way share a script call."""

import asyncio
from functools import partial

from arq import ArqRedis
from redis.asyncio import Redis

from .queue import NewJob, Queues

BATCH_SIZE = 100
LARGE_PAYLOAD = 64 * 1024  # bytes; it goes alone, so that no call keeps Redis busy for long

Answer = asyncio.Future[int | Exception]
Batch = dict[Answer, NewJob]
Sending = asyncio.Task[dict[Answer, int | Exception]]


class Outbox:
    def __init__(self, pool: ArqRedis, queues: Queues) -> None:
        self._connections = pool.connection_pool
        self._encode = pool.get_encoder().encode  # type: ignore[no-untyped-call,unused-ignore]
        self._queues = queues
        self._going_alone = 0
        self._next: Batch = {}  # which jobs may still join
        self._tasks: set[Sending] = set()

    async def send(self, job: NewJob) -> bool:
        """False if its id is in use."""
        if self._going_alone and len(job.payload) < LARGE_PAYLOAD:
            # Encoded here, so that a bad id fails only its own sender.
            result = await self._join_a_batch(NewJob(*map(self._encode, job)))
        else:
            self._going_alone += 1
            try:
                (result,) = await self._queues.enqueue([job])
            finally:
                self._going_alone -= 1
        if isinstance(result, Exception):
            raise result
        return bool(result)

    def _join_a_batch(self, job: NewJob) -> Answer:
        answer, batch = Answer(), self._next
        batch[answer] = job
        if len(batch) == BATCH_SIZE:
            self._close(batch)
        elif len(batch) == 1:
            self._tasks.add(task := asyncio.create_task(self._send_batch(batch)))
            task.add_done_callback(partial(self._answer, batch))
        return answer

    def _close(self, batch: Batch) -> None:
        if self._next is batch:
            self._next = {}

    async def _send_batch(self, batch: Batch) -> dict[Answer, int | Exception]:
        # The connection comes first. A sender that gives up while we wait for one frees its claim,
        # so its job must stay behind.
        async with Redis(connection_pool=self._connections, single_connection_client=True) as redis:
            self._close(batch)
            wanted = [answer for answer in batch if not answer.cancelled()]
            jobs = [batch[answer] for answer in wanted]
            results = await self._queues.enqueue(jobs, redis) if jobs else []
            return dict(zip(wanted, results, strict=True))

    def _answer(self, batch: Batch, task: Sending) -> None:
        self._tasks.discard(task)
        self._close(batch)
        error = None if task.cancelled() else task.exception()
        for answer in batch:
            if task.cancelled() or answer.cancelled():
                answer.cancel()
            elif error is not None:
                answer.set_exception(error)
            else:
                answer.set_result(task.result()[answer])
