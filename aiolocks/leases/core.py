"""The settings of a `Locks`, and a runtime for each event loop that uses it."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from weakref import WeakSet

from ..listeners import Listeners
from ..store.layout import Layout
from ..store.servers import Servers
from ..store.store import Store
from .runtime import Runtime

_cores: "WeakSet[Core]" = WeakSet()
_inherited: list[object] = []


class Core:
    def __init__(self, servers: Servers, layout: Layout, ttl: float) -> None:
        self.servers = servers
        self.layout = layout
        self.ttl = ttl
        self.listeners = Listeners()
        self.store_class = Store
        self.runtimes: dict[asyncio.AbstractEventLoop, Runtime] = {}
        self._closers: dict[Runtime, AsyncGenerator[None, None]] = {}
        _cores.add(self)

    @property
    def identity(self) -> tuple[str, int, str]:
        """Equal for two objects that stand for the same locks."""
        return self.servers.address, self.servers.database, self.layout.namespace

    def runtime(self) -> Runtime:
        loop = asyncio.get_running_loop()
        return self.runtimes.get(loop) or self._start(loop)

    async def aclose(self) -> None:
        if (runtime := self.runtimes.get(asyncio.get_running_loop())) is not None:
            await runtime.drain()
            # Closing under a holder would let its lock lapse, so then it waits for the loop's end.
            if not runtime.in_use and (closer := self._closers.pop(runtime, None)):
                await closer.aclose()

    def point_at(self, servers: Servers, layout: Layout, store_class: type[Store]) -> None:
        """Use these from now on, in every event loop."""
        self.servers, self.layout, self.store_class = servers, layout, store_class
        while self.runtimes:
            loop, runtime = self.runtimes.popitem()
            if not loop.is_closed():
                loop.call_soon_threadsafe(self._retire, runtime)

    def _retire(self, runtime: Runtime) -> None:
        if not runtime.in_use and (closer := self._closers.pop(runtime, None)):
            runtime.spawn(closer.aclose())

    def _start(self, loop: asyncio.AbstractEventLoop) -> Runtime:
        for dead in [each for each in list(self.runtimes) if each.is_closed()]:
            self._closers.pop(self.runtimes.pop(dead), None)
        runtime = Runtime(self.store_class, self.servers, self.layout, self.listeners)
        self.runtimes[loop] = runtime
        self._closers[runtime] = closer = self._close_with_loop(runtime)
        with suppress(StopIteration):
            closer.asend(None).send(None)
        return runtime

    async def _close_with_loop(self, runtime: Runtime) -> AsyncGenerator[None, None]:
        # A loop closes its async generators last, after its cancelled tasks queued their releases.
        try:
            yield
        finally:
            self._closers.pop(runtime, None)
            if self.runtimes.get(runtime.store.loop) is runtime:
                del self.runtimes[runtime.store.loop]
            await runtime.close()


def _forget_the_parent() -> None:
    for core in _cores:
        # Kept for ever: collecting them would close sockets that the parent still polls.
        _inherited.append((core.runtimes, core._closers))
        core.runtimes, core._closers = {}, {}


def after_fork(callback: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)


after_fork(_forget_the_parent)
