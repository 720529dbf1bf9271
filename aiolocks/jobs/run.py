"""One pick-up of a job: each rule has its say, and gets back what it gave when the job ends."""

import asyncio
from functools import partial
from typing import Any

from ..errors import LockUnavailable
from ..events import DeferReason
from ..leases.acquire import Acquisition, leave_lines
from ..leases.hold import Hold
from ..leases.rates import pause_all, spend
from ..leases.scope import Scope, innermost, running_task
from ..leases.threads import on_an_event_loop
from ..leases.waiter import DroppedFromLine
from ..store.layout import Layout
from ..store.store import Answer, JobRef
from .admission import Admission, admitted
from .delivery import Delivery
from .demands import gather_requests
from .job import Job
from .parking import Parking
from .pools import outlast_body
from .redelivery import Marker
from .rule import (
    Arguments,
    Drop,
    Outcome,
    Permit,
    Queued,
    Rule,
    Wait,
    WhenBusy,
    warn_of_missing_sender,
)
from .skipping import skip
from .stamp import Stamp


class Run:
    def __init__(self, job: Job, delivery: Delivery) -> None:
        """Raises if the job's keys cannot be made."""
        self.space = job.space
        self.loop_state = loop_state = job.space.loop_state()
        self.stamp = stamp = delivery.stamp
        self.token = loop_state.store.new_token()
        self.ttl = job.space.ttl
        self.is_gone = delivery.is_gone
        self.ref = _ref(job, delivery)
        self.permits: list[Permit] = []
        self._holds: list[Hold] = []
        on_start = partial(_spend, loop_state.store.loop, self._holds)
        self.admission = Admission(job.declaration, self.permits, on_start, delivery.retry_error)
        self._job = job
        self._delivery = delivery
        self._acquisition: Acquisition | None = None
        self._scope: Scope | None = None  # once the body may run
        self._bound: Arguments | None = None

        for rule in job.rules:
            if rule.needs_sender and delivery.expects_sender and not stamp.first_key(rule.kind):
                warn_of_missing_sender(job.name, rule.decorator)
        try:
            self._rules = job.apply(stamp, self._arguments)
        except Exception:
            abandon(job, stamp)
            raise
        home = delivery.parked_in or home_of(stamp, job.space.layout)
        job.clear_removed_rules(stamp, loop_state.store)
        self.parking = Parking(loop_state, delivery, self.ref, home, self.token)
        self._marker = None
        if delivery.message_id:
            self._marker = Marker(loop_state, delivery, home, self.token, self.ttl)

    async def start(self) -> bool:
        """True if the body may run, False if the job has been put back or has run elsewhere.

        Raises JobSkipped or LockBusy if it never will. In every case `end` and `close` follow.
        """
        admitted.set(self.admission)
        while True:
            try:
                verdict = await self._try()
            except LockUnavailable as error:
                verdict = self._count_block(Wait(error.key or "", "unavailable"), str(error))
            except DroppedFromLine as error:
                verdict = Drop(error.args[0], "dropped", "an operator")
            if isinstance(verdict, bool):
                return verdict
            if isinstance(verdict, Drop):
                call = (self._delivery.args, self._delivery.kwargs)
                raise skip(self.space, verdict, self._job.name, self.stamp.job_id, *call)
            self._let_go(Queued(verdict.delay or 0))
            if await self.parking.leave_slot(verdict):
                return False

    def end(self, outcome: Outcome, abandoned: bool = False) -> list[Answer[Any]]:
        """`abandoned`: the framework stopped waiting for the body, which a sync one survives."""
        admission = self.admission
        if not admission.open:
            return []
        admission.open = False
        if abandoned and (admission.in_child or admission.in_thread.locked()):
            let_go = partial(self._let_go, outcome)
            self.loop_state.spawn(outlast_body(self.space, admission, self.token, let_go))
            return []
        answers = self._let_go(outcome)
        if outcome == "over" and self._scope is None:  # it may have places that it never reached
            for rule, keys in self._rules:
                rule.abandon(self.loop_state.store, keys, self.stamp.dispatch, vanished=False)
        return answers

    async def retry_after(self, seconds: float) -> float:
        """The body raised RetryAfter. Returns the delay with which to put the job back.

        Raises LockBusy if it has waited as long as it may.
        """
        requests = [hold.request for hold in self._holds]
        paused = await pause_all(self.space, requests, seconds)
        key = requests[-1].key if requests else self._job.name
        wait = Wait(key, "rate_limited", seconds)
        wait = self._count_block(wait, f"it was told to retry after {seconds:g} s")
        self.parking.announce(wait)
        # Its ticket is from before its start, which puts it ahead of all who are still waiting.
        standing = self.stamp.standing
        standing.ticket = standing.ticket or str(min((h.fence for h in self._holds), default=""))
        return 0 if paused else wait.delay or 0  # a paused rate has a line for it to wait in

    def close(self, ran: bool, interrupted: bool = False) -> None:
        """The framework is done with the message."""
        if self._marker is not None:
            self._marker.finish(ran, dealt_with=not (interrupted or self.parking.parked))

    async def _try(self) -> bool | Wait | Drop:
        if self._marker is not None and (state := await self._marker.begin()) != "first":
            return state == "copy" and await self._set_copy_aside(self._marker)
        for rule, keys in self._rules:
            if (verdict := await rule.on_start(self, keys)) is not None:
                return await self._obey(verdict)
        if (verdict := await self._acquire()) is not None:
            return verdict
        for permit in self.permits:
            if (verdict := await permit.confirm()) is not None:
                return await self._obey(verdict)
        if self._acquisition is not None:
            self._holds += self._acquisition.begin(self.parking.waited)
            self._acquisition = None
        self.admission.leases = leases = [each for each in self._holds if each.request.is_lease]
        self._scope = Scope(leases, running_task(), None)
        innermost.set(self._scope)
        return True

    async def _acquire(self) -> Wait | Drop | None:
        if not (requests := gather_requests(self.space, self._rules, self._arguments, self.ref)):
            return None
        acquisition = Acquisition(self.space, list(requests), self.stamp.standing)
        self._acquisition = acquisition
        while not await acquisition.attempt():
            waiter = acquisition.blocked
            request, busy, policy = waiter.request, waiter.busy, requests[waiter.request]
            if not request.joins_line:
                return Drop(request.key, "busy", busy.holder or busy.held_by)
            reason: DeferReason = "busy" if busy.retry_after is None else "rate_limited"
            wait = Wait(request.key, reason, None, busy.holder, busy.position)
            wait = self.parking.count_block(wait, policy, str(waiter.refusal(0)), busy.retry_after)
            if await self.parking.stand_in_line(acquisition, wait, policy):
                return wait
        return None

    async def _obey(self, verdict: Wait | Drop) -> Wait | Drop:
        if isinstance(verdict, Wait):
            verdict = self._count_block(verdict, f"{verdict.key!r} is {verdict.reason}")
            if self.stamp.standing.line:  # it may have been called, and others can use its turn
                requests = gather_requests(self.space, self._rules, self._arguments, self.ref)
                leave_lines(self.space, list(requests))
            await self.parking.stand_by(verdict)
        return verdict

    def _count_block(self, wait: Wait, cause: str) -> Wait:
        """For a wait in no line, the rule with the shortest max_wait decides."""
        policies = [rule.when_busy for rule, _ in self._rules if rule.can_block] or [WhenBusy()]
        policy = min(policies, key=lambda each: (each.max_wait is None, each.max_wait or 0))
        return self.parking.count_block(wait, policy, cause)

    async def _set_copy_aside(self, marker: Marker) -> bool | Wait:
        if not self._delivery.queue:
            return Wait(self._delivery.message_id, "busy", delay=1.0)
        if not self._delivery.parked_in:
            await marker.park_copy(self.ref)
        self.parking.parked = True
        return False

    def _let_go(self, outcome: Outcome) -> list[Answer[Any]]:
        back_in = None if outcome == "over" else outcome.due_in
        answers = [answer for each in self.permits if (answer := each.end(outcome)) is not None]
        for hold in self._holds:
            if not hold.ended:
                answers.append(answer := hold.let_go(back_in))
                answer.add_done_callback(hold.settle)
        if self._acquisition is not None:
            answers += self._acquisition.leave(back_in)
        self.permits.clear()
        self._acquisition = None
        if self._scope is not None:
            self._scope.owner = None  # whose context has the scope, which would make a cycle
        return answers

    def _arguments(self) -> Arguments:
        if self._bound is None:
            delivery = self._delivery
            self._bound = self._job.arguments(delivery.args, delivery.kwargs, delivery.due_at)
        return self._bound


