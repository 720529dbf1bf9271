"""An application's declarations as real jobs and blocks, which record what happens to them."""

import asyncio
import re
from dataclasses import replace
from functools import partial, wraps
from itertools import count
from zlib import crc32

from aiolocks import JobSkipped, LockError, LockReentry, RetryAfter, clock, current_lease
from aiolocks.locks import space_of
from aiolocks.store.store import Store

from .declarations import Call


class Flaky(Exception):
    pass


class Failed(Exception):
    pass


def spelt(rule, mirrored=False):
    """Each key gets a first letter, which decides how it sorts."""

    def spell(key):
        place = crc32(key.partition(":")[0].encode()) % 26
        return f"{chr(ord('z') - place if mirrored else ord('a') + place)}~{key}"

    return replace(rule, keys=tuple(map(spell, rule.keys)))


def unspelt(name):
    return re.sub(r"\w~", "", name) if name else name


def describe(error):
    text = error.args[0] if isinstance(error, LockError) else str(error)
    key = unspelt(getattr(error, "key", None))
    return {"error": type(error).__name__, "key": key, "text": unspelt(text)}


class _WatchedStore(Store):
    """Records where room is kept, which no event tells. No check reads it, only known.py."""

    def __init__(self, record, *arguments):
        super().__init__(*arguments)
        self._record = record

    def keep_room(self, shard, key, token, waiter_id, seconds):
        self._record("kept", key=unspelt(key), seconds=seconds)
        return super().keep_room(shard, key, token, waiter_id, seconds)

    def give_back(self, shard, key, token, demand, waiter_id, keep):
        if keep:
            self._record("kept", key=unspelt(key), seconds=keep)
        return super().give_back(shard, key, token, demand, waiter_id, keep)


