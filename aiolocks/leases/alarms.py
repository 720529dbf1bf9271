"""Moves lines on when a holder or a called job has gone silent."""

import asyncio
from collections.abc import Callable
from contextvars import Context
from functools import partial

from ..store.store import Answer, Store


class Alarms:
    """One timer a shard, set to the time that Redis says its next line is due."""

    def __init__(self, store: Store, wanted: Callable[[], bool]) -> None:
        self._store = store
        self._wanted = wanted
        # With their times: uvloop's handle for a time that has passed has no `when`.
        self._timers: dict[str, tuple[float, asyncio.Handle]] = {}

    def set(self, shard: str, milliseconds: float) -> None:
        loop = self._store.loop
        when = loop.time() + milliseconds / 1000 + 0.002
        if shard in self._timers:
            set_for, timer = self._timers[shard]
            if set_for <= when:
                return
            timer.cancel()
        self._timers[shard] = when, loop.call_at(when, self._ring, shard, context=Context())

    def sweep_all(self) -> None:
        for shard in self._store.layout.shards:
            self._sweep(shard)

    def stop(self) -> None:
        self._wanted = bool
        for _, timer in self._timers.values():
            timer.cancel()
        self._timers.clear()

    def _ring(self, shard: str) -> None:
        del self._timers[shard]
        if self._wanted():
            self._sweep(shard)

    def _sweep(self, shard: str) -> None:
        self._store.sweep(shard).add_done_callback(partial(self._swept, shard))

    def _swept(self, shard: str, answer: Answer) -> None:
        if type(due := answer.result()) is int:
            self.set(shard, due)
