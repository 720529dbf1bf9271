"""What a `Locks` has running in one event loop, and where each note from Redis goes."""

import asyncio
from collections.abc import Coroutine
from typing import Any, Protocol

import anyio

from ..events import Overtaken
from ..listeners import Listeners
from ..store.link import FLUSH_TIMEOUT
from ..store.store import Answer, Store
from .alarms import Alarms
from .keeper import Keeper

CLEAN_UP_TIMEOUT = 0.25


class Waiting(Protocol):
    def wake(self, fence: int | None) -> None: ...


class Serving(Protocol):
    @property
    def has_room(self) -> bool: ...
    def ring(self, shard: str | None) -> None: ...
    def receive(self, *call: Any) -> None: ...


class Runtime:
    def __init__(self, store: Store, listeners: Listeners) -> None:
        self.store = store
        self.listeners = listeners
        self.keeper = Keeper()
        self.waiters: dict[str, Waiting] = {}
        self.inboxes: list[tuple[str, Serving]] = []
        self.alarms = Alarms(store, lambda: bool(self.waiters or self.inboxes))
        self._tasks: set[asyncio.Task[None]] = set()
        store.on_note = self._route
        store.on_gap = self._catch_up
        store.served = lambda: [queue for queue, inbox in self.inboxes if inbox.has_room]

    @property
    def in_use(self) -> bool:
        return bool(self.waiters or self.inboxes or self.keeper.kept)

    def serve(self, inboxes: list[tuple[str, Serving]]) -> None:
        self.inboxes = inboxes
        self.store.link.subscriber.listen_to(self.store.layout.queue_channel(q) for q, _ in inboxes)

    def spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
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
        self.store.on_gap = lambda: None
        self.keeper.stop()
        try:
            await self.store.link.close()
        finally:
            self.alarms.stop()
        await self.listeners.drain(timeout=1.0)

    def _route(self, note: list[Any]) -> None:
        match note:
            case ["grant", token, fence] if token in self.waiters:
                self.waiters[token].wake(int(fence))
            case ["call", queue, *call]:
                # A call that nobody takes comes due again.
                if served := [inbox for name, inbox in self.inboxes if name == queue]:
                    max(served, key=lambda inbox: inbox.has_room).receive(*call)
            case ["ring", queue, shard]:
                for name, inbox in self.inboxes:
                    if name == queue:
                        inbox.ring(shard)
            case ["alarm", shard, milliseconds]:
                self.alarms.set(shard, milliseconds)
            case ["lost", token]:
                loser: Any = self.waiters.get(token) or self.keeper.kept.get(token)
                if loser is not None:
                    loser.lose("taken")
            case ["overtaken", key, job, job_id]:
                self.listeners.emit(Overtaken(key, job, job_id))

    def _catch_up(self) -> None:
        for waiter in self.waiters.values():
            waiter.wake(None)
        for _, inbox in self.inboxes:
            inbox.ring(None)
        self.keeper.tend_all()
        self.alarms.sweep_all()


async def briefly(answer: Answer) -> None:
    """Wait a moment for a clean-up while unwinding. It goes ahead whether or not we wait."""
    with anyio.CancelScope(shield=True):
        await asyncio.wait([answer], timeout=CLEAN_UP_TIMEOUT)
