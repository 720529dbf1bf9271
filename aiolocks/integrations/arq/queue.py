"""Reads and changes ARQ's queue in ways that ARQ has no call for."""

from collections.abc import Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

from arq import ArqRedis
from arq.constants import in_progress_key_prefix, job_key_prefix
from arq.utils import timestamp_ms
from redis.asyncio import Redis

from ...store.replies import Rival
from ...store.servers import FAILURES

_LOOK_AT = 200


@cache
def _source() -> bytes:
    return Path(__file__).with_suffix(".lua").read_bytes()


class NewJob(NamedTuple):
    queue: str
    id: str
    score: int
    expiry: int
    payload: bytes


class Queues:
    def __init__(self, pool: ArqRedis) -> None:
        self._pool = pool
        self._script = pool.register_script(_source())

    @property
    def may_resend(self) -> bool:
        """Whether the pool repeats a command whose reply was lost."""
        options = self._pool.connection_pool.connection_kwargs
        return any(map(options.get, ("retry", "retry_on_error", "retry_on_timeout")))

    async def enqueue(
        self, jobs: Sequence[NewJob], via: Redis | None = None
    ) -> list[int | Exception]:
        """For each, whether its id was free, or what Redis refused it with."""
        return list(await self._call("enqueue", jobs[0].queue, "", *chain(*jobs), via=via))

    async def put_back(
        self,
        queue: str,
        job_id: str,
        score: int,
        tries: int,
        payload: bytes,
        expiry: int,
        can_abort: bool,
    ) -> None:
        await self._call("put_back", queue, job_id, score, tries, payload, expiry, int(can_abort))

    async def rewrite(self, job_id: str, payload: bytes) -> None:
        await self._call("rewrite", "", job_id, payload)

    async def wake(self, queue: str, job_id: str, parked_score: bytes = b"") -> str:
        state: bytes = await self._call("wake", queue, job_id, parked_score)
        return state.decode()

    async def wake_and_mark(
        self, queue: str, job_id: str, parked_score: bytes, lasts: float
    ) -> int | str:
        """The job's score if it is now ours to run, or else its state."""
        reply: int | bytes = await self._mark("wake", queue, job_id, parked_score, lasts=lasts)
        return reply if isinstance(reply, int) else reply.decode()

    async def has_lost(self, rival: Rival) -> bool:
        """Whether the job that has a claim is finished, gone or being aborted."""
        job_id = rival.holder.job_id or ""
        return bool(rival.queue and await self._call("has_lost", rival.queue, job_id))

    async def mark_due(self, queue: str, most: int, lasts: float) -> list[tuple[str, int]]:
        """The id and score of each job that is now ours to run."""
        marked = await self._mark("mark_due", queue, "", most, _LOOK_AT, lasts=lasts)
        return [(job_id.decode(), score) for job_id, score in marked]

    async def expires_at(self, job_id: str) -> int:
        return int(await self._pool.pttl(job_key_prefix + job_id)) + timestamp_ms()

    async def unmark(self, job_id: str) -> None:
        await self._pool.delete(in_progress_key_prefix + job_id)

    async def unmark_if_below(self, job_id: str, seconds_left: float) -> bool:
        return bool(await self._call("unmark_if_below", "", job_id, round(seconds_left * 1000)))

    async def _mark(self, operation: str, queue: str, job_id: str, *args: Any, lasts: float) -> Any:
        args = (*args, uuid4().hex, int(lasts * 1000))
        try:
            return await self._call(operation, queue, job_id, *args)
        except FAILURES:  # if only the reply was lost, the jobs are marked and nobody runs them
            return await self._call(operation, queue, job_id, *args)

    async def _call(
        self, operation: str, queue: str, job_id: str, *args: Any, via: Redis | None = None
    ) -> Any:
        return await self._script([queue], [operation, job_id, timestamp_ms(), *args], via)
