"""A broker's tasks, as jobs."""

from typing import Any

from taskiq import AsyncBroker

from ...jobs.declaration import declaration_of
from ...jobs.job import Job
from ...leases.space import LockSpace


class Tasks:
    """Looked up on use, since tasks are registered after the middleware and at any time."""

    def __init__(self, broker: AsyncBroker, space: LockSpace) -> None:
        self._broker = broker
        self._space = space
        self._seen: dict[str, tuple[Any, Job]] = {}
        self._registered = 0
        space.add_catalog(self)

    def job(self, name: str) -> Job | None:
        """None if the broker has no such task. A job may have no rules."""
        if (task := self._broker.find_task(name)) is None:
            return None
        seen = self._seen.get(name)
        if seen is None or seen[0] is not task:
            seen = self._seen[name] = task, Job(self._space, name, task.original_func)
        return seen[1]

    def own_jobs(self) -> list[Job]:
        """Raises if one is badly declared. A shared task may belong to another Locks."""
        broker = self._broker
        ours = [
            name
            for name, task in broker.get_all_tasks().items()
            if name in broker.local_task_registry
            or getattr(declaration_of(task.original_func), "space", None) is self._space
        ]
        return [job for name in ours if (job := self.job(name)) is not None]

    def register_new_jobs(self) -> None:
        broker = self._broker
        count = len(broker.local_task_registry) + len(broker.global_task_registry)
        if count != self._registered:
            self._registered = count
            for name, task in broker.get_all_tasks().items():
                if (declaration := declaration_of(task.original_func)) is not None:
                    declaration.register(name)
