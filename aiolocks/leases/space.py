"""The locks of one namespace on one Redis: their settings, and their state in each event loop."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from typing import Protocol
from weakref import WeakSet, ref

from ..listeners import Listeners
from ..store.layout import Layout
from ..store.servers import Servers
from ..store.store import MakeStore, Store
from .loop_state import LoopState

_spaces: WeakSet[LockSpace] = WeakSet()
_inherited: list[object] = []


class Catalog(Protocol):
    """A framework's registry of jobs, which can grow at any time."""

    def register_new_jobs(self) -> None: ...


class LockSpace:
    def __init__(self, servers: Servers, layout: Layout, ttl: float) -> None:
        self.servers = servers
        self.layout = layout
        self.ttl = ttl
        self.listeners = Listeners()
        self.make_store: MakeStore = Store
        self._catalogs: list[ref[Catalog]] = []  # not a WeakSet, which is slow to go through
        self.loop_states: dict[asyncio.AbstractEventLoop, LoopState] = {}
        self._closers: dict[LoopState, AsyncGenerator[None]] = {}
        _spaces.add(self)

    @property
    def identity(self) -> tuple[str, int, str]:
        """Equal for two objects that stand for the same locks."""
        return self.servers.address, self.servers.database, self.layout.namespace

    def add_catalog(self, catalog: Catalog) -> None:
        self._catalogs = [*(each for each in self._catalogs if each() is not None), ref(catalog)]

    def register_new_jobs(self) -> None:
        for each in self._catalogs:
            if (catalog := each()) is not None:
                catalog.register_new_jobs()

    def loop_state(self) -> LoopState:
        loop = asyncio.get_running_loop()
        return self.loop_states.get(loop) or self._start(loop)

    async def aclose(self) -> None:
        if (loop_state := self.loop_states.get(asyncio.get_running_loop())) is not None:
            await loop_state.drain()
            # Closing under a holder would let its lock lapse, so then it waits for the loop's end.
            if not loop_state.in_use and (closer := self._closers.pop(loop_state, None)):
                await closer.aclose()

    def point_at(self, servers: Servers, layout: Layout, make_store: MakeStore) -> None:
        """Use these from now on, in every event loop."""
        self.servers, self.layout, self.make_store = servers, layout, make_store
        while self.loop_states:
            loop, loop_state = self.loop_states.popitem()
            if not loop.is_closed():
                loop.call_soon_threadsafe(self._retire, loop_state)

    def _retire(self, loop_state: LoopState) -> None:
        if not loop_state.in_use and (closer := self._closers.pop(loop_state, None)):
            loop_state.spawn(closer.aclose())

    def _start(self, loop: asyncio.AbstractEventLoop) -> LoopState:
        for dead in [each for each in list(self.loop_states) if each.is_closed()]:
            self._closers.pop(self.loop_states.pop(dead), None)
        loop_state = LoopState(self.make_store, self.servers, self.layout, self.listeners)
        self.loop_states[loop] = loop_state
        self._closers[loop_state] = closer = self._close_with_loop(loop_state)
        with suppress(StopIteration):
            closer.asend(None).send(None)
        return loop_state

    async def _close_with_loop(self, loop_state: LoopState) -> AsyncGenerator[None]:
        # A loop closes its async generators last, after its cancelled tasks queued their releases.
        try:
            yield
        finally:
            self._closers.pop(loop_state, None)
            if self.loop_states.get(loop_state.store.loop) is loop_state:
                del self.loop_states[loop_state.store.loop]
            await loop_state.close()


def _forget_the_parent() -> None:
    for space in _spaces:
        # Kept for ever: collecting them would close sockets that the parent still polls.
        _inherited.append((space.loop_states, space._closers))
        space.loop_states, space._closers = {}, {}


def after_fork(callback: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)


after_fork(_forget_the_parent)
