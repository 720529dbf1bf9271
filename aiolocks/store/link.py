"""An event loop's connections to the locks' Redis: the pipes, and the subscriber."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, Protocol

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import ResponseError

from . import script, survey
from .failures import Failure
from .layout import Layout
from .pipe import Answer, Decode, Pipe
from .servers import Servers, ask, hang_up
from .subscriber import Subscriber

log = logging.getLogger("aiolocks")

FLUSH_TIMEOUT = 2.0


class Client(Protocol):
    """Whoever a link works for."""

    def served_queues(self) -> Sequence[str]:
        """The queues whose parked jobs this process could start now."""

    def receive(self, notices: list[list[Any]], bodies: Sequence[bytes]) -> None:
        """Take notices, from a reply or from the subscriber."""

    def catch_up(self) -> None:
        """Notices may have been missed."""


class Link:
    def __init__(self, servers: Servers, layout: Layout, client: Client) -> None:
        self.servers = servers
        self.layout = layout
        self.loop = asyncio.get_running_loop()
        self.reply_timeout = 2.0
        self.caller = os.urandom(8).hex()
        self.receive: Callable[[list[list[Any]], Sequence[bytes]], None] = client.receive
        self._client = client
        self._process = f"{os.getpid()}@{socket.gethostname()}"
        channels = [layout.process_channel(self.caller), layout.alarm_channel]
        self.subscriber = Subscriber(
            servers, channels, lambda notice: client.receive([notice], ()), client.catch_up
        )
        self._pipes: dict[str, Pipe] = {}
        if servers.cluster:
            self._use_a_pipe_per_shard()
        else:
            # Naming two slots makes a cluster say so, even when a plain URL points to it.
            self._pipes = dict.fromkeys(layout.shards, Pipe(self, *layout.shards[:2]))

    def hurry_for(self, ttl: float) -> None:
        """A short lease cannot wait long to find out that its renewal went nowhere."""
        self.reply_timeout = min(self.reply_timeout, max(ttl / 8, 0.25))

    def submit(
        self,
        operation: Sequence[Any],
        decode: Decode | None = None,
        try_for: float = 0,
        body: bytes | None = None,
    ) -> Answer[Any]:
        """Queue an operation: its name, its shard and its arguments."""
        answer: Answer[Any] = asyncio.Future(loop=self.loop)
        pipe = self._pipes[operation[1]]
        pipe.queued.append((operation, answer, monotonic(), try_for, body, decode))
        if pipe.task is None or pipe.task.done():
            pipe.start()
        return answer

    def rush(self, shard: str) -> None:
        """Send what is queued for this shard without waiting for more."""
        self._pipes[shard].urgent = True

    async def flush(self) -> None:
        if sending := [p.task for p in set(self._pipes.values()) if p.task and not p.task.done()]:
            await asyncio.wait(sending, timeout=FLUSH_TIMEOUT)

    async def close(self) -> None:
        await self.subscriber.close()
        pipes = set(self._pipes.values())
        for pipe in pipes:
            pipe.start()
        try:
            await self.flush()
        finally:
            for pipe in pipes:
                await pipe.close()

    # For the pipes

    async def connect(self, shard: str) -> AbstractConnection:
        timeout = max(self.reply_timeout, 1.0)
        connection = await self.servers.connect(shard, timeout)
        try:
            async with asyncio.timeout(timeout):
                await ask(connection, "SCRIPT", "LOAD", script.source())
                await survey.warn_of_eviction(self.servers, connection)
        except BaseException:
            await hang_up(connection)
            raise
        return connection

    def header(self) -> list[Any]:
        return [self.layout.prefix, self.caller, self._process, self._client.served_queues()]

    def failed(self, error: Exception) -> Failure:
        if "hash to the same slot" in str(error):
            self.servers.cluster = True
            self._use_a_pipe_per_shard()
        failure = Failure.of(error, self.servers)
        log.debug("%s", failure.reason)
        return failure

    def refused(self, text: str) -> Failure:
        reason = Failure.of(ResponseError(text), self.servers).reason
        return Failure(reason, permanent=True, own=True)

    def recovered(self) -> None:
        self._client.catch_up()

    def _use_a_pipe_per_shard(self) -> None:
        shared = self._pipes.get(self.layout.shards[0])
        self._pipes = {shard: Pipe(self, shard) for shard in self.layout.shards}
        if shared is not None:
            for operation in shared.queued:
                pipe = self._pipes[operation[0][1]]
                pipe.queued.append(operation)
                pipe.start()
            shared.queued.clear()
