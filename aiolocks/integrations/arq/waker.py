"""Answers the calls for a worker's queue, by waking each job and starting it."""

import asyncio
import logging
from collections.abc import Coroutine
from contextvars import copy_context
from functools import partial
from time import monotonic
from typing import Any

from ...jobs.inbox import Inbox
from ...leases.loop_state import LoopState
from ...store.replies import Call
from ...store.servers import FAILURES
from .queue import Queues
from .worker import Slots

log = logging.getLogger("aiolocks")

# A poll may take the slot first. And a job stays marked as running for a moment after it is parked,
# but for minutes after its worker is killed.
PAUSES = (0.001, 0.001, 0.002, 0.004, 0.008, 0.02, 0.05, 0.1, 0.3, 0.5)
SLOT_CHECK = 0.005
QUEUE_TURN_EVERY = 0.05


class Waker:
    def __init__(self, loop_state: LoopState, queues: Queues, queue: str, slots: Slots) -> None:
        self._store = loop_state.store
        self._queues = queues
        self._slots = slots
        self._loop_state = loop_state
        self._queue = queue
        self._tasks: set[asyncio.Task[None]] = set()
        self._waking = 0
        self._pulling = False
        self._pull_wanted = False
        self._queue_had_a_turn = monotonic()
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False

    def start(self) -> None:
        """Jobs are started in copies of the caller's context."""
        self._context = copy_context()
        self._inbox = Inbox(self._loop_state, self._queue, self.advance)

    def slot_handed_back(self) -> None:
        """A poll reads only so many jobs, and blocked ones must not use up the others' share."""
        self._pull_wanted = True
        self.advance()

    def advance(self) -> None:
        """Give the free slots to called jobs, and now and then to the queue."""
        slots, inbox = self._slots, self._inbox
        while not self._closed and (not slots.usable or slots.free > self._waking):
            overdue = len(inbox) > 1 and monotonic() - self._queue_had_a_turn > QUEUE_TURN_EVERY
            if (
                slots.usable
                and not self._pulling
                and (overdue or (self._pull_wanted and not inbox))
            ):
                self._pulling, self._pull_wanted = True, False
                self._spawn(self._pull(spare=0 if overdue else 1))
            elif inbox:
                self._spawn(self._answer(inbox.pop()))
            else:
                return
        if inbox and self._timer is None:  # jobs without locks end without telling us
            self._timer = self._store.loop.call_later(SLOT_CHECK, self._check_again)

    async def close(self) -> None:
        self._closed = True
        self._inbox.close()
        if self._tasks:
            await asyncio.wait(self._tasks)
        await self._slots.stop_stragglers()

    def _check_again(self) -> None:
        self._timer = None
        self.advance()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._waking += 1
        task = self._store.loop.create_task(work, context=self._context.copy())
        self._tasks.add(task)
        task.add_done_callback(self._ended)

    def _ended(self, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) is not None:
            level = logging.DEBUG if isinstance(error, FAILURES) else logging.ERROR
            log.log(level, "could not start a job early; it stays queued", exc_info=error)
        self.advance()

    async def _pull(self, spare: int) -> None:
        """Start jobs from the queue, leaving `spare` slots free."""
        try:
            try:
                ids = await self._queues.next_due(self._queue, max(self._slots.free // 2, 1))
            finally:
                self._waking -= 1
            for job_id in ids:
                if self._slots.free > self._waking + spare:
                    await self._slots.start(job_id)
        finally:
            self._pulling, self._queue_had_a_turn = False, monotonic()

    async def _answer(self, call: Call) -> None:
        wake = partial(self._queues.wake, self._queue, call.job_id, call.body)
        try:
            state = await wake()
        finally:
            self._waking -= 1
        for pause in PAUSES:
            if state == "due" and (
                await self._slots.start(call.job_id.encode()) or not self._slots.usable
            ):
                return
            if state in ("gone", "later") or self._closed:
                break
            await asyncio.sleep(pause)
            state = await wake()
        if state in ("gone", "running") and not self._closed:
            self._store.dismiss(
                call.shard, call.key, call.waiter_id, "gone" if state == "gone" else "away"
            )
