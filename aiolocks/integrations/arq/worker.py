"""The running ARQ worker: its settings, and starting a job in it without waiting for a poll.

ARQ does not hand its worker to hooks, so this is the one place that reaches for it. Without it
everything still works, at the pace of ARQ's polling.
"""

import asyncio
import sys
from collections.abc import Mapping
from inspect import signature
from types import FrameType
from typing import Any

from arq.worker import Worker


def calling_worker() -> Worker | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if isinstance(worker := frame.f_locals.get("self"), Worker):
            return worker
        frame = frame.f_back
    return None


def setting(worker: Worker | None, settings: Mapping[str, Any], name: str) -> Any:
    """The worker knows best: `create_worker` and the command line can override the settings."""
    if worker is not None:
        return getattr(worker, name)
    return settings.get(name, signature(Worker).parameters[name].default)


class Slots:
    def __init__(self, worker: Worker | None) -> None:
        self._worker = worker

    @property
    def usable(self) -> bool:
        worker = self._worker
        if worker is None or not worker.allow_pick_jobs or worker.max_burst_jobs >= 0:
            return False
        main = worker.main_task
        return main is None or not (main.done() or main.cancelling())

    @property
    def free(self) -> int:
        return self._worker.max_jobs - self._worker.job_counter if self._worker else 0

    async def start(self, job_id: bytes) -> None:
        """Never cancel this: ARQ would leak the slot."""
        worker = self._worker
        if worker is None or not self.usable:
            return
        try:
            await worker.start_jobs([job_id])
        except Exception:
            worker.job_counter -= 1
            worker.sem.release()
            raise

    async def finish_stragglers(self) -> None:
        """ARQ does not wait for a job that was still being started when it stopped."""
        if self._worker and (late := [t for t in self._worker.tasks.values() if not t.done()]):
            await asyncio.wait(late)
