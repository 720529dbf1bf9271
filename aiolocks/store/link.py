"""An event loop's connections to the locks' Redis: the pipes, and the subscriber."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import ResponseError

from .. import clock
from ..trouble import Trouble
from . import script, survey
from .endpoint import Endpoint, ask, hang_up
from .failures import Failure
from .layout import RATES, Layout
from .pipe import Answer, Decode, Pipe
from .sentinels import Follower
from .servers import Servers
from .subscriber import Subscriber
from .watchdog import within

log = logging.getLogger("aiolocks")

FLUSH_TIMEOUT = 2.0
REPLY_TIMEOUT = 2.0
REFUSALS_OVER_AFTER = 30.0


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
        self.caller = os.urandom(8).hex()
        self.receive: Callable[[list[list[Any]], Sequence[bytes]], None] = client.receive
        self._client = client
        self._process = f"{os.getpid()}@{socket.gethostname()}"
        channels = [layout.process_channel(self.caller), layout.alarm_channel]
        self.subscriber = Subscriber(
            servers,
            channels,
            lambda notice: client.receive([notice], ()),
            client.catch_up,
            self._answered_since,
        )
        self._hurries: dict[float, float] = {}  # shorter reply timeouts, and until when each holds
        self._follower = Follower(servers.sentinels, self._follow) if servers.sentinels else None
        self._primary: Endpoint | None = None  # the one last connected to
        where = f"Redis at {servers.address}"
        self._outage = Trouble(f"the outage of {where}")
        self._full = Trouble(f"the refusal of new work by {where}", REFUSALS_OVER_AFTER)
        self._refusals = Trouble(f"the refusal of some operations by {where}", REFUSALS_OVER_AFTER)
        self._failing: set[Pipe] = set()
        self._pipes: dict[str, Pipe] = {}
        if servers.cluster:
            self._use_a_pipe_per_shard()
        else:
            # Naming two slots makes a cluster say so, even when a plain URL points to it.
            self._pipes = dict.fromkeys(layout.all_shards, Pipe(self, *layout.shards[:2]))

    def hurry_for(self, ttl: float) -> None:
        """A short lease cannot wait long to find out that its renewal went nowhere.

        It holds for `ttl`, so call it with each renewal.
        """
        timeout = max(ttl // 2, 1) / 4  # an eighth of `ttl`, rounded so that there are only a few
        self._hurries[timeout] = max(self._hurries.get(timeout, 0), clock.monotonic() + ttl)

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
        pipe.queued.append((operation, answer, clock.monotonic(), try_for, body, decode))
        if pipe.task is None or pipe.task.done():
            pipe.start()
        return answer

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
            if self._follower is not None:
                await self._follower.close()
            self._full.forget()
            self._refusals.forget()

    # For the pipes

    def reply_timeout(self) -> float:
        hurries = self._hurries
        while hurries:
            if hurries[shortest := min(hurries)] > clock.monotonic():
                return min(shortest, REPLY_TIMEOUT)
            del hurries[shortest]
        return REPLY_TIMEOUT

    async def connect(self, shard: str) -> AbstractConnection:
        timeout = max(self.reply_timeout(), 1.0)
        primary = await self.servers.primary_for(shard, timeout)
        connection = await primary.connect(timeout)
        try:
            # The short command goes first: a server that wants a password hangs up on a long one.
            async with within(timeout):
                await survey.warn_of_eviction(self.servers, connection)
            async with within(timeout):
                await ask(connection, "SCRIPT", "LOAD", script.source())
        except BaseException:
            await hang_up(connection)
            raise
        before, self._primary = self._primary, primary
        if self._follower is not None and before and before.address != primary.address:
            self.subscriber.reconnect()
        return connection

    def header(self) -> list[Any]:
        """The start of a batch that is about to be sent."""
        if self._follower is not None:
            self._follower.check_soon()
        return [self.layout.prefix, self.caller, self._process, self._client.served_queues()]

    def failed(self, error: Exception) -> Failure:
        if "hash to the same slot" in str(error) and len(set(self._pipes.values())) == 1:
            self.servers.cluster = True
            self._use_a_pipe_per_shard()
        failure = Failure.of(error, self.servers)
        log.debug("%s", failure.reason)
        return failure

    def keeps_failing(self, pipe: Pipe, failure: Failure) -> None:
        self._failing.add(pipe)
        self._outage.began(failure.reason)

    def refused(self, text: str) -> Failure:
        reason = Failure.of(ResponseError(text), self.servers).reason
        (self._full if "maxmemory" in text else self._refusals).began(reason)
        return Failure(reason, permanent=True, own=True)

    def recovered(self, pipe: Pipe) -> None:
        if pipe in self._failing:
            # A pipe with nothing left to send would never find out that its node is back.
            self._failing = {e for e in self._failing - {pipe} if e.task and not e.task.done()}
            if not self._failing:
                self._outage.ended()
        self._client.catch_up()

    def _answered_since(self, moment: float) -> bool:
        answered = any(pipe.answered_at > moment for pipe in self._pipes.values())
        return answered and not self._outage.ongoing

    async def _follow(self, named: Endpoint) -> None:
        """Move to the primary that the sentinels name, unless their news is older than ours."""
        current = self._primary
        if current and named.address != current.address and named.epoch >= current.epoch:
            log.info("the primary of %s is now %s", self.servers.address, named.address)
            for pipe in set(self._pipes.values()):
                await pipe.leave_server()
            self._client.catch_up()

    def _use_a_pipe_per_shard(self) -> None:
        shared = self._pipes.get(self.layout.shards[0])
        self._pipes = {shard: Pipe(self, shard) for shard in self.layout.shards}
        self._pipes |= {shard + RATES: pipe for shard, pipe in self._pipes.items()}
        if shared is not None:
            for operation in shared.queued:
                pipe = self._pipes[operation[0][1]]
                pipe.queued.append(operation)
                pipe.start()
            shared.queued.clear()
