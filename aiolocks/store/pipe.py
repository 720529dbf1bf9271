"""One connection that ships queued operations, in order, as batches of one script call each.

Callers only append to a queue, so no Redis I/O runs in their tasks and cancelling them cannot cut
an exchange in half: a clean-up is simply queued behind the operation that it undoes.
"""

import asyncio
import json
import logging
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import Context
from math import inf
from typing import Any, Protocol

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import ConnectionError as RedisConnectionError

from .. import clock
from . import script
from .endpoint import hang_up
from .failures import Failure
from .watchdog import Watchdog

log = logging.getLogger("aiolocks")

BATCH_SIZE = 50
BATCH_BODY_BYTES = 512 * 1024
BATCHES_IN_FLIGHT = 8
# A batch costs far more than an operation. So while the event loop has other work, a few operations
# wait up to GATHER_FOR for company. A pass of the loop has had work if it took BUSY_PASS, or
# BUSY_FACTOR times as long as the quickest one. A lone caller does not wait even for that to show.
BUSY_PASS, BUSY_FACTOR = 0.00006, 4
GATHER_FOR = 0.002
QUIET_PASSES = 4
FEW = 16
ANSWER_WITHIN = 3.0
# Each timeout makes a pipe more patient for a while, or a slow server would never get to answer.
PATIENCE_STEP, MOST_EXTRA_PATIENCE, PATIENT_FOR = 0.25, 1.0, 30.0

_encode = json.JSONEncoder(
    ensure_ascii=False, separators=(",", ":"), check_circular=False, allow_nan=False
).encode
_decode = json.JSONDecoder().raw_decode
_ENCODING_ERRORS = (TypeError, ValueError, RecursionError)


type Answer[T] = asyncio.Future[T | Failure]
Decode = Callable[[Any], Any]

# Its name and arguments, its answer (the result or a Failure), when it was queued, how long it is
# still tried after a Failure, its message body, and what turns its result into a record. A plain
# tuple, because there is one for every operation.
Operation = tuple[Sequence[Any], Answer[Any], float, float, bytes | None, Decode | None]


class Link(Protocol):
    """What a pipe needs from the link that it works for."""

    loop: asyncio.AbstractEventLoop
    receive: Callable[[list[list[Any]], Sequence[bytes]], None]

    def reply_timeout(self) -> float: ...
    async def connect(self, shard: str) -> AbstractConnection: ...
    def header(self) -> list[Any]: ...
    def failed(self, error: Exception) -> Failure: ...
    def keeps_failing(self, pipe: Pipe, failure: Failure) -> None: ...
    def refused(self, text: str) -> Failure: ...
    def recovered(self, pipe: Pipe) -> None: ...


