"""Finds the servers that the user's URL, client or ARQ settings point to.

Only the client's settings are used. Its pool is tied to one event loop and one process, may be
bounded, and retries and times out by rules that do not suit a lock.
"""

import asyncio
import re
from typing import Any, Protocol

from redis.asyncio import Redis, RedisCluster
from redis.asyncio.sentinel import Sentinel, SentinelConnectionPool
from redis.crc import key_slot
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import ResponseError

from .endpoint import FAILURES, Endpoint, ask, hang_up
from .sentinels import Sentinels
from .watchdog import within

__all__ = ["FAILURES", "Endpoint", "Servers"]

HEAD_START = 0.25  # how long a seed is asked alone before the next one is asked as well

_LAST_SLOT = 16383
_MOVED = re.compile(r"(MOVED )?\d+ \S*:\d+")


class ServerSettings(Protocol):
    """ARQ's `RedisSettings`, which cannot be imported where ARQ is not installed."""

    database: int
    sentinel_master: str


class Servers:
    """One server, a primary that sentinels name, or a cluster."""

    def __init__(self, redis: object) -> None:
        self.cluster = False
        self.sentinels: Sentinels | None = None
        self.warned_of_eviction = False
        self._remap: Any = None
        self._slots_refusal: str | None = None
        if _is_arq_settings(redis):
            redis = _client_for_arq(redis)
        if isinstance(redis, str):
            self._primary = Endpoint.of_url(redis.strip())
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
            self.sentinels = Sentinels(pool)
            self._primary, self._seeds = self.sentinels.primary, self.sentinels.endpoints
        else:
            self._primary = Endpoint.of_pool(pool)
            self._seeds = [self._primary]
        self.address = (
            f"sentinel:{self.sentinels.service}" if self.sentinels else self._primary.address
        )
        self.addresses = [each.address for each in self._seeds] if self.cluster else [self.address]
        self.database = int(self._primary.settings.get("db") or 0)

    def explain(self, error: BaseException) -> str:
        """The error as one line that is safe to print."""
        text = " ".join(str(error).split()) or "no reply in time"
        if self._slots_refusal and _MOVED.fullmatch(text):
            text = f"the key is on another node, and CLUSTER SLOTS fails: {self._slots_refusal}"
        for endpoint in (self._primary, *self._seeds):
            if password := endpoint.settings.get("password"):
                text = text.replace(str(password), "***")
        return text

    async def primary_for(self, key: str, timeout: float) -> Endpoint:
        """The primary that has `key` now."""
        slot = key_slot(key.encode())
        for first, last, endpoint in await self._slots(timeout):
            if first <= slot <= last:
                return endpoint
        raise RedisConnectionError(f"no node of the cluster serves slot {slot}")

    async def primaries(self, timeout: float) -> list[Endpoint]:
        return list({each.address: each for _, _, each in await self._slots(timeout)}.values())

    async def _slots(self, timeout: float) -> list[tuple[int, int, Endpoint]]:
        if self.sentinels:
            return [(0, _LAST_SLOT, await self.sentinels.find_primary(timeout))]
        if self.cluster:
            try:
                return await self._cluster_slots(timeout)
            except ResponseError as error:
                # A server that shards behind one address has slots, and routes them by itself.
                self._slots_refusal = str(error)
        return [(0, _LAST_SLOT, self._primary)]

    async def _cluster_slots(self, timeout: float) -> list[tuple[int, int, Endpoint]]:
        async with within(timeout):
            seed, ranges = await self._ask_the_seeds(timeout)
        slots, known = [], {}
        for first, last, *nodes in ranges:
            endpoints = [self._node(seed, host, port) for host, port, *_ in nodes]
            slots.append((first, last, endpoints[0]))
            known.update({each.address: each for each in endpoints})
        # The seed that answered is asked first next time.
        self._seeds = list(({each.address: each for each in (seed, *self._seeds)} | known).values())
        self._slots_refusal = None
        return slots

    def _node(self, asked: Endpoint, host: bytes | None, port: int) -> Endpoint:
        # No host means the one that was asked.
        address = (host.decode() if host else asked.settings["host"], port)
        return self._primary.at(*(self._remap(address) if self._remap else address))

    async def _ask_the_seeds(self, timeout: float) -> tuple[Endpoint, Any]:
        """The first answer. Every seed is asked within half of `timeout`, however many hang."""
        seeds, tasks = list(self._seeds), []
        head_start = min(HEAD_START, timeout / 2 / len(seeds))
        pending: set[asyncio.Task[tuple[Endpoint, Any]]] = set()
        try:
            while seeds or pending:
                if seeds:
                    tasks.append(asyncio.create_task(_ask_for_slots(seeds.pop(0), timeout)))
                    pending.add(tasks[-1])
                done, pending = await asyncio.wait(
                    pending,
                    timeout=head_start if seeds else None,
                    return_when=asyncio.FIRST_COMPLETED,
                )
                for task in done:
                    if task.exception() is None:
                        return task.result()
            return tasks[-1].result()  # they all failed, so this raises
        finally:
            for task in pending:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


async def _ask_for_slots(seed: Endpoint, timeout: float) -> tuple[Endpoint, Any]:
    connection = await seed.connect(timeout)
    try:
        if ranges := await ask(connection, "CLUSTER", "SLOTS"):
            return seed, ranges
        raise RedisConnectionError(f"the node at {seed.address} knows of no slots")
    finally:
        await hang_up(connection)


def _is_arq_settings(value: object) -> bool:
    names = {(kind.__module__, kind.__name__) for kind in type(value).__mro__}
    return ("arq.connections", "RedisSettings") in names


def _client_for_arq(settings: Any) -> object:
    """The client that `arq.create_pool` would make, as far as a lock uses it."""
    options = {"db": settings.database, "username": settings.username}
    options |= {"password": settings.password, "ssl": settings.ssl}
    if settings.ssl:
        options |= {name: each for name, each in vars(settings).items() if name.startswith("ssl_")}
    if isinstance(settings.host, str) == bool(settings.sentinel):
        raise ValueError(
            "RedisSettings.host must be a list of (host, port) with sentinel=True, "
            "and a str without"
        )
    if settings.sentinel:
        sentinel: Any = Sentinel(settings.host, **options)  # type: ignore[no-untyped-call,unused-ignore]
        return sentinel.master_for(settings.sentinel_master)
    path = settings.unix_socket_path
    return Redis(host=settings.host, port=settings.port, unix_socket_path=path, **options)


def _not_a_client(value: object) -> str:
    kind = type(value)
    if kind.__name__ == "Sentinel":
        return "redis must be a client: pass redis.asyncio.Sentinel(...).master_for(name)"
    if kind.__module__ in ("redis.client", "redis.cluster"):
        return f"redis is a synchronous client: use redis.asyncio.{kind.__name__} or a URL"
    return (
        "redis must be a URL or a redis.asyncio client, or ARQ's RedisSettings, "
        f"not {kind.__name__}"
    )
