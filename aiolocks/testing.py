"""Helpers for the tests of programs that use aiolocks. Each is a plain `with` block."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import count
from typing import Any

from redis.asyncio import Redis, RedisCluster

from .events import Event, EventName
from .locks import Locks, space_of
from .store.layout import Layout
from .store.link import Link
from .store.pipe import Decode
from .store.script import CHAINED
from .store.servers import Servers
from .store.store import Answer, Client, MakeStore, Store
from .store.survey import ServerInfo

__all__ = ["bypass", "capture", "use_server"]

_fences = count(1)

# What each operation says when nothing is in its way, where that is not simply True.
_REPLIES = {
    **dict.fromkeys(("line.sweep", "calls.take", "order.tend", "operator.list_line"), False),
    "operator.inspect": [[], 0],
    "rates.inspect": [0, 0, []],
    "debounce.check": 0,
    "messages.begin": "first",
}


def use_server(
    locks: Locks, redis: "str | Redis | RedisCluster", *, namespace: str | None = None
) -> AbstractContextManager[Locks]:
    """Point `locks`, and every job that it has decorated, at another server."""
    layout = space_of(locks).layout if namespace is None else Layout(namespace)
    return _pointed_at(locks, Servers(redis), layout, Store)


def bypass(locks: Locks) -> AbstractContextManager[Locks]:
    """Grant every lock and claim at once, with no Redis. Nothing is kept out or dropped.

    `force_release` still works, and is the way to make a lease lost.
    """
    space = space_of(locks)
    return _pointed_at(locks, space.servers, space.layout, _Bypass().store)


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
    locks: Locks, servers: Servers, layout: Layout, store: MakeStore
) -> Iterator[Locks]:
    space = space_of(locks)
    before = space.servers, space.layout, space.make_store
    space.point_at(servers, layout, store)
    try:
        yield locks
    finally:
        space.point_at(*before)


class _Bypass:
    """Stands in for Redis. It remembers the holders, so that `force_release` can find them."""

    def __init__(self) -> None:
        self._holders: dict[str, dict[str, tuple[int, Link]]] = {}  # by key and token

    def store(self, servers: Servers, layout: Layout, client: Client) -> Store:
        return _NoStore(servers, layout, client, partial(_NoLink, self))

    def reply(self, link: Link, operation: Sequence[Any]) -> object:
        match operation:
            case ["locks.enter", _, key, token, *_]:
                self._holders.setdefault(key, {})[token] = (fence := next(_fences)), link
                return str(fence)
            case ["locks.renew", _, key, token, *_]:
                return token in self._holders.get(key, ())
            case ["locks.release", _, key, token, *_]:
                return self._holders.get(key, {}).pop(token, None) is not None
            case ["operator.inspect", _, key, "lock:"]:
                return [[self._row(key, token) for token in list(self._holders.get(key, ()))], 0]
            case ["operator.restore", _, key, token]:
                return token in self._holders.get(key, ()) and [60_000, self._row(key, token)]
            case ["operator.force", _, key, _, tokens, _]:
                for token in tokens:
                    _, owner = self._holders[key].pop(token, (0, link))
                    if not owner.loop.is_closed():
                        owner.loop.call_soon_threadsafe(owner.receive, [["lost", token]], ())
            case ["rates.enter", *_]:
                return str(next(_fences))
        return _REPLIES.get(operation[0], True)

    def _row(self, key: str, token: str) -> list[object]:
        return [token, self._holders[key][token][0], "0@bypass", None, None, 0, 60_000]


class _NoLink(Link):
    def __init__(self, server: _Bypass, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._server = server
        self.subscriber.start = lambda: None  # type: ignore[method-assign]

    def submit(
        self,
        operation: Sequence[Any],
        decode: Decode | None = None,
        try_for: float = 0,
        body: bytes | None = None,
    ) -> Answer[Any]:
        operation = (operation[0].removeprefix(CHAINED), *operation[1:])
        answer, reply = self.loop.create_future(), self._server.reply(self, operation)
        # After any notice, as from a real server.
        self.loop.call_soon(_answer, answer, decode(reply) if decode else reply)
        return answer


class _NoStore(Store):
    async def describe_servers(self) -> list[ServerInfo]:
        return []

    async def scan_keys(self, kind: str, pattern: str) -> AsyncIterator[list[str]]:
        yield []


def _answer(answer: Answer[Any], result: object) -> None:
    if not answer.done():
        answer.set_result(result)