class Pipe:
    def __init__(self, link: Link, *shards: str) -> None:
        self.queued: list[Operation] = []
        self.task: asyncio.Task[None] | None = None
        self._link = link
        self._shards = shards
        self._command = (b"EVALSHA", script.digest(), b"%d" % len(shards), *map(str.encode, shards))
        self._in_flight: deque[list[Operation]] = deque()
        self._connection: AbstractConnection | None = None
        self._watchdog = Watchdog(self._patience)
        self._extra_patience = self._patient_until = 0.0
        self._failures = 0
        self._closed = False
        self._passed_at = 0.0
        self._busy_pass = BUSY_PASS
        self._has_company = False  # an operation has lately come while another was waiting
        self.answered_at = -inf

    def start(self) -> None:
        """Make sure that what is queued gets sent. The task lives only while there is work."""
        if self.task is None or self.task.done():
            loop, self._passed_at = self._link.loop, clock.monotonic()
            self.task = loop.create_task(self._run(), name="aiolocks pipe", context=Context())

    async def leave_server(self) -> None:
        """Hang up. Whatever has no reply yet is sent again on the next connection."""
        connection, self._connection = self._connection, None
        if connection is not None:
            await hang_up(connection)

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
                        self._connection = await self._link.connect(self._shards[0])
                    try:
                        await self._exchange(self._connection)
                    except TimeoutError:
                        self._grow_patient()
                        raise
                    if self._closed:
                        await self._disconnect()
                except Exception as error:
                    await self._disconnect()
                    await self._back_off(self._link.failed(error))
        except asyncio.CancelledError:
            # A closing loop cancels every task at once, and the others still have locks to release.
            await self._disconnect()
            self.task = None
            if self.queued and not self._closed:
                self.start()
            raise

    async def _exchange(self, connection: AbstractConnection) -> None:
        queued, in_flight, watchdog = self.queued, self._in_flight, self._watchdog
        async with watchdog.watch():
            while queued or in_flight:
                if self._has_company or clock.monotonic() - self._passed_at > 2 * BUSY_PASS:
                    await self._gather()
                while queued and len(in_flight) < BATCHES_IN_FLIGHT:
                    if self._connection is None:  # or redis-py would reconnect to the same server
                        raise RedisConnectionError("the primary has changed")
                    if arguments := self._next_batch():
                        command = connection.pack_command(*arguments)
                        await connection.send_packed_command(command, check_health=False)
                if not in_flight:
                    return
                reply: Any = await connection.read_response()
                watchdog.quiet_ticks = 0
                self._has_company |= bool(queued)
                self._answer(reply)
                # Callers now queue their next step, and Redis works on it while we read on.
                self.answered_at = self._passed_at = clock.monotonic()
                await asyncio.sleep(0)

    def _patience(self) -> float:
        if self._extra_patience and clock.monotonic() > self._patient_until:
            self._extra_patience = 0.0
        return self._link.reply_timeout() + self._extra_patience

    def _grow_patient(self) -> None:
        self._extra_patience = min(self._extra_patience + PATIENCE_STEP, MOST_EXTRA_PATIENCE)
        self._patient_until = clock.monotonic() + PATIENT_FOR

    async def _gather(self) -> None:
        queued, quiet_passes, before = self.queued, 0, len(self.queued)
        while 0 < len(queued) < FEW and quiet_passes < QUIET_PASSES:
            began = clock.monotonic()
            if began - queued[0][2] > GATHER_FOR:
                break
            await asyncio.sleep(0)
            took = clock.monotonic() - began
            self._busy_pass = min(self._busy_pass, BUSY_FACTOR * took)
            quiet_passes = 0 if took > self._busy_pass else quiet_passes + 1
        if before:
            self._has_company = len(queued) > before

    def _next_batch(self) -> tuple[Any, ...] | None:
        """The command, or None if some operations had to be taken out of the queue first."""
        queued = self.queued
        size = BATCH_SIZE
        while size < len(queued) and queued[size][0][0].startswith(script.CHAINED):
            size += 1
        batch, bodies = queued[:size], []
        for index, (_, _, _, _, body, _) in enumerate(batch):
            if body is not None:
                bodies.append(body)
                if sum(map(len, bodies)) >= BATCH_BODY_BYTES:
                    del batch[index + 1 :]
        header = self._link.header()
        try:
            request = _encode([*header, [each[0] for each in batch]])
        except _ENCODING_ERRORS:
            sendable = _fail_the_unsendable(batch)
            if len(sendable) == len(batch):
                raise
            queued[: len(batch)] = sendable
            return None
        del queued[: len(batch)]
        self._in_flight.append(batch)
        return (*self._command, request.encode(errors="replace"), *bodies)

    def _answer(self, reply: list[bytes]) -> None:
        (results, notices), _ = _decode(reply[0].decode(errors="replace"))
        for (words, answer, _, _, _, decode), result in zip(
            self._in_flight[0], results, strict=True
        ):
            if type(result) is dict and result:  # an empty list is `{}` too
                index = result.get("body")
                result = reply[index] if index else self._link.refused(result["error"])
            elif decode is not None:
                try:
                    result = decode(result)
                except Exception as error:
                    reason = f"the reply to {words[0]} cannot be read ({error!r})"
                    result = Failure(reason, permanent=True)
            if not answer.done():
                answer.set_result(result)
        self._in_flight.popleft()
        if notices:
            try:
                self._link.receive(notices, reply)
            except Exception:
                log.exception("could not act on a notice from Redis")
        if self._failures:
            self._failures = 0
            self._link.recovered(self)

    async def _disconnect(self) -> None:
        # Every operation is safe to repeat, so whatever has no reply yet is sent again.
        while self._in_flight:
            self.queued[:0] = self._in_flight.pop()
        await self.leave_server()

    async def _back_off(self, failure: Failure) -> None:
        self._failures += 1
        # The first failure is often only an idle connection that the server has closed.
        if self._failures > 1 or failure.permanent:
            self._link.keeps_failing(self, failure)
            self._give_up(failure)
            pause = 0.005 * 2 ** min(self._failures, 10)
            await clock.sleep(min(pause, self._link.reply_timeout() / 6))

    def _give_up(self, failure: Failure) -> None:
        now, kept = clock.monotonic(), []
        for operation in self.queued:
            _, answer, queued_at, try_for, _, _ = operation
            age = inf if failure.permanent else now - queued_at
            if age > ANSWER_WITHIN and not answer.done():
                answer.set_result(failure)
            if age <= max(try_for, ANSWER_WITHIN):
                kept.append(operation)
        self.queued[:] = kept


def _fail_the_unsendable(batch: list[Operation]) -> list[Operation]:
    """Returns the others."""
    sendable = []
    for operation in batch:
        words, answer, *_ = operation
        try:
            _encode([[words]])  # as deeply nested as in a request
        except _ENCODING_ERRORS as error:
            if not answer.done():
                reason = f"{words[0]} cannot be sent to Redis ({error})"
                answer.set_result(Failure(reason, permanent=True, own=True))
        else:
            sendable.append(operation)
    return sendable
