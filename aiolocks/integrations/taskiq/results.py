"""What the result backend knows of a task, and what we tell it of one that never ran."""

import logging

from taskiq import AsyncBroker, TaskiqMessage
from taskiq.result_backends.dummy import DummyResultBackend

from ...frameworks import BARE_WORKER
from ...jobs.stamp import Stamp
from ...store.replies import QUEUED, RETURNED, Rival
from .internals import failure
from .messages import LABEL

log = logging.getLogger("aiolocks")


class Results:
    def __init__(self, broker: AsyncBroker) -> None:
        self._broker = broker

    @property
    def can_be_read_twice(self) -> bool:
        return bool(getattr(self._broker.result_backend, "keep_results", True))

    async def has_finished(self, rival: Rival) -> bool:
        """Whether a worker without the middleware has run the task that has a claim."""
        backend, holder = self._broker.result_backend, rival.holder
        if rival.owner not in (QUEUED, RETURNED) or isinstance(backend, DummyResultBackend):
            return False
        try:
            if not await backend.is_result_ready(holder.job_id or ""):
                return False
            if not self.can_be_read_twice:
                return rival.owner == QUEUED
            result = await backend.get_result(holder.job_id or "")
        except Exception as error:
            log.debug("could not look for the result of %r: %r", holder.job_id, error)
            return False
        # After a worker of ours has seen the task, a result may be that of a try before a retry.
        if rival.owner == RETURNED and BARE_WORKER not in str(result.error):
            return False
        # Task ids can be chosen, so it may be the result of an earlier dispatch.
        stamp = Stamp.loads(result.labels.get(LABEL))
        return stamp is not None and stamp.dispatch == holder.token

    async def store_failure(self, message: TaskiqMessage, error: Exception) -> None:
        try:
            await self._broker.result_backend.set_result(message.task_id, failure(message, error))
        except Exception:
            log.exception("could not store the result of task %r", message.task_id)
