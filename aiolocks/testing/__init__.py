"""Helpers for the tests of programs that use aiolocks. Each is a plain `with` block."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from redis.asyncio import Redis, RedisCluster

from ..events import Event, EventName
from ..locks import Locks, space_of
from ..store.layout import Layout
from ..store.servers import Servers
from ..store.store import MakeStore, Store
from .lenient import LenientStore
from .virtual import Clock

__all__ = ["Clock", "bypass", "capture", "in_memory", "use_server"]

# While `in_memory` blocks are open: their one clock, and what stands in for each real server.
_clocks: list[Clock] = []
_stand_ins: dict[tuple[str, int], Servers] = {}


@contextmanager
def in_memory(locks: Locks) -> Iterator[Clock]:
    """Run the real rules on an empty store in this process, by a clock that the test moves.

    It needs the extra `testing`. Blocks that are open together share the clock, and share the store
    if their `Locks` have the same server.
    """
    space = space_of(locks)
    with ExitStack() as stack:
        if (where := (space.servers.address, space.servers.database)) not in _stand_ins:
            _stand_ins[where] = _empty_server()
            stack.callback(_stand_ins.pop, where)
        if not _clocks:
            _clocks.append(Clock())
            stack.callback(_clocks.pop)
            stack.enter_context(_clocks[0].in_use())
        _clocks[0].spaces.append(space)
        stack.enter_context(_pointed_at(locks, _stand_ins[where], space.layout, Store))
        yield _clocks[0]


def use_server(
    locks: Locks, redis: str | Redis | RedisCluster, *, namespace: str | None = None
) -> AbstractContextManager[Locks]:
    """Point `locks`, and every job that it has decorated, at another server."""
    layout = space_of(locks).layout if namespace is None else Layout(namespace)
    return _pointed_at(locks, Servers(redis), layout, Store)


def bypass(locks: Locks) -> AbstractContextManager[Locks]:
    """Grant every lock, claim and rate at once, with no Redis. Nothing is kept out or dropped.

    It needs the extra `testing`. `force_release` still works, and is the way to make a lease lost.
    """
    return _pointed_at(locks, _empty_server(), space_of(locks).layout, LenientStore)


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


def _empty_server() -> Servers:
    # Imported here, so that the other helpers work without the extra.
    from .connection import Connection
    from .server import Server

    return Servers(Redis(connection_pool=Connection.pool(Server())))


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
