"""Moves lines on when a holder or a called job has gone silent."""

from collections.abc import Callable
from functools import partial

from .. import clock
from ..store.store import Answer, Store
from ..timer import Timer


class Alarms:
    """One timer a shard, set to the time that Redis says its next line is due."""

    def __init__(self, store: Store, wanted: Callable[[], bool]) -> None:
        self._store = store
        self._wanted = wanted
        self._timers = {
            shard: Timer(partial(self._ring, shard)) for shard in store.layout.all_shards
        }

    def set(self, shard: str, seconds: float) -> None:
        self._timers[shard].fire_within(seconds + 2 * clock.grain)

    def sweep_all(self) -> None:
        for shard in self._store.layout.all_shards:
            self._sweep(shard)

    def stop(self) -> None:
        self._wanted = bool
        for timer in self._timers.values():
            timer.cancel()

    def _ring(self, shard: str) -> None:
        if self._wanted():
            self._sweep(shard)

    def _sweep(self, shard: str) -> None:
        self._store.sweep(shard).add_done_callback(partial(self._swept, shard))

    def _swept(self, shard: str, answer: Answer[float | None]) -> None:
        if isinstance(due := answer.result(), float):
            self.set(shard, due)