class Program:
    """`record(what, **fields)` adds to the history, and `runs_of(id)` counts earlier runs.

    With `mirrored`, the keys have other names, which sort the other way round, and the decorators
    are stacked in the reverse order. The history has the declared names either way.
    """

    def __init__(self, app, application, version, record, runs_of, mirrored=False):
        self.app, self.locks, self.record, self.runs_of = app, app.locks, record, runs_of
        self.application, self.version, self.mirrored = application, version, mirrored
        self._serials, self._spelt = count(), partial(spelt, mirrored=mirrored)
        self.kinds = application.versions[version]
        self.jobs = {n: self._define(kind) for n, kind in self.kinds.items() if kind.form == "job"}
        self.locks.on("*")(self._on_event)
        space_of(self.locks).make_store = partial(_WatchedStore, record)

    async def make(self, call):
        self.record("ask", id=call.id, call=call._asdict(), wall=clock.time())
        try:
            if call.way == "sent":
                await self._send(call)
            else:
                async with asyncio.timeout(call.cancel_after):
                    await self._call_in_place(call)
                self.record("ended", id=call.id)
        except JobSkipped:
            pass  # which had its event
        except Exception as error:
            self.record("refused" if call.way == "sent" else "ended", id=call.id, **describe(error))

    async def _send(self, call):
        arguments = (call.a, call.b, call.cost, call._asdict())
        handle = await self.app.send_as(call.id, self.jobs[call.kind], *arguments, delay=call.delay)
        if self.app.id_of(handle) == call.id:
            self.record("accepted", id=call.id)

    async def _call_in_place(self, call):
        kind, locks = self.kinds[call.kind], self.locks
        if kind.form == "job":
            await self.app.call(self.jobs[kind.name], call.a, call.b, call.cost, call._asdict())
            return
        (rule,) = map(self._spelt, kind.rules)
        keys = [each.format(a=call.a, b=call.b) for each in rule.keys]
        terms = {"limit": rule.limit_for(call.a), "wait": rule.max_wait}
        if kind.form == "lease":
            lease = await locks.acquire(keys[0], ttl=rule.ttl, **terms)
            try:
                await self._body(call._replace(seconds=min(call.seconds, rule.ttl / 3)), [lease])
            finally:
                await lease.release()
            return
        if rule.what == "rate":
            cost = call.cost if rule.has_cost else 1
            block = locks.rate_limit(keys[0], per=rule.per, cost=cost, **terms)
        else:
            terms |= {"ttl": rule.ttl, "max_hold": rule.max_hold}
            block = locks.lock_all(keys, **terms) if keys[1:] else locks.lock(keys[0], **terms)
        async with block:
            await self._body(call, self._leases(call))

    async def _body(self, call, leases):
        mishap = call.mishap if self.runs_of(call.id) < call.mishaps else ""
        run, ended = {"id": call.id, "run": next(self._serials)}, "stopped"
        self.record("start", **run, fences={unspelt(each.key): each.fence for each in leases})
        try:
            await self._ask_again(call, leases)
            await asyncio.sleep(call.seconds)
            ended = mishap or "done"
        finally:
            # The time is read first, so a lease that is good afterwards was good then.
            at, lost = clock.monotonic(), any(each.lost for each in leases)
            self.record("stop", **run, at=at, ended=ended, lost=lost)
        if mishap:
            errors = {"retry": self.app.retry(), "retry after": RetryAfter(call.pause)}
            raise (errors | {"flaky": Flaky(), "fail": Failed()})[mishap]

    async def _ask_again(self, call, leases):
        if self.kinds[call.kind].form == "lease":
            return  # it belongs to no task
        for key in (e.key for e in leases if not (e.lost or e.key.startswith("debounce:"))):
            try:
                await self.locks.acquire(key, ttl=0.001, wait=0)
            except LockReentry:
                continue
            except LockError:
                pass
            self.record("reentered", id=call.id, key=unspelt(key))

    def _leases(self, call):
        whats = ("lock", "debounce") if call.way == "sent" else ("lock",)
        rules = [self._spelt(each) for each in self.kinds[call.kind].rules if each.what in whats]
        return [current_lease(name) for rule in rules for name in rule.names(call.kind, call)]

    def _define(self, kind):
        async def job(a: int, b: int, cost: int, call: dict):
            await self._body(call := Call(**call), self._leases(call))

        job.__name__ = job.__qualname__ = kind.name
        rules = [self._decorator(self._spelt(rule)) for rule in kind.rules]
        rules = rules[::-1] if self.mirrored else rules
        return self.app.job(*[self._wrap] * kind.wrapped, *rules, tries=kind.tries)(job)

    def _wrap(self, function):
        @wraps(function)
        async def wrapper(*arguments):
            call = Call(**arguments[-1])
            if call.stall:
                now = clock.monotonic()  # it is recorded ahead, as the process may be killed in it
                self.record("trouble", kind="stall", began=now, at=now + call.stall, id=call.id)
                await asyncio.sleep(call.stall)
            while True:
                try:
                    return await function(*arguments)
                except Flaky:
                    pass

        return wrapper

    def _decorator(self, rule):
        locks, key = self.locks, list(rule.keys) if rule.keys[1:] else rule.keys[0]
        if rule.what == "unique":
            terms = {"until": rule.until, "unique_for": rule.unique_for}
            return locks.unique(key, shared=rule.shared, on_duplicate=rule.on_duplicate, **terms)
        terms = {"shared": rule.shared, "max_wait": rule.max_wait}
        terms |= {"backoff": rule.backoff} if rule.backoff else {}
        if rule.what == "debounce":
            return locks.debounced(key, quiet=rule.quiet, max_delay=rule.max_delay, **terms)
        terms["on_busy"] = rule.on_busy
        terms["limit"] = (lambda a: rule.limit_for(a)) if rule.limit_varies else rule.limit
        if rule.what == "rate":
            cost = (lambda cost: cost) if rule.has_cost else 1
            return locks.rate_limited(key, per=rule.per, cost=cost, **terms)
        if rule.order_timeout:
            terms |= {"ordered": True, "order_timeout": rule.order_timeout}
        return locks.without_overlapping(key, ttl=rule.ttl, max_hold=rule.max_hold, **terms)

    def _on_event(self, event):
        about = {"id": event.job_id, "key": unspelt(event.key)}
        if event.name == "skipped":
            about["id"] = event.args[-1]["id"]  # a direct call has no job id
            self.record("skipped", **about, reason=event.reason, rival=event.holder_job_id)
        elif event.name == "deferred":
            place = {"reason": event.reason, "position": event.position}
            self.record("deferred", **about, **place, delay=round(event.delay, 3))
        elif event.name == "lost":
            self.record("lost", **about, reason=event.reason, fence=event.fence)
        elif event.name == "overtaken":
            self.record("overtaken", **about)
