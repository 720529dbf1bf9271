"""Runs the processes, breaks things, lets everything drain, and returns the history."""

import asyncio
import itertools
import json
import random
import re
import signal
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress
from math import inf

from aiolocks import LockUnavailable
from aiolocks.frameworks import BARE_WORKER
from aiolocks.leases import operator
from aiolocks.locks import space_of
from aiolocks.store.layout import LOCK, Layout

from ..apps import environment
from ..processes import Process
from ..promises.declarations import Call
from ..promises.history import History, Timing
from ..promises.program import spelt, unspelt
from ..servers import leftovers
from ..stacks import DUMP_SIGNAL
from . import app as chaos_app
from .app import DEFINITIONS, TTL

DRAIN_WITHIN, STOP_WITHIN = 120, 20
# The lag allows for a busy machine. A standstill may take a dead holder's `ttl` and 1 s, a missed
# turn of 2 s, a worker's poll and a lost reply.
TIMING = Timing(lag=0.25, standstill=TTL + 6)
WORKERS, PRODUCERS = ("worker0", "worker1", "worker2"), ("a", "b")

# Each framework's own way of bringing back a killed worker's jobs, made quick.
SETTINGS = {
    "arq": {"job_timeout": 8, "poll_delay": 0.1},
    "taskiq": {"idle_timeout": 6000, "unacknowledged_lock_timeout": 1},
}
REDELIVERY = {
    "arq": SETTINGS["arq"]["job_timeout"] + 10,
    "taskiq": SETTINGS["taskiq"]["idle_timeout"] / 1000
    + SETTINGS["taskiq"]["unacknowledged_lock_timeout"],
}
OPERATIONS = "locks.enter locks.release locks.renew places.park claims.claim calls.take"
OPERATIONS += " rates.enter debounce.announce debounce.check"


