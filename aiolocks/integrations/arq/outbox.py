"""Sends jobs to ARQ's queue. Those that come while one is on its way share a script call."""

import asyncio

from .queue import NewJob, Queues

BATCH_SIZE = 100
LARGE_PAYLOAD = 64 * 1024  # bytes; it goes alone, so that no call keeps Redis busy for long


class Outbox:
    def __init__(self, queues: Queues) -> None:
        self._queues = queues
        self._going_alone = 0
        self._batch: list[NewJob] = []  # that has yet to leave
        self._sending: asyncio.Task[list[int | Exception]]

    async def send(self, job: NewJob) -> bool:
        """False if its id is in use."""
        if self._going_alone and len(job.payload) < LARGE_PAYLOAD:
            result = await self._send_in_a_batch(job)
        else:
            self._going_alone += 1
            try:
                (result,) = await self._queues.enqueue([job])
            finally:
                self._going_alone -= 1
        if isinstance(result, Exception):
            raise result
        return bool(result)

    async def _send_in_a_batch(self, job: NewJob) -> int | Exception:
        if not 0 < len(self._batch) < BATCH_SIZE:
            self._batch = []
            self._sending = asyncio.create_task(self._send_batch(self._batch))
        index = len(self._batch)
        self._batch.append(job)
        return (await asyncio.shield(self._sending))[index]

    async def _send_batch(self, batch: list[NewJob]) -> list[int | Exception]:
        if self._batch is batch:
            self._batch = []
        return await self._queues.enqueue(batch)
