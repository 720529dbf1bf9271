"""The gauges of parked jobs, for autoscaling."""

import asyncio
from collections.abc import Iterable

from ..errors import LockUnavailable
from ..leases.queues import backlog, count_workers
from ..leases.threads import background_loop
from ..locks import Locks, space_of
from ..snapshot import Backlog
from .instruments import Instrument

PARKED = Instrument("parked_jobs", "Jobs that are parked", ("queue",))
OLDEST = Instrument("oldest_parked", "Time for which the oldest parked job has waited", ("queue",))
SERVED = Instrument("queue_served", "1 if a worker takes the queue's parked jobs", ("queue",))
GAUGES = (PARKED, OLDEST, SERVED)


class BacklogGauges:
    """Reads the backlog for an exporter, which may call from any thread."""

    def __init__(self, locks: Locks, queues: Iterable[str]) -> None:
        self._space = space_of(locks)
        self._queues = set(queues)  # a queue that has emptied must read 0, not vanish

    def read(self) -> dict[Instrument, dict[str, float]]:
        """Nothing while Redis is unavailable: a 0 would scale the workers away."""
        try:
            found = asyncio.run_coroutine_threadsafe(self._backlog(), background_loop()).result()
        except LockUnavailable:
            found = []
        return {
            PARKED: {each.queue: each.parked for each in found},
            OLDEST: {each.queue: each.oldest for each in found},
            SERVED: {each.queue: float(each.served) for each in found},
        }

    async def _backlog(self) -> list[Backlog]:
        found = await backlog(self._space)
        self._queues.update(each.queue for each in found)
        for queue in sorted(self._queues - {each.queue for each in found}):
            found.append(Backlog(queue, 0, 0.0, await count_workers(self._space, queue) > 0))
        return found
