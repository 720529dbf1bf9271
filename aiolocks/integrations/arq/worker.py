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
        return worker.main_task is None or not worker.main_task.done()

    @property
    def free(self) -> int:
        return self._worker.max_jobs - self._worker.job_counter if self._worker else 0

    async def start(self, job_id: bytes) -> bool:
        """Whether this worker started it. Never cancel this: ARQ would leak the slot."""
        worker = self._worker
        if worker is None or not self.usable:
            return False
        before = worker.tasks.get(job_id.decode())
        try:
            await worker.start_jobs([job_id])
        except Exception:
            worker.job_counter -= 1
            worker.sem.release()
            raise
        return worker.tasks.get(job_id.decode()) not in (before, None)

    async def stop_stragglers(self) -> None:
        """ARQ misses a job that was still being started when it cancelled the others."""
        worker = self._worker
        while worker and (late := [task for task in worker.tasks.values() if not task.done()]):
            for body in worker.job_tasks.keys() & worker.tasks.keys():
                if not worker.tasks[body].cancelling():
                    worker.tasks[body].cancel()
            await asyncio.wait(late, timeout=0.01)
