"""One connection that ships queued operations, in order, as batches of one script call each.

Callers only append to a queue, so no Redis I/O runs in their tasks and cancelling them cannot cut
an exchange in half: a clean-up is simply queued behind the operation that it undoes.
"""

import asyncio
import json
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import Context
from math import inf
from time import monotonic
from typing import Any, Protocol, TypeVar

from redis.asyncio.connection import AbstractConnection

from . import script
from .failures import Failure
from .servers import hang_up
from .watchdog import Watchdog

BATCH_SIZE = 50
BATCH_BODY_BYTES = 512 * 1024
BATCHES_IN_FLIGHT = 8
# A call costs far more than an operation. So while each pass of the event loop takes this long,
# which means that it has other work, a few operations wait up to GATHER_FOR for company.
BUSY_PASS = 0.00006
GATHER_FOR = 0.002
QUIET_PASSES = 4
FEW = 16
ANSWER_WITHIN = 3.0

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode
_decode = json.JSONDecoder().raw_decode

T = TypeVar("T")

Answer = asyncio.Future[T | Failure]
Decode = Callable[[Any], Any]

# The call, its answer (the result or a Failure), when it was queued, how long it is still tried
# after a Failure, its message body, and what turns its result into a record. A plain tuple, because
# there is one for every operation.
Operation = tuple[Sequence[Any], Answer[Any], float, float, bytes | None, Decode | None]


class Owner(Protocol):
    """What a pipe needs from the store that it works for."""

    loop: asyncio.AbstractEventLoop
    reply_timeout: float
    receive: Callable[[list[list[Any]], Sequence[bytes]], None]

    async def connect(self, shard: str) -> AbstractConnection: ...
    def header(self) -> list[Any]: ...
    def failed(self, error: Exception) -> Failure: ...
    def refused(self, text: str) -> Failure: ...
    def recovered(self) -> None: ...


class Pipe:
    def __init__(self, owner: Owner, *shards: str) -> None:
        self.queued: list[Operation] = []
        self.task: asyncio.Task[None] | None = None
        self._owner = owner
        self._shards = shards
        self._command = (b"EVALSHA", script.digest(), b"%d" % len(shards), *map(str.encode, shards))
        self._in_flight: deque[list[Operation]] = deque()
        self._connection: AbstractConnection | None = None
        self._watchdog = Watchdog()
        self._failures = 0
        self._closed = False
        self._passed_at = 0.0
        self.urgent = False  # somebody is waiting for what is queued

    def start(self) -> None:
        """Make sure that what is queued gets sent. The task lives only while there is work."""
        if self.task is None or self.task.done():
            loop, self._passed_at = self._owner.loop, monotonic()
            self.task = loop.create_task(self._run(), name="aiolocks sender", context=Context())

    async def close(self) -> None:
        self._closed = True
        if self.task is not None and self.task.cancel():
            await asyncio.wait([self.task])
        self._watchdog.stop()
        await self._disconnect()
        self._give_up(Failure("the connection was closed", permanent=True))

    async def _run(self) -> None:
        try:
            while self.queued:
                try:
                    if self._connection is None:
                        self._connection = await self._owner.connect(self._shards[0])
                    await self._exchange(self._connection)
                    if self._closed:
                        await self._disconnect()
                except Exception as error:
                    await self._disconnect()
                    await self._back_off(self._owner.failed(error))
        except asyncio.CancelledError:
            # A closing loop cancels every task at once, and the others still have locks to release.
            await self._disconnect()
            self.task = None
            if self.queued and not self._closed:
                self.start()
            raise

    async def _exchange(self, connection: AbstractConnection) -> None:
        queued, in_flight, watchdog = self.queued, self._in_flight, self._watchdog
        # More patient each time, or a server that is merely slow would never get to answer.
        async with watchdog.watch(self._owner.reply_timeout + min(self._failures, 4) / 4):
            while queued or in_flight:
                if monotonic() - self._passed_at > 2 * BUSY_PASS:
                    await self._gather()
                self.urgent = False
                while queued and len(in_flight) < BATCHES_IN_FLIGHT:
                    command = connection.pack_command(*self._next_batch())
                    await connection.send_packed_command(command, check_health=False)
                reply: Any = await connection.read_response()
                watchdog.quiet_ticks = 0
                self._answer(reply)
                # Callers now queue their next step, and Redis works on it while we read on.
                self._passed_at = monotonic()
                await asyncio.sleep(0)

    async def _gather(self) -> None:
        queued, quiet_passes = self.queued, 0
        while 0 < len(queued) < FEW and not self.urgent and quiet_passes < QUIET_PASSES:
            began = monotonic()
            if began - queued[0][2] > GATHER_FOR:
                return
            await asyncio.sleep(0)
            quiet_passes = 0 if monotonic() - began > BUSY_PASS else quiet_passes + 1

    def _next_batch(self) -> tuple[Any, ...]:
        queued = self.queued
        batch, bodies = queued[:BATCH_SIZE], []
        for index, (_, _, _, _, body, _) in enumerate(batch):
            if body is not None:
                bodies.append(body)
                if sum(map(len, bodies)) >= BATCH_BODY_BYTES:
                    del batch[index + 1 :]
        del queued[: len(batch)]
        self._in_flight.append(batch)
        request = _encode([*self._owner.header(), [each[0] for each in batch]])
        return (*self._command, request.encode(errors="replace"), *bodies)

    def _answer(self, reply: list[bytes]) -> None:
        (results, notes), _ = _decode(reply[0].decode(errors="replace"))
        for (_, answer, _, _, _, decode), result in zip(
            self._in_flight.popleft(), results, strict=True
        ):
            if type(result) is dict:  # the script refused this operation, and ran the others
                result = self._owner.refused(result["error"])
            elif decode is not None:
                result = decode(result)
            if not answer.done():
                answer.set_result(result)
        if notes:
            self._owner.receive(notes, reply)
        if self._failures:
            self._failures = 0
            self._owner.recovered()

    async def _disconnect(self) -> None:
        # Every operation is safe to repeat, so whatever has no reply yet is sent again.
        while self._in_flight:
            self.queued[:0] = self._in_flight.pop()
        connection, self._connection = self._connection, None
        if connection is not None:
            await hang_up(connection)

    async def _back_off(self, failure: Failure) -> None:
        self._failures += 1
        # The first failure is often only an idle connection that the server has closed.
        if self._failures > 1 or failure.permanent:
            self._give_up(failure)
            pause = 0.005 * 2 ** min(self._failures, 10)
            await asyncio.sleep(min(pause, self._owner.reply_timeout / 6))

    def _give_up(self, failure: Failure) -> None:
        now, kept = monotonic(), []
        for operation in self.queued:
            _, answer, queued_at, try_for, _, _ = operation
            age = inf if failure.permanent else now - queued_at
            if age > ANSWER_WITHIN and not answer.done():
                answer.set_result(failure)
            if age <= max(try_for, ANSWER_WITHIN):
                kept.append(operation)
        self.queued[:] = kept