def _spend(loop: asyncio.AbstractEventLoop, holds: list[Hold]) -> None:
    """The body starts, perhaps in another thread."""
    if on_an_event_loop():
        spend(holds, late=True)
    else:
        loop.call_soon_threadsafe(spend, holds, True)


def abandon(job: Job, stamp: Stamp) -> None:
    """Free what is kept for a job that its framework has dropped without running it."""
    store = job.space.loop_state().store
    for keys in stamp.rules.values():
        if rule := next((each for each in job.rules if each.kind == keys.kind), None):
            rule.abandon(store, keys, stamp.dispatch, vanished=True)
    job.clear_removed_rules(stamp, store)


def _ref(job: Job, delivery: Delivery) -> JobRef:
    stamp = delivery.stamp
    ref = JobRef(id=stamp.dispatch, name=job.name, job_id=stamp.job_id)
    if delivery.queue:
        ref["queue"] = delivery.queue
    if delivery.stays_queued:
        ref["stays_queued"] = True
    if delivery.parked_in or stamp.standing.ticket:
        ref["resumed"] = True
    return ref


def home_of(stamp: Stamp, layout: Layout) -> str:
    """The shard that keeps a job's message: that of the key which is likeliest to block it.

    Every copy of the message gives the same.
    """
    if key := stamp.first_key("lock"):
        return layout.shard(key)
    for keys in reversed(stamp.rules.values()):
        return Rule.by_kind.get(keys.kind, Rule).shard(layout, keys.all[0])
    return layout.shard(stamp.dispatch)
