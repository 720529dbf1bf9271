"""A broker's tasks, as jobs with rules."""

from typing import Any

from taskiq import AsyncBroker

from ...jobs.keys import Parameters
from ...jobs.rules import Job, Rules, rules_of
from ...leases.space import LockSpace


class Tasks:
    """Looked up on use, since tasks are registered after the middleware and at any time."""

    def __init__(self, broker: AsyncBroker, space: LockSpace) -> None:
        self._broker = broker
        self._space = space
        self._seen: dict[str, tuple[Any, Job | None]] = {}

    def job(self, name: str) -> Job | None:
        if (task := self._broker.find_task(name)) is None:
            return None
        seen = self._seen.get(name)
        if seen is None or seen[0] is not task:
            rules = rules_of(task.original_func)
            job = Job(self._space, name, task.original_func, rules) if rules else None
            seen = self._seen[name] = task, job
        return seen[1]

    def job_without_rules(self, name: str) -> Job:
        """For a message that was parked before a deploy took its task's decorators off."""
        return Job(self._space, name, _nothing, Rules(self._space, Parameters(_nothing), True))

    def check_all(self) -> None:
        for name in self._broker.local_task_registry:
            self.job(name)


async def _nothing() -> None:
    pass