class Run:
    """The locks have a server of their own, behind the proxy. The queue is reached directly."""

    def __init__(self, framework, queue, server, proxy, path, seed, sabotage):
        self.framework, self.path = framework, path
        self.queue, self.server, self.proxy = queue, server, proxy
        self.chance, self.faults = random.Random(seed), Counter()
        self._redelivery = REDELIVERY[framework]
        self._common = {"CHAOS_HISTORY": str(path)}
        self._common |= {"CHAOS_SABOTAGE": "1"} if sabotage else {}
        self._definition = DEFINITIONS[0]  # the one that is being deployed
        self._definitions = dict.fromkeys(WORKERS + PRODUCERS, self._definition)
        self._bare = set()  # workers that start without the middleware
        self._processes, self._states = {}, {}
        self._labels = {}  # each process has a name of its own in the history
        self._numbers, self._replies_dropped = itertools.count(), 0
        self._seeds = (f"{seed}.{n}" for n in itertools.count())
        self._spells = Counter()
        self._deploying, self._damaging = asyncio.Lock(), asyncio.Lock()
        self.app = chaos_app.build(self._environment(WORKERS[0]))

    async def run(self, seconds, gap):
        supervisor = asyncio.create_task(self._supervise())
        try:
            async with asyncio.TaskGroup() as faults:
                end = time.monotonic() + seconds
                while time.monotonic() < end:
                    await asyncio.sleep(self.chance.uniform(0, 2 * gap))
                    name = self.chance.choices(list(FAULTS), FAULTS.values())[0]
                    self.faults[name] += 1
                    faults.create_task(getattr(self, name)(self.chance.random()))
            for name in PRODUCERS:
                self._kill(name)
                del self._definitions[name], self._processes[name]
            await self._drain()
        finally:
            supervisor.cancel()
            for name, process in self._processes.items():
                self._bury(name, process)
            await self.app.close()
        return self.history()

    # Each fault takes one number from 0 to 1, so that the seed alone decides the whole schedule.

    async def kill_worker(self, roll):
        self._kill(WORKERS[int(roll * 3)])

    async def kill_producer(self, roll):
        self._kill(PRODUCERS[int(roll * 2)])

    async def freeze(self, roll):
        name = (WORKERS + PRODUCERS)[int(roll * 500) % 5]
        process, seconds = self._processes[name], roll * 2.5 * TTL
        process.freeze()
        if name in WORKERS:
            self._note_jobs_in_hand(seconds)
        with self._spell("freeze", process=self._labels[name]):
            await asyncio.sleep(seconds)
        process.thaw()

    async def cut(self, roll):
        self.proxy.go_down()
        with self._spell("outage"):
            await asyncio.sleep(roll**2 * 2 * TTL)
        self.proxy.come_back()

    async def go_silent(self, roll):
        self.proxy.silent = True
        with self._spell("outage"):
            await asyncio.sleep(roll**2 * 2 * TTL)
        self.proxy.come_back()

    async def drop_reply(self, roll):
        operations = OPERATIONS.split()
        self.proxy.drop_reply_to(operations[int(roll * len(operations))])

    async def delay_replies(self, roll):
        self.proxy.delay = roll * 0.4
        with self._spell("slow", delay=self.proxy.delay):
            await asyncio.sleep(2)
        self.proxy.delay = 0

    async def flush_scripts(self, roll):
        with self._spell("lost reply"):  # each process has to connect and send again
            self.server.do("SCRIPT", "FLUSH")

    async def restart_redis(self, roll):
        with self._spell("outage"):
            (self.server if roll < 0.5 else self.queue).restart()
        if roll >= 0.5:
            self._note_jobs_in_hand(self._redelivery)

    async def restart_worker(self, roll):
        await self._restart(WORKERS[int(roll * 3)])

    async def change_limit(self, roll):
        await self._deploy(roll, keeping=0)

    async def change_key(self, roll):
        await self._deploy(roll, keeping=1)

    async def drop_middleware(self, roll):
        name = WORKERS[int(roll * 3)]
        async with self._deploying:
            with self._spell("bare"):
                self._bare.add(name)
                await self._restart(name)
                await asyncio.sleep(1 + 2 * roll)
                self._bare.remove(name)
                await self._restart(name)

    async def damage_key(self, roll):
        """Hides a lock's record behind a value of the wrong type, and then puts it back.

        Deleting it would be Redis forgetting a holder, for which nothing is promised.
        """
        kinds = [each for each in chaos_app.kinds(*self._definition).values() if each.rule("lock")]
        kind = kinds[int(roll * 1000) % len(kinds)]
        async with self._damaging:
            lock = spelt(kind.rule("lock")).names(kind.name, Call("", kind.name))[0]
            names = (Layout("aiolocks").shard(lock) + LOCK + lock, "chaos:hidden")
            with self._spell("damage", key=unspelt(lock)):
                self.server.do("EVAL", DAMAGE, 2, *names)
                await asyncio.sleep(1 + roll * 2 * TTL)
                self.server.do("EVAL", MEND, 2, *names)

    async def fill_memory(self, roll):
        self.server.do("CONFIG", "SET", "maxmemory", 1)
        with self._spell("full"):
            await asyncio.sleep(1 + roll * 2 * TTL)
        if not self._spells["full"]:
            self.server.do("CONFIG", "SET", "maxmemory", 0)

    @contextmanager
    def _spell(self, what, **fields):
        began = time.monotonic()
        self._spells[what] += 1
        yield
        self._spells[what] -= 1
        self.app.record("trouble", kind=what, began=began, **fields)

    async def _deploy(self, roll, keeping):
        """`keeping` is the index of the part of the definition that stays."""
        now = self._definition
        others = [each for each in DEFINITIONS if each[keeping] == now[keeping] and each != now]
        self._definition = definition = others[int(roll * len(others))]
        async with self._deploying:
            with self._spell("deploy"):
                for name in random.Random(roll).sample(WORKERS + PRODUCERS, 5):
                    self._definitions[name] = definition
                    await self._restart(name)

    def _kill(self, name):
        self._processes[name].kill()
        self._note_end(name)

    def _note_end(self, name):
        if (state := self._states[name]) == "down":
            return
        self._set_state(name, "down")
        # A worker that is asked to stop has to give its jobs back.
        is_killed = self._processes[name].popen.returncode == -signal.SIGKILL
        is_abrupt = is_killed or state != "stopping" or name in PRODUCERS
        with self._spell("kill" if is_abrupt else "restart", process=self._labels[name]):
            if is_abrupt and name in WORKERS:
                self._note_jobs_in_hand(self._redelivery)

    async def _restart(self, name):
        """Sends SIGTERM, and waits until the supervisor has a successor at work."""
        process = self._processes[name]
        if self._states[name] != "down":
            self._set_state(name, "stopping")
        process.popen.terminate()
        deadline = time.monotonic() + STOP_WITHIN
        while self._processes[name] is process or self._states[name] == "up":
            if process.alive and time.monotonic() > deadline:
                self.app.record("error", text=f"{self._labels[name]} did not stop on SIGTERM")
                await self._dump_stacks(name)
                process.kill()
            await asyncio.sleep(0.1)

    def _environment(self, name):
        bare = name in self._bare
        options = {"locks_url": self.proxy.url, "ttl": TTL, "middleware": not bare}
        env = environment(self.framework, self.queue.url, **options, **SETTINGS[self.framework])
        env |= self._common | {"CHAOS_VERSION": str(DEFINITIONS.index(self._definitions[name]))}
        return env

    def _start(self, name):
        self._labels[name] = f"{name}.{next(self._numbers)}"
        env = self._environment(name) | {"CHAOS_PROCESS": self._labels[name]}
        slots = self.app.slots * (name in WORKERS and name not in self._bare)
        self._set_state(name, "up", version=int(env["CHAOS_VERSION"]), slots=slots)
        if name in WORKERS:
            return self.app.stock_worker(chaos_app.__name__, env)
        self._set_state(name, "ready")
        return Process(sys.executable, "-m", chaos_app.__name__, next(self._seeds), env=env)

    def _set_state(self, name, state, **fields):
        """It goes from "up" to "ready", perhaps "stopping", and "down"."""
        self._states[name] = state
        self.app.record(state, process=self._labels[name], **fields)

    def _bury(self, name, process):
        process.kill()
        with self.path.with_name(f"{name}.log").open("a") as log:
            print(process.output, f"=== exit {process.popen.returncode} ===", sep="\n", file=log)

    async def _supervise(self):
        # Both frameworks' workers exit when their queue's connection breaks.
        while True:
            for name in self._definitions:
                process, state = self._processes.get(name), self._states.get(name)
                if process and process.alive:
                    if state == "up" and self.app.ready in process.output:
                        self._set_state(name, "ready")
                    continue
                if process:
                    self._bury(name, process)
                    self._note_end(name)
                self._processes[name] = self._start(name)
            if self.proxy.replies_dropped > self._replies_dropped:
                self._replies_dropped = self.proxy.replies_dropped
                self.app.record("trouble", kind="lost reply", began=time.monotonic() - 0.2)
            await asyncio.sleep(0.2)

    def _note_jobs_in_hand(self, seconds):
        """The queue does not say which worker has a job, so this notes those of all workers."""
        client, ids = self.queue.client, []
        if self.framework == "arq":
            ids = [name.rpartition(":")[2] for name in client.keys("arq:in-progress:*")]
        elif client.exists("taskiq") and client.xinfo_groups("taskiq"):
            for entry in client.xpending_range("taskiq", "taskiq", "-", "+", 10_000):
                message = client.xrange("taskiq", entry["message_id"], entry["message_id"])
                ids += re.findall(r'"task_id": ?"([^"]+)"', str(message))
        self.app.record("hidden", ids=ids, seconds=seconds)

    async def _dump_stacks(self, *names):
        for name in names:
            process = self._processes[name]
            before = len(process.output)
            process.signal(DUMP_SIGNAL)
            await asyncio.sleep(1)  # a process that hangs may never answer
            print(f"--- the stacks of {name} ---", process.output[before:], sep="\n", flush=True)

    async def _drain(self):
        deadline, quiet = time.monotonic() + DRAIN_WITHIN, 0
        while time.monotonic() < deadline and quiet < 2:
            with suppress(Exception):  # a stream broker looks for lost messages only on a new one
                await self.app.send(self.app.nudge)
            await asyncio.sleep(0.5)
            await self._tidy_after_bare_workers()
            quiet = 0 if self._has_unfinished_jobs() or self._leftovers() else quiet + 1
        if quiet < 2:
            await self._dump_stacks(*WORKERS)
        for name in self._leftovers():
            self.app.record("left", key=unspelt(name.partition("}:")[2]))

    async def _tidy_after_bare_workers(self):
        """The claim or place of a job that they refused stays until the next job for its key
        clears it, and by now there is none. Only those jobs' are removed."""
        locks, space = self.app.locks, space_of(self.app.locks)
        refused = self._refused(self._records())
        with suppress(LockUnavailable):
            for lock in [each async for each in locks.scan()]:
                for holder in lock.holders:
                    if holder.job_id in refused:
                        await locks.force_release(lock.key, token=holder.token)
                absent = await operator.to_skip(space, lock.key, every=True)
                if absent and refused.issuperset(each.job_id for each in absent):
                    await operator.skip(space, lock.key, every=True)

    @staticmethod
    def _refused(records):
        return {each["id"] for each in records if BARE_WORKER in each.get("text", "")}

    def _leftovers(self):
        """A debounce key keeps, for a week, each dispatch whose end it cannot hear of: one whose
        send was cut short, or that a worker without the middleware refused."""
        history, unheard = self.history(), Counter()
        refused = self._refused(history.records)
        for name, dispatches in history.groups(lambda rule: rule.what == "debounce").items():
            unheard[name] = sum(e.accepted == inf or e.call.id in refused for e, _ in dispatches)

        def is_excused(name):
            most = unheard[unspelt(name.partition("}:debounce:")[2])]
            return most and self.server.client.hlen(name) - 1 <= most

        return [name for name in leftovers(self.server) if not is_excused(name)]

    def _has_unfinished_jobs(self):
        return any(log.was_queued and log.finished == inf for log in self.history().logs.values())

    def history(self):
        return History(chaos_app.APPLICATION, self._records(), TIMING)

    def _records(self):
        return [json.loads(line) for line in self.path.read_text().split("\n")[:-1]]


FAULTS = {
    "kill_worker": 3,
    "kill_producer": 1,
    "freeze": 3,
    "cut": 2,
    "go_silent": 1,
    "drop_reply": 4,
    "delay_replies": 2,
    "flush_scripts": 1,
    "restart_redis": 1,
    "restart_worker": 3,
    "change_limit": 1,
    "change_key": 1,
    "drop_middleware": 1,
    "damage_key": 1,
    "fill_memory": 1,
}

# The first line lets a script run on a full server.
DAMAGE = """#!lua flags=allow-oom
if redis.call('EXISTS', KEYS[1]) == 1 then redis.call('RENAME', KEYS[1], KEYS[2]) end
redis.call('RPUSH', KEYS[1], 'damage')
"""
MEND = """#!lua flags=allow-oom
redis.call('DEL', KEYS[1])
if redis.call('EXISTS', KEYS[2]) == 1 then redis.call('RENAME', KEYS[2], KEYS[1]) end
"""
