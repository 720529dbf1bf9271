"""Helpers for the tests of programs that use aiolocks. Each is a plain `with` block."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from typing import Any

from redis.asyncio import Redis, RedisCluster

from .events import Event, EventName
from .locks import Locks, space_of
from .store.layout import Layout
from .store.link import Link
from .store.pipe import Decode
from .store.servers import Servers
from .store.store import Answer, Store
from .store.survey import ServerInfo

__all__ = ["bypass", "capture", "use_server"]

_fences = count(1)


def use_server(
    locks: Locks, redis: "str | Redis | RedisCluster", *, namespace: str | None = None
) -> AbstractContextManager[Locks]:
    """Point `locks`, and every job that it has decorated, at another server."""
    layout = space_of(locks).layout if namespace is None else Layout(namespace)
    return _pointed_at(locks, Servers(redis), layout, Store)


def bypass(locks: Locks) -> AbstractContextManager[Locks]:
    """Grant every lock and claim at once, with no Redis. Nothing is kept out or dropped."""
    space = space_of(locks)
    return _pointed_at(locks, space.servers, space.layout, _NoStore)


@contextmanager
def capture(locks: Locks, *names: EventName) -> Iterator[list[Event]]:
    """A list that gathers the events with these names, or all of them."""
    events: list[Event] = []
    listeners = space_of(locks).listeners
    wanted = {each for name in names or ["*"] for each in listeners.names(name)}
    for name in wanted:
        listeners.add(name, events.append)
    try:
        yield events
    finally:
        listeners.remove("*", events.append)


@contextmanager
def _pointed_at(
    locks: Locks, servers: Servers, layout: Layout, store: type[Store]
) -> Iterator[Locks]:
    space = space_of(locks)
    before = space.servers, space.layout, space.store_class
    space.point_at(servers, layout, store)
    try:
        yield locks
    finally:
        space.point_at(*before)


class _NoLink(Link):
    def submit(
        self,
        operation: Sequence[Any],
        decode: Decode | None = None,
        try_for: float = 0,
        body: bytes | None = None,
    ) -> Answer[Any]:
        answer, reply = self.loop.create_future(), _agree_to(operation)
        answer.set_result(decode(reply) if decode else reply)
        return answer


class _NoStore(Store):
    def _connect(self) -> Link:
        link = _NoLink(self.servers, self.layout, self)
        link.subscriber.start = lambda: None  # type: ignore[method-assign]
        return link

    async def describe_servers(self) -> list[ServerInfo]:
        return []

    async def scan_keys(self, kind: str, pattern: str) -> AsyncIterator[list[str]]:
        yield []


def _agree_to(operation: Sequence[Any]) -> object:
    match operation:
        case ["locks.enter" | "rates.enter", *_]:
            return str(next(_fences))
        case ["line.sweep" | "calls.take" | "order.tend" | "operator.list_line", *_]:
            return False
        case ["rates.inspect", *_]:
            return [0, 0, []]
        case ["messages.begin", *_]:
            return "first"
        case ["operator.inspect", *_]:
            return [[], 0]
        case ["operator.restore", _, _, token]:
            return [60_000, [token, next(_fences), "0@bypass", None, None, 0, 60_000]]
    return True
