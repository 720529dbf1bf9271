"""What a `Locks` has running in one event loop, and where each notice from Redis goes."""

import asyncio
from collections.abc import Coroutine
from typing import Any, Protocol

import anyio

from ..events import Overtaken
from ..listeners import Listeners
from ..store.layout import Layout
from ..store.link import FLUSH_TIMEOUT
from ..store.replies import Call
from ..store.servers import Servers
from ..store.store import MakeStore
from .alarms import Alarms
from .renewer import Renewer

CLEAN_UP_TIMEOUT = 0.25


class Waiting(Protocol):
    def granted(self, fence: int) -> None: ...
    def ask_again(self) -> None: ...


class Serving(Protocol):
    queues: list[str]

    @property
    def has_room(self) -> bool: ...
    def ring(self, shard: str | None) -> None: ...
    def receive(self, call: Call) -> None: ...


class LoopState:
    def __init__(
        self, make_store: MakeStore, servers: Servers, layout: Layout, listeners: Listeners
    ) -> None:
        self.listeners = listeners
        self.renewer = Renewer()
        self.waiters: dict[str, Waiting] = {}
        self.inboxes: list[Serving] = []
        self.store = make_store(servers, layout, self)
        self.alarms = Alarms(self.store, lambda: bool(self.waiters or self.inboxes))
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = False

    @property
    def in_use(self) -> bool:
        return bool(self.waiters or self.inboxes or self.renewer.kept)

    def serve(self, inboxes: list[Serving]) -> None:
        self.inboxes = inboxes
        channels = (self.store.layout.queue_channel(q) for each in inboxes for q in each.queues)
        self.store.link.subscriber.listen_to(channels)

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run a clean-up that must not depend on the task that needs it."""
        task = self.store.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def drain(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=FLUSH_TIMEOUT)
        await self.store.link.flush()

    async def close(self) -> None:
        self._closed = True
        self.renewer.stop()
        try:
            await self.store.link.close()
        finally:
            self.alarms.stop()
        await self.listeners.drain(timeout=1.0)

    # For the store

    def served_queues(self) -> list[str]:
        return [queue for inbox in self.inboxes if inbox.has_room for queue in inbox.queues]

    def granted(self, token: str, fence: int) -> None:
        if (waiter := self.waiters.get(token)) is not None:
            waiter.granted(fence)

    def turn_came(self, token: str) -> None:
        if (waiter := self.waiters.get(token)) is not None:
            waiter.ask_again()

    def taken(self, token: str) -> None:
        self.turn_came(token)
        for item in list(self.renewer.kept):
            item.taken(token)

    def line_due(self, shard: str, seconds: float) -> None:
        self.alarms.set(shard, seconds)

    def call_due(self, queue: str, shard: str) -> None:
        for inbox in self.inboxes:
            if queue in inbox.queues:
                inbox.ring(shard)

    def called(self, call: Call) -> None:
        if served := [inbox for inbox in self.inboxes if call.queue in inbox.queues]:
            max(served, key=lambda inbox: inbox.has_room).receive(call)
        else:  # our worker has stopped since it asked
            self.store.share(call.shard, call.queue, call.id)

    def overtaken(self, key: str, job: str, job_id: str) -> None:
        self.listeners.emit(Overtaken(key, job, job_id))

    def catch_up(self) -> None:
        if self._closed:
            return
        for waiter in self.waiters.values():
            waiter.ask_again()
        for inbox in self.inboxes:
            inbox.ring(None)
        self.renewer.tend_all()
        self.alarms.sweep_all()


async def briefly(clean_up: asyncio.Future[Any]) -> None:
    """Wait a moment for a clean-up while unwinding. It goes ahead whether or not we wait."""
    with anyio.CancelScope(shield=True):
        await asyncio.wait([clean_up], timeout=CLEAN_UP_TIMEOUT)
