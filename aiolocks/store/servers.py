"""Opens connections of our own to wherever the user's URL or client points.

Only the client's settings are used. Its pool is tied to one event loop and one process, may be
bounded, and retries and times out by rules that do not suit a lock.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from redis.asyncio import ConnectionPool, Redis, RedisCluster
from redis.asyncio.connection import AbstractConnection, Connection, SSLConnection, parse_url
from redis.asyncio.sentinel import SentinelConnectionPool
from redis.crc import key_slot
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import RedisError

FAILURES = (RedisError, OSError)

_SETTINGS = ("host", "port", "path", "db", "username", "password", "credential_provider")
_SETTING_PREFIXES = ("ssl_", "socket_keepalive", "socket_type", "client_name", "redis_connect")


async def ask(connection: AbstractConnection, *command: str | bytes | int) -> Any:
    await connection.send_command(*command)
    return await connection.read_response()


async def hang_up(connection: AbstractConnection) -> None:
    with suppress(*FAILURES):
        await connection.disconnect(nowait=True)


class Endpoint(NamedTuple):
    """What it takes to connect to one server."""

    connection_class: Any
    settings: dict[str, Any]

    @classmethod
    def of(cls, connection_class: Any, settings: Mapping[str, Any]) -> "Endpoint":
        kept = {
            name: value
            for name, value in settings.items()
            if name in _SETTINGS or name.startswith(_SETTING_PREFIXES)
        }
        return cls(connection_class, kept)

    @classmethod
    def of_pool(cls, pool: ConnectionPool) -> "Endpoint":
        return cls.of(pool.connection_class, pool.connection_kwargs)

    @property
    def address(self) -> str:
        host, port = self.settings.get("host", "localhost"), self.settings.get("port", 6379)
        return str(self.settings.get("path") or f"{host}:{port}")

    def at(self, host: str, port: int) -> "Endpoint":
        return Endpoint(self.connection_class, {**self.settings, "host": host, "port": port})

    async def connect(self, timeout: float) -> AbstractConnection:
        connection: AbstractConnection = self.connection_class(
            **self.settings, protocol=2, socket_timeout=None, socket_connect_timeout=None
        )
        try:
            async with asyncio.timeout(timeout):
                await connection.connect()  # type: ignore[no-untyped-call,unused-ignore]
        except BaseException:
            await hang_up(connection)
            raise
        return connection


class Servers:
    """One server, a primary that sentinels name, or a cluster."""

    def __init__(self, redis: object) -> None:
        self.cluster = False
        self.warned_of_eviction = False
        self._service: str | None = None
        self._remap: Any = None
        if isinstance(redis, str):
            self._primary = _parse(redis)
            self._seeds = [self._primary]
        elif isinstance(redis, RedisCluster):
            nodes = redis.nodes_manager.startup_nodes.values()
            self._seeds = [Endpoint.of(n.connection_class, n.connection_kwargs) for n in nodes]
            for seed in self._seeds:
                seed.settings.pop("redis_connect_func", None)  # it belongs to the client
            self._primary = self._seeds[0]
            self._remap = redis.nodes_manager.address_remap
            self.cluster = True
        elif not isinstance(redis, Redis):
            raise TypeError(_not_a_client(redis))
        elif isinstance(pool := redis.connection_pool, SentinelConnectionPool):
            secure = issubclass(pool.connection_class, SSLConnection)
            self._primary = Endpoint.of(
                SSLConnection if secure else Connection, pool.connection_kwargs
            )
            self._service = pool.service_name
            sentinels = pool.sentinel_manager.sentinels
            self._seeds = [Endpoint.of_pool(each.connection_pool) for each in sentinels]
        else:
            self._primary = Endpoint.of_pool(pool)
            self._seeds = [self._primary]
        self.address = f"sentinel:{self._service}" if self._service else self._primary.address
        self.addresses = [each.address for each in self._seeds] if self.cluster else [self.address]
        self.database = int(self._primary.settings.get("db") or 0)

    def explain(self, error: BaseException) -> str:
        """The error as one line that is safe to print."""
        text = " ".join(str(error).split()) or "no reply in time"
        for endpoint in (self._primary, *self._seeds):
            if password := endpoint.settings.get("password"):
                text = text.replace(str(password), "***")
        return text

    async def connect(self, key: str, timeout: float) -> AbstractConnection:
        """A connection to the primary that has `key` now."""
        slot = key_slot(key.encode())
        for first, last, endpoint in await self._slots(timeout):
            if first <= slot <= last:
                return await endpoint.connect(timeout)
        raise RedisConnectionError(f"no node of the cluster serves slot {slot}")

    async def primaries(self, timeout: float) -> list[Endpoint]:
        return list({each.address: each for _, _, each in await self._slots(timeout)}.values())

    async def _slots(self, timeout: float) -> list[tuple[int, int, Endpoint]]:
        if self.cluster:
            return await self._cluster_slots(timeout)
        primary = self._primary
        if self._service:
            question = ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._service)
            host, port = await self._ask_a_seed(timeout, *question)
            primary = primary.at(host.decode(), int(port))
        return [(0, 16383, primary)]

    async def _cluster_slots(self, timeout: float) -> list[tuple[int, int, Endpoint]]:
        slots, known = [], {}
        for first, last, *nodes in await self._ask_a_seed(timeout, "CLUSTER", "SLOTS"):
            endpoints = [self._node(host, port) for host, port, *_ in nodes]
            slots.append((first, last, endpoints[0]))
            known.update({each.address: each for each in endpoints})
        self._seeds = list(({each.address: each for each in self._seeds} | known).values())
        return slots

    def _node(self, host: bytes | None, port: int) -> Endpoint:
        # No host means the one that was asked.
        address = (host.decode() if host else self._seeds[0].settings["host"], port)
        return self._primary.at(*(self._remap(address) if self._remap else address))

    async def _ask_a_seed(self, timeout: float, *question: str) -> Any:
        """The first answer. A seed that gives none goes to the back."""
        failure: Exception = RedisConnectionError(f"no answer to {' '.join(question)}")
        for seed in list(self._seeds):
            try:
                connection = await seed.connect(timeout)
                try:
                    async with asyncio.timeout(timeout):
                        if answer := await ask(connection, *question):
                            return answer
                finally:
                    await hang_up(connection)
            except FAILURES as error:
                failure = error
            self._seeds = [*(each for each in self._seeds if each is not seed), seed]
        raise failure


def _parse(url: str) -> Endpoint:
    try:
        settings: dict[str, Any] = dict(parse_url(url.strip()))
    except ValueError:
        # The parser's own message can quote a piece of the password.
        raise ValueError(
            "the Redis address is not a valid URL: write redis://[user:password@]host[:port][/db], "
            "rediss://... or unix://..., with special characters in the password percent-encoded"
        ) from None
    return Endpoint.of(settings.get("connection_class", Connection), settings)


def _not_a_client(value: object) -> str:
    kind = type(value)
    if kind.__name__ == "Sentinel":
        return "redis must be a client: pass redis.asyncio.Sentinel(...).master_for(name)"
    if kind.__module__ in ("redis.client", "redis.cluster"):
        return f"redis is a synchronous client: use redis.asyncio.{kind.__name__} or a URL"
    return f"redis must be a URL or a redis.asyncio client, not {kind.__name__}"
