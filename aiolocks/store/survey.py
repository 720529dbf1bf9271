"""Questions for whole servers rather than for one key, each on a connection of its own."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import ResponseError

from .endpoint import FAILURES, Endpoint, ask, hang_up
from .failures import Failure
from .servers import Servers
from .watchdog import within

log = logging.getLogger("aiolocks")

TIMEOUT = 3.0

Ask = Callable[..., Awaitable[Any]]


@dataclass(frozen=True, slots=True)
class ServerInfo:
    """What INFO says, since managed servers forbid CONFIG. Empty if INFO is forbidden too."""

    address: str
    fields: dict[str, str]

    @property
    def tells_eviction_policy(self) -> bool:
        return "maxmemory_policy" in self.fields

    @property
    def eviction_policy(self) -> str | None:
        """The policy, if it is known that keys can be evicted."""
        policy = self.fields.get("maxmemory_policy", "noeviction")
        return None if policy == "noeviction" or self.fields.get("maxmemory") == "0" else policy

    @property
    def has_aof(self) -> bool:
        return self.fields.get("aof_enabled") == "1"

    @property
    def keeps_messages(self) -> bool:
        evicts_any_key = (self.eviction_policy or "").startswith("allkeys")
        return self.has_aof and self.tells_eviction_policy and not evicts_any_key


@asynccontextmanager
async def visit(servers: Servers, endpoint: Endpoint) -> AsyncIterator[Ask]:
    async def question(*command: str | bytes | int) -> Any:
        async with within(TIMEOUT):
            return await ask(connection, *command)

    try:
        connection = await endpoint.connect(TIMEOUT)
        try:
            yield question
        finally:
            await hang_up(connection)
    except FAILURES as error:
        raise Failure.of(error, servers).error() from None


async def primaries(servers: Servers) -> list[Endpoint]:
    try:
        return await servers.primaries(TIMEOUT)
    except FAILURES as error:
        raise Failure.of(error, servers).error() from None


async def _read_info(question: Ask, address: str, *section: str) -> ServerInfo:
    try:
        lines = (await question("INFO", *section)).decode(errors="replace").splitlines()
    except ResponseError:
        lines = []
    return ServerInfo(address, dict(line.split(":", 1) for line in lines if ":" in line))


async def describe(servers: Servers) -> list[ServerInfo]:
    found = []
    for endpoint in await primaries(servers):
        async with visit(servers, endpoint) as question:
            found.append(await _read_info(question, endpoint.address))
    return found


async def warn_of_eviction(servers: Servers, connection: AbstractConnection) -> None:
    info = await _read_info(partial(ask, connection), servers.address, "memory")
    if info.eviction_policy and not servers.warned_of_eviction:
        servers.warned_of_eviction = True
        log.warning(
            "Redis at %s may evict locks when it is full: maxmemory-policy is %s, and should be "
            "noeviction",
            info.address,
            info.eviction_policy,
        )


async def scan_names(servers: Servers, glob: str) -> AsyncIterator[list[str]]:
    """The matching Redis keys, a page at a time and each once."""
    seen: set[bytes] = set()
    for endpoint in await primaries(servers):
        async with visit(servers, endpoint) as question:
            cursor = b""
            while cursor != b"0":
                cursor, names = await question("SCAN", cursor or 0, "MATCH", glob, "COUNT", 1000)
                if fresh := set(names) - seen:
                    seen |= fresh
                    yield [name.decode() for name in fresh]
