"""One pick-up of a job: may it run, and what becomes of its lock and claim afterwards."""

import asyncio
import logging
from functools import cache, partial
from math import inf
from time import monotonic, time
from typing import Any

from ..errors import JobSkipped, LockBusy, LockUnavailable
from ..events import Deferred
from ..leases.acquire import Acquisition, Standing
from ..leases.hold import Hold
from ..leases.loop_state import briefly
from ..leases.renewer import Heartbeat
from ..leases.request import Request
from ..leases.scope import Scope, innermost, running_task
from ..snapshot import Holder
from ..store.layout import MAX_MESSAGE_BYTES
from ..store.replies import Busy
from ..store.store import Answer, JobRef, ms, result
from .admission import Admission, admitted
from .backoff import Backoff, delay_in_line
from .claim import Claim
from .delivery import Delivery
from .rules import Job, Overlap
from .skipping import Reason, skip
from .stamp import Stamp
from .threads import outlast_body

log = logging.getLogger("aiolocks")

# How long a job that is next in line waits in its slot, while holders are being quick.
LINGER = 0.1
RETRY_PAUSE = 0.5


class Run:
    parked = False  # Redis has the job now
    _acquisition: Acquisition | None = None
    _heartbeat: Heartbeat | None = None
    _busy: Busy | None = None
    _delay = 0.0

    def __init__(self, job: Job, delivery: Delivery) -> None:
        self.job = job
        self.admission = Admission(job.overlap, job.unique)
        self._delivery = delivery
        self._stamp = stamp = delivery.stamp
        self._was_parked = stamp.parked
        self._began = monotonic()
        self._space = job.space
        self._loop_state = job.space.loop_state()
        self._store = self._loop_state.store
        self._ttl = (job.overlap and job.overlap.ttl) or job.space.ttl
        self._shard = job.space.layout.shard(stamp.lock or stamp.claim)
        self.token = self._store.new_token()
        self._ref = JobRef(id=stamp.dispatch, name=job.name, job_id=stamp.job_id)
        if stamp.parked or stamp.ticket:
            self._ref["resumed"] = True
        if delivery.queue:
            self._ref["queue"] = delivery.queue

    async def start(self) -> bool:
        """True if the body may run, False if the job has been put back or has run elsewhere.

        Raises JobSkipped or LockBusy if it never will. In every case `end` and `close` follow.
        """
        admitted.set(self.admission)
        while True:
            try:
                if (outcome := await self._try()) is not None:
                    return outcome
            except LockUnavailable as error:
                log.debug("job %r counts as blocked: %s", self._stamp.job_id, error)
                self.parked, self._busy = self._was_parked, None
                self._count_block(f"nobody that we can see ({error})")
                await asyncio.sleep(min(self._delay, _or_else(self._delivery.stay, 1.0)))
            self._let_go(again=True, due_in=self._delay)
            await self._hand_back()
            if await self._delivery.put_back(self._delay, self.parked):
                self._announce_deferral()
                return False
            self.parked = False
            await asyncio.sleep(RETRY_PAUSE)

    def end(self, again: bool, due_in: float = 0.0, abandoned: bool = False) -> list[Answer[Any]]:
        """Release the lock, and the claim too unless the job will run `again`.

        `abandoned`: the framework stopped waiting for the body, which a sync one survives.
        """
        admission = self.admission
        if not admission.open:
            return []
        admission.open = False
        if abandoned and (admission.in_child or admission.in_thread.locked()):
            let_go = partial(self._let_go, again, due_in)
            self._loop_state.spawn(outlast_body(self._space, admission, self.token, let_go))
            return []
        return self._let_go(again, due_in)

    def close(self, ran: bool, interrupted: bool = False) -> Answer[Any] | None:
        """The framework is done with the message. If it `ran`, no copy of it has to.

        Unless the worker was `interrupted`, a parked message that nobody acknowledged fares as it
        would have in its broker: it comes again much later, or never.
        """
        if self._heartbeat is None:
            return None
        self._heartbeat.stop()
        self._heartbeat = None
        patience, dealt_with = self._delivery.redelivers_after, not (interrupted or self.parked)
        hide = patience if self._was_parked and dealt_with else 0
        ran = ran or (self._was_parked and dealt_with and not patience)
        expect_copy = 0 < patience < monotonic() - self._began
        marker = (self._shard, self._delivery.message_id, self.token)
        return self._store.finish(*marker, ran, expect_copy, hide)

    async def _try(self) -> bool | None:
        """As `start`, or None if the job has to be put back."""
        if self._delivery.message_id and (state := await self._begin()) != "first":
            return await self._set_copy_aside() if state == "copy" else False
        if self.job.unique is not None:
            await self._take_claim()
        if self.job.overlap is not None:
            if (hold := await self._take_lock(self.job.overlap)) is None:
                return None
            self.admission.hold = hold
            innermost.set(Scope([hold], running_task(), None))
        claim = self.admission.claim
        if claim is not None and claim.rule.until == "started":
            await result(claim.free(), claim.key)
        return True

    async def _begin(self) -> str:
        running = (self._shard, self._delivery.message_id, self.token, self._ttl)
        self._heartbeat = Heartbeat(
            self._loop_state.renewer, self._ttl, partial(self._store.renew_marker, *running)
        )
        state: str = await result(self._store.begin(*running, self._was_parked))
        return state

    async def _set_copy_aside(self) -> bool | None:
        delivery = self._delivery
        if not self._was_parked:
            if not delivery.queue or len(body := delivery.pack(0)) > MAX_MESSAGE_BYTES:
                await asyncio.sleep(delivery.stay or 0)
                return None
            await result(
                self._store.store_message(self._shard, delivery.message_id, self._ref, "", 2, body)
            )
        self.parked = True
        return False

    async def _take_claim(self) -> None:
        job, rule, stamp, delivery = self.job, self.job.unique, self._stamp, self._delivery
        assert rule is not None
        if stamp.granted and rule.until == "expired":
            return
        claim = Claim(self._loop_state, rule, stamp.claim, self._ref, self.token)
        self.admission.claim = claim
        if stamp.granted and rule.until == "started":
            return
        if not stamp.granted and delivery.expects_claim:
            _warn_of_missing_claim(job.name)
        holder = await claim.take(self._ttl, delivery.is_gone)
        if holder is not None and not stamp.granted:
            raise self._skip(stamp.claim, "duplicate", holder)
        stamp.granted = True
        if rule.until == "expired":
            self.admission.claim = None
            claim.leave_queued(0)

    async def _take_lock(self, rule: Overlap) -> Hold | None:
        stamp, delivery, ref = self._stamp, self._delivery, self._ref
        if rule.order_timeout is not None:
            ref = ref | JobRef(
                order_timeout=ms(rule.order_timeout), stays_queued=delivery.stays_queued
            )
        joins = rule.on_busy == "defer"
        request = Request(stamp.lock, self._shard, self._ttl, rule.limit, joins, rule.max_hold, ref)
        self._acquisition = acquisition = Acquisition(
            self._space, [request], Standing(stamp.ticket)
        )
        while not await acquisition.attempt():
            waiter = acquisition.blocked
            self._busy = place = waiter.busy
            if rule.on_busy == "skip":
                raise self._skip(stamp.lock, "busy", place.holder or place.held_by)
            stamp.ticket = waiter.ticket
            self._count_block(place.held_by)
            body = delivery.pack(self._delay) if delivery.queue else None
            if body is not None and len(body) <= MAX_MESSAGE_BYTES:
                stay = LINGER if place.brief and place.position <= rule.limit else 0
            else:
                body, stay = None, _or_else(delivery.stay, inf)
                if delivery.stay is None:
                    self._announce_deferral()
            if stay and await acquisition.wait(monotonic() + min(stay, self._time_left())):
                break
            if self._time_left() <= 0:
                continue  # one last try
            if body is None:
                return None
            park = (waiter.token, ref, delivery.message_id, self._delay, body)
            if await result(self._store.park(self._shard, stamp.lock, *park), stamp.lock):
                acquisition.step_aside()
                self._acquisition, self.parked = None, True
                return None
        self._acquisition = None
        return acquisition.begin(self._waited())[0]

    def _count_block(self, held_by: str) -> None:
        """Choose the delay, or raise LockBusy if the job has waited as long as it may."""
        stamp, rule = self._stamp, self.job.overlap
        stamp.blocked_since = stamp.blocked_since or round(time(), 3)
        stamp.times_blocked += 1
        if (left := self._time_left()) <= 0:
            message = f"{self.job.name} gave up after max_wait: {stamp.lock!r} is held by {held_by}"
            self.parked = False
            raise LockBusy(message, stamp.lock, held_by)
        backoff = rule.backoff if rule else Backoff()
        self._delay = min(
            delay_in_line(backoff, stamp.times_blocked, self._busy.position if self._busy else 1),
            left,
        )

    def _waited(self) -> float:
        since = self._stamp.blocked_since
        return max(time() - since, 0.0) if since else 0.0

    def _time_left(self) -> float:
        rule = self.job.overlap
        return inf if rule is None or rule.max_wait is None else rule.max_wait - self._waited()

    def _announce_deferral(self) -> None:
        stamp, holder = self._stamp, self._busy and self._busy.holder
        details = (
            self._delay,
            self._waited(),
            holder.job_id if holder else None,
            "busy" if self._busy else "unavailable",
        )
        self._space.listeners.emit(
            Deferred(stamp.lock or stamp.claim, self.job.name, stamp.job_id, *details)  # type: ignore[arg-type]
        )

    def _skip(self, key: str, reason: Reason, holder: Holder | str) -> JobSkipped:
        args, kwargs, job_id = self._delivery.args, self._delivery.kwargs, self._stamp.job_id
        return skip(self._space, self.job.name, job_id, key, reason, holder, args, kwargs)

    async def _hand_back(self) -> None:
        # A message that goes round must not find itself still marked as running.
        if (answer := self.close(ran=False, interrupted=True)) is not None and not self.parked:
            await briefly(answer)

    def _let_go(self, again: bool, due_in: float) -> list[Answer[Any]]:
        admission, answers = self.admission, []
        claim, hold, waiter = admission.claim, admission.hold, self._acquisition
        admission.claim = self._acquisition = None
        if claim is not None and not claim.ended:
            answers.append(claim.leave_queued(due_in) if again else claim.free())
        if hold is not None and not hold.ended:
            answers.append(answer := hold.let_go(keep_place=again))
            answer.add_done_callback(hold.settle_by)
        if waiter is not None:
            answers += waiter.leave(keep_place=again)
        return answers


def abandon(job: Job, stamp: Stamp) -> None:
    """Free what is kept for a job that the framework has dropped without running it."""
    store, shard = job.space.loop_state().store, job.space.layout.shard
    if stamp.claim and job.unique and job.unique.until != "expired":
        store.pass_claim(shard(stamp.claim), stamp.claim, stamp.dispatch, "", "", 0)
    if stamp.lock:
        store.dismiss(shard(stamp.lock), stamp.lock, stamp.dispatch, "gone")


def _or_else(seconds: float | None, default: float) -> float:
    return default if seconds is None else seconds


@cache
def _warn_of_missing_claim(job: str) -> None:
    log.warning(
        "%r is unique but was sent without a claim, so its duplicates are queued and only dropped "
        "here. With ARQ, send it through a Dispatcher that has it in `functions`. With Taskiq, the "
        "sender needs LockMiddleware and has to import the task",
        job,
    )
