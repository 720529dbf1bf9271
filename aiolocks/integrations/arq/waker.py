"""Answers the calls for a worker's queue, by waking each job and starting it."""

import asyncio
import logging
from collections.abc import Coroutine, Mapping
from contextvars import copy_context
from typing import Any

from ... import clock, frameworks
from ...jobs.inbox import Inbox
from ...jobs.job import Job
from ...leases.space import LockSpace
from ...store.replies import Call
from ...store.servers import FAILURES
from ...store.store import Absence
from ...timer import Timer
from .internals import RunningWorker
from .queue import Queues

log = logging.getLogger("aiolocks")

# A poll may take the slot first. And a job stays marked as running for a moment after it is parked,
# but for minutes after its worker is killed.
PAUSES = (0.001, 0.001, 0.002, 0.004, 0.008, 0.02, 0.05, 0.1, 0.3, 0.5)
SLOT_CHECK = 0.005
LONGEST_TIMER = 60.0  # beyond that, a poll more or less does not matter


class Waker:
    def __init__(
        self, space: LockSpace, queues: Queues, worker: RunningWorker, jobs: Mapping[str, Job]
    ) -> None:
        self._space = space
        self._jobs = jobs
        self._queues = queues
        self._worker = worker
        self._inbox: Inbox | None = None  # while the worker runs
        self._tasks: set[asyncio.Task[None]] = set()
        self._waking = 0  # tasks that are about to take a slot
        self._pull_wanted = False
        self._pulling = False
        self._timer = Timer(self.advance)

    def start(self) -> None:
        """Jobs are started in copies of the caller's context."""
        self.stop()
        self._context = copy_context()
        self._context.run(frameworks.under_arq_middleware.set, False)
        self._inbox = Inbox(self._space.loop_state(), self._worker.queue, self.advance)

    def stop(self) -> None:
        if self._inbox is not None:
            self._inbox.close()
        self._inbox = None
        self._timer.cancel()

    def slot_handed_back(self) -> None:
        """A poll reads only so many jobs, and blocked ones must not use up the others' share."""
        self._pull_wanted = True
        self.advance()

    def pull_in(self, seconds: float) -> None:
        """A job comes due then, and should not have to wait for the next poll."""
        if seconds < LONGEST_TIMER:
            clock.call_later(seconds + 2 * clock.grain, self.slot_handed_back)

    def advance(self) -> None:
        """Give the free slots to called jobs, and now and then to the queue."""
        worker = self._worker
        if worker.is_draining:
            self.stop()  # so that calls go to the other workers
        if (inbox := self._inbox) is None:
            return
        while not worker.takes_jobs or worker.free_slots > self._waking:
            overdue, may_pull = inbox.queue_is_overdue, worker.takes_jobs and not self._pulling
            if may_pull and (overdue or (self._pull_wanted and not inbox)):
                self._pulling, self._pull_wanted = True, False
                self._spawn(self._pull(inbox, overdue))
            elif inbox:
                self._spawn(self._answer(inbox.pop()))
            else:
                return
        if inbox:  # jobs without locks end without telling us
            self._timer.fire_within(SLOT_CHECK + min(clock.lull(), inbox.longest_wait))

    async def close(self) -> None:
        self.stop()
        if self._tasks:
            await asyncio.wait(self._tasks)
        await self._worker.wait_for_pickups()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._waking += 1
        task = asyncio.get_running_loop().create_task(work, context=self._context.copy())
        self._tasks.add(task)
        task.add_done_callback(self._ended)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) is not None:
            level = logging.DEBUG if isinstance(error, FAILURES) else logging.ERROR
            log.log(level, "could not start a job early; it stays queued", exc_info=error)
        self.advance()

    async def _pull(self, inbox: Inbox, overdue: bool) -> None:
        """Start jobs from the queue. Calls keep half of the free slots if any wait, or else one."""
        self._waking -= 1
        worker = self._worker
        free = worker.free_slots - self._waking
        try:
            async with worker.reserve((free + 1) // 2 if overdue else free - 1) as slots:
                if slots:
                    due = await self._queues.mark_due(worker.queue, len(slots), worker.marker_lasts)
                    for job_id, score in due:
                        slots.pop()(job_id, score)
        finally:
            self._pulling = False
            inbox.queue_had_a_turn()

    async def _answer(self, call: Call) -> None:
        self._waking -= 1
        state = await self._wake(call)
        store = self._space.loop_state().store
        for pause in PAUSES:
            if state == "started":
                return
            if self._worker.is_draining and state != "gone":
                store.share(call.shard, call.queue, call.id)
                return
            if state in ("gone", "later") or (state == "due" and not self._worker.takes_jobs):
                break
            await clock.sleep(pause)
            state = await self._wake(call)
        if state == "running" and await self._clear_stale_marker(call):
            store.share(call.shard, call.queue, call.id)
        elif state in ("gone", "running"):
            why: Absence = "gone" if state == "gone" else "delayed"
            store.dismiss(call.shard, call.key, call.waiter_id, why)

    async def _wake(self, call: Call) -> str:
        """Start the job too, if it is due and there is a slot. Returns its state."""
        worker, job = self._worker, (self._worker.queue, call.job_id, call.body)
        async with worker.reserve(1) as slots:
            if not slots:
                return await self._queues.wake(*job)
            score = await self._queues.wake_and_mark(*job, worker.marker_lasts)
            if isinstance(score, str):
                return score
            slots.pop()(call.job_id, score)
            return "started"

    async def _clear_stale_marker(self, call: Call) -> bool:
        """A job that was marked as running a whole ttl ago, and has not come for its lock since
        it was called, has lost its worker."""
        name = await self._space.loop_state().store.is_called(call.shard, call.key, call.waiter_id)
        if not isinstance(name, str) or name not in self._jobs:
            return False
        ttl = max([rule.ttl or 0 for rule in self._jobs[name].rules]) or self._space.ttl
        return await self._queues.unmark_if_below(call.job_id, self._worker.marker_lasts - ttl)
