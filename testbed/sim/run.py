"""Plays a plan, and returns its history."""

import asyncio
import gc
import logging
import random
import sys
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

from aiolocks import trouble
from aiolocks.jobs import stamp
from aiolocks.testing.virtual import replacing_the_clock

from ..in_memory import InMemory
from ..promises.history import History, Timing
from ..promises.program import unspelt
from ..servers import leftovers
from .hosts import Host, queue_of
from .network import Node
from .troubles import Troubles
from .world import Restless, World

QUIET = 3.0  # a lull begins when nothing has happened for this long


def play(plan):
    run = Run(plan)
    with _isolated(run.world, plan.seed), mock.patch.object(trouble, "log", _Log(run)):
        records = run.play()
        del run
    return History(plan.application, records, Timing(lag=8 * plan.latency + 0.005))


@contextmanager
def _isolated(world, seed):
    """Nothing that differs from one run to the next may reach the processes."""
    with ExitStack() as stack:
        stack.enter_context(
            replacing_the_clock(monotonic=lambda: world.now, time=world.time, lull=world.lull)
        )
        stack.enter_context(mock.patch("os.urandom", random.Random(seed).randbytes))
        stack.enter_context(mock.patch.object(stamp, "_random", random.Random(f"{seed} ids")))
        stack.enter_context(mock.patch("os.getpid", lambda: 1))
        stack.enter_context(mock.patch("socket.gethostname", lambda: "host"))
        stack.callback(random.setstate, random.getstate())
        random.seed(seed)
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        # What is left of a dead process raises as it is collected, for want of an event loop.
        stack.callback(sys.set_asyncgen_hooks, *sys.get_asyncgen_hooks())
        sys.set_asyncgen_hooks(None, lambda _: None)
        stack.enter_context(mock.patch.object(sys, "unraisablehook", lambda _: None))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(gc.enable)
        stack.callback(gc.collect, 0)
        stack.callback(vars(world).update, vars(World()))
        gc.disable()  # when it runs depends on all that the interpreter did before
        yield


class _Log:
    """Gives each warning to the process that it came from."""

    def __init__(self, run):
        self._run = run

    def warning(self, text, *parts):
        for host in self._run.living():
            if host.loop is asyncio._get_running_loop():
                host.record("warned", text=text % parts)

    def info(self, *_):
        pass


class Run:
    def __init__(self, plan):
        self.plan, self.version = plan, 0
        self.world, self.records = World(), []
        self.hosts, self._everybody = {}, []  # the latest in each role, and all there ever were
        self.runs = Counter()  # how often each call's body has started
        self._open = set()  # the jobs that have been accepted and have not ended
        self._ended = set()
        self._calls = {}  # those that have not returned, with their hosts
        self._eventful_at = 0.0
        self._retries_by = 0.0  # a delivery may sleep until then, though a copy ends its job

    def play(self):
        plan, world = self.plan, self.world
        self.redis = Node("locks")
        self.queue, self.troubles = queue_of(self), Troubles(self)
        for role in plan.workers + plan.clients:
            self._start(role)
        for arrival in plan.arrivals:
            world.later(arrival.at, self._call, arrival)
        for each in plan.troubles:
            world.later(each.at, self.troubles.begin, each)
        try:
            self._drain()
        except Restless:
            self.record("restless", calls=len(self.redis.server.do("KEYS", "*:calls:*")))
        else:
            self._note_leftovers()
        self.record("end")
        records = list(self.records)
        for host in self._everybody:
            host.loop.kill()
        for host in self._everybody:
            host.loop.dispose()
        return records

    def record(self, what, process=None, **fields):
        self.records.append({"what": what, "at": self.world.now, "process": process, **fields})
        if what == "start":
            self.runs[fields["id"]] += 1
        elif what in ("ended", "skipped"):
            self._ended.add(fields["id"])
        elif what == "forgotten":
            self._ended.update(fields["ids"])
        elif what == "accepted":
            self._open.add(fields["id"])
        elif what == "deferred" and fields["reason"] == "rate_limited" and not fields["position"]:
            self._retries_by = max(self._retries_by, self.world.now + fields["delay"])
        if what not in ("deferred", "kept", "warned"):
            self._end_lull()

    def living(self):
        return [each for each in self._everybody if each.loop.state != "dead"]

    def succeed(self, host):
        if self.hosts[host.role] is host:
            self._start(host.role)

    def _start(self, role):
        number = sum(each.role == role for each in self._everybody)
        self.hosts[role] = Host(self, role, number, self.version)
        self._everybody.append(self.hosts[role])

    def _call(self, arrival):
        async def call():
            await host.program.make(arrival.call)
            del self._calls[arrival]

        if (host := self.hosts[arrival.client]).loop.state != "dead":
            self._calls[arrival] = host
            host.loop.spawn(call())

    def _end_lull(self):
        self._eventful_at = self.world.now
        if self.world.lull():
            self.world.horizon = 0
            self.queue.end_lull()
            for host in self.living():
                host.end_lull()

    def _drain(self):
        """Until all is done and has had time to be tidied up, or nothing more will happen."""
        plan, world = self.plan, self.world
        ttl, rules = plan.application.longest_ttl, plan.application.rules
        last_input = max(each.at for each in plan.arrivals + plan.troubles)
        patience = 10_000 + 3 * max((rule.per for rule in rules), default=0)
        while True:
            settled_at = self.troubles.ended_at + max(ttl, 5) + 4 if self.troubles.ended_at else 0
            quiet_for = world.now - max(self._eventful_at, settled_at - QUIET)
            if self.troubles.active or quiet_for < QUIET:
                world.run(until=world.now + 1)
                continue
            if world.now > last_input and (self._is_done() or quiet_for > patience):
                return
            next_trouble = min((e.at for e in plan.troubles if e.at >= world.now), default=1e9)
            world.horizon = min(world.now + 8 * quiet_for, next_trouble - 1)
            until = min(world.now + 4 * quiet_for, max(next_trouble, world.now + 1))
            world.run(until=until, is_over=lambda: not world.lull() and self._is_eventful())

    def _is_eventful(self):
        return self._eventful_at == self.world.now

    def _is_done(self):
        is_calling = any(host.loop.state != "dead" for host in self._calls.values())
        # A copy, perhaps, of one that ended.
        is_parked = self.redis.server.do("KEYS", "*:message:*")
        is_busy = is_calling or is_parked or self.world.now < self._retries_by + QUIET
        return not is_busy and self._open <= self._ended and self.queue.is_empty

    def _note_leftovers(self):
        """A rate's charges and a cooldown's claim outlive their jobs, and expire by themselves."""
        server = InMemory(self.redis.server)
        has_cooldown = any(r.until in ("expired", "tick") for r in self.plan.application.rules)
        for name in leftovers(server):
            key = unspelt(name.partition("}:")[2])
            may_stay = key.startswith(("rate:lock:", "rate:log:", *["claim:"] * has_cooldown))
            if not (may_stay and server.ttl(name) >= 0):
                self.record("left", key=key)
        for host in self.living() if self._is_done() else ():
            host.note_leftovers()
