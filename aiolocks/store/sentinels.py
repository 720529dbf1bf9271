"""Asks sentinels where the primary is, and notices when they name another."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context

from redis.asyncio.connection import AbstractConnection, Connection, SSLConnection
from redis.asyncio.sentinel import SentinelConnectionPool
from redis.exceptions import ConnectionError as RedisConnectionError

from .. import clock
from .endpoint import FAILURES, Endpoint, ask, hang_up, is_from_redis_py
from .watchdog import within

log = logging.getLogger("aiolocks")

WAIT_FOR_THE_REST = 0.25
CHECK_EVERY = 0.25
CHECK_TIMEOUT = 2.0

Connections = dict[str, AbstractConnection]  # open ones, by the sentinel's address


class Sentinels:
    def __init__(self, pool: SentinelConnectionPool) -> None:
        if not pool.is_master:
            raise ValueError("locks need the primary: use master_for, not slave_for")
        if not is_from_redis_py(pool.connection_class):
            raise ValueError("a connection_class of your own cannot be used with Sentinel")
        secure = issubclass(pool.connection_class, SSLConnection)
        manager = pool.sentinel_manager
        self.service: str = pool.service_name
        self.primary = Endpoint.of(SSLConnection if secure else Connection, pool.connection_kwargs)
        self.endpoints = [Endpoint.of_pool(each.connection_pool) for each in manager.sentinels]
        self._least_peers: int = manager.min_other_sentinels
        self._forced_host: str | None = getattr(manager, "_force_master_ip", None)

    async def find_primary(self, timeout: float) -> Endpoint:
        connections: Connections = {}
        try:
            return await self.ask_all(connections, timeout)
        finally:
            for connection in connections.values():
                await hang_up(connection)

    async def ask_all(self, connections: Connections, timeout: float) -> Endpoint:
        """The newest answer, since a sentinel that is cut off goes on naming the old primary."""
        found: list[Endpoint] = []
        failure: BaseException = RedisConnectionError("no sentinel was given")
        tasks = [asyncio.create_task(self._ask(e, connections, timeout)) for e in self.endpoints]
        pending = set(tasks)
        try:
            while pending:
                done, pending = await asyncio.wait(
                    pending,
                    timeout=WAIT_FOR_THE_REST if found else None,
                    return_when=asyncio.FIRST_COMPLETED,
                )
                if not done:
                    break
                for task in done:
                    if (error := task.exception()) is None:
                        found.append(task.result())
                    else:
                        failure = error
        finally:
            for task in pending:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        if not found:
            raise failure
        return max(found, key=lambda each: each.epoch)

    async def _ask(self, sentinel: Endpoint, connections: Connections, timeout: float) -> Endpoint:
        async with within(timeout):
            if (connection := connections.pop(sentinel.address, None)) is not None:
                with suppress(*FAILURES):  # it may have been closed while it was idle
                    return await self._ask_on(connection, sentinel, connections)
            return await self._ask_on(await sentinel.connect(timeout), sentinel, connections)

    async def _ask_on(
        self, connection: AbstractConnection, sentinel: Endpoint, connections: Connections
    ) -> Endpoint:
        try:
            fields = await ask(connection, "SENTINEL", "MASTER", self.service)
            state = dict(zip(fields[::2], fields[1::2], strict=True))
            if (peers := int(state[b"num-other-sentinels"])) < self._least_peers:
                raise RedisConnectionError(
                    f"the sentinel at {sentinel.address} knows {peers} others, and "
                    f"min_other_sentinels is {self._least_peers}"
                )
            # The state has the old address until the last replica has been told of a failover.
            host, port = await ask(connection, "SENTINEL", "GET-MASTER-ADDR-BY-NAME", self.service)
        except BaseException:
            await hang_up(connection)
            raise
        if connections.setdefault(sentinel.address, connection) is not connection:
            await hang_up(connection)  # the sentinel is listed twice
        epoch = int(state[b"config-epoch"])
        return self.primary.at(self._forced_host or host.decode(), int(port), epoch)


class Follower:
    """Checks, beside the traffic and only while there is some, who the primary is.

    A primary that the sentinels cannot reach is never told that it has been replaced, and goes on
    renewing leases for whoever is still connected to it.
    """

    def __init__(
        self, sentinels: Sentinels, on_answer: Callable[[Endpoint], Awaitable[None]]
    ) -> None:
        self._sentinels = sentinels
        self._on_answer = on_answer
        self._connections: Connections = {}
        self._due = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def check_soon(self) -> None:
        self._due.set()
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(
                self._run(), name="aiolocks sentinels", context=Context()
            )

    async def close(self) -> None:
        if self._task is not None and self._task.cancel():
            await asyncio.wait([self._task])
        while self._connections:
            await hang_up(self._connections.popitem()[1])

    async def _run(self) -> None:
        while self._due.is_set():
            self._due.clear()
            try:
                primary = await self._sentinels.ask_all(self._connections, CHECK_TIMEOUT)
            except Exception as error:  # a credential provider may raise anything
                log.debug("no sentinel answers (%s), so the primary stays", type(error).__name__)
            else:
                await self._on_answer(primary)
            await clock.sleep(CHECK_EVERY)
