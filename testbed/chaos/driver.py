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

from aiolocks import LockUnavailable
from aiolocks.frameworks import BARE_WORKER
from aiolocks.leases import operator
from aiolocks.locks import space_of
from aiolocks.store.layout import LOCK, Layout

from ..apps import environment
from ..processes import Process
from ..servers import leftovers
from ..stacks import DUMP_SIGNAL
from . import app as chaos_app
from .liveness import Timing

TTL, DRAIN_WITHIN, STOP_WITHIN = 1.5, 120, 20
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

    def __init__(self, framework, queue, server, proxy, history, seed, sabotage):
        self.framework, self.history = framework, history
        self.queue, self.server, self.proxy = queue, server, proxy
        self.chance, self.faults = random.Random(seed), Counter()
        self.timing = Timing(TTL, REDELIVERY[framework], chaos_app.ORDER_TIMEOUT)
        self._common = {"CHAOS_HISTORY": str(history)}
        self._common |= {"CHAOS_SABOTAGE": "1"} if sabotage else {}
        self._definition = chaos_app.Definition()  # the one that is being deployed
        self._definitions = dict.fromkeys(WORKERS + PRODUCERS, self._definition)
        self._bare = set()  # workers that start without the middleware
        self._processes, self._states = {}, {}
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
                del self._definitions[name]
                self._processes.pop(name).kill()
            await self._drain()
        finally:
            supervisor.cancel()
            for name, process in self._processes.items():
                self._bury(name, process)
            await self.app.close()
        return self._records()

    # Each fault takes one number from 0 to 1, so that the seed alone decides the whole schedule.

    async def kill_worker(self, roll):
        self._processes[f"worker{int(roll * 3)}"].kill()

    async def kill_producer(self, roll):
        self._processes["ab"[int(roll * 2)]].kill()

    async def freeze(self, roll):
        name = (WORKERS + PRODUCERS)[int(roll * 500) % 5]
        process, seconds = self._processes[name], roll * 2.5 * TTL
        process.freeze()
        if name in WORKERS:
            self._note_jobs_in_hand(seconds)
        with self._spell("frozen", process=name):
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
        self.server.do("SCRIPT", "FLUSH")

    async def restart_redis(self, roll):
        with self._spell("outage"):
            (self.server if roll < 0.5 else self.queue).restart()
        if roll >= 0.5:
            self._note_jobs_in_hand(self.timing.redelivery)

    async def restart_worker(self, roll):
        await self._restart(WORKERS[int(roll * 3)])

    async def change_limit(self, roll):
        others = [limit for limit in chaos_app.LIMITS if limit != self._definition.limit]
        await self._deploy(roll, limit=others[int(roll * len(others))])

    async def change_key(self, roll):
        await self._deploy(roll, version=(self._definition.version + 1) % chaos_app.KEY_VERSIONS)

    async def drop_middleware(self, roll):
        name = WORKERS[int(roll * 3)]
        async with self._deploying:
            self._bare.add(name)
            await self._restart(name)
            await asyncio.sleep(1 + 2 * roll)
            self._bare.remove(name)
            await self._restart(name)

    async def damage_key(self, roll):
        """Hides a lock's record behind a value of the wrong type, and then puts it back.

        Deleting it would be Redis forgetting a holder, for which nothing is promised.
        """
        kinds = [name for name, kind in self.app.kinds.items() if not (kind.per or kind.debounced)]
        kind = kinds[int(roll * 1000) % len(kinds)]
        key = "a0" if self.app.kinds[kind].ordered else "0"
        async with self._damaging:
            lock = chaos_app.lock_name(kind, self._definition.version, key)
            names = (Layout("aiolocks").shard(lock) + LOCK + lock, "chaos:hidden")
            with self._spell("damaged", kind=kind, key=key):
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
        self.app.record(what, began=began, **fields)

    async def _deploy(self, roll, **change):
        self._definition = definition = self._definition._replace(**change)
        async with self._deploying:
            for name in random.Random(roll).sample(WORKERS + PRODUCERS, 5):
                self._definitions[name] = definition
                await self._restart(name)

    async def _restart(self, name):
        """Sends SIGTERM, and waits until the supervisor has a successor at work."""
        process = self._processes[name]
        self._set_state(name, "stopping")
        process.popen.terminate()
        deadline = time.monotonic() + STOP_WITHIN
        while self._processes[name] is process or self._states[name] == "starting":
            if process.alive and time.monotonic() > deadline:
                self.app.record("stuck", process=name)
                await self._dump_stacks(name)
                process.kill()
            await asyncio.sleep(0.1)

    def _environment(self, name):
        bare = name in self._bare
        options = {"locks_url": self.proxy.url, "ttl": TTL, "middleware": not bare}
        env = environment(self.framework, self.queue.url, **options, **SETTINGS[self.framework])
        env |= self._common | {"CHAOS_DEFINITION": json.dumps(self._definitions[name])}
        return env | ({"CHAOS_BARE": "1"} if bare else {})

    def _start(self, name):
        env = self._environment(name)
        self._set_state(name, "starting" if name in WORKERS else "up")
        if name in WORKERS:
            return self.app.stock_worker(chaos_app.__name__, env)
        return Process(sys.executable, "-m", chaos_app.__name__, name, next(self._seeds), env=env)

    def _set_state(self, name, state):
        self._states[name] = state
        if name in WORKERS:
            self.app.record("worker", process=name, state=state)

    def _bury(self, name, process):
        process.kill()
        with self.history.with_name(f"{name}.log").open("a") as log:
            print(process.output, f"=== exit {process.popen.returncode} ===", sep="\n", file=log)

    async def _supervise(self):
        # Both frameworks' workers exit when their queue's connection breaks.
        while True:
            for name in self._definitions:
                process, state = self._processes.get(name), self._states.get(name)
                if process and process.alive:
                    if state == "starting" and self.app.ready in process.output:
                        self._set_state(name, "bare" if name in self._bare else "up")
                    continue
                if process:
                    self._bury(name, process)
                    # A worker that is asked to stop has to give its jobs back.
                    killed = process.popen.returncode == -signal.SIGKILL
                    if name in WORKERS and (killed or state != "stopping"):
                        self._note_jobs_in_hand(self.timing.redelivery)
                self._processes[name] = self._start(name)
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
        self.app.record("in_hand", ids=ids, seconds=seconds)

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
            quiet = 0 if await self._unfinished() or self._leftovers() else quiet + 1
        if quiet < 2:
            await self._dump_stacks(*WORKERS)
        for name in self._leftovers():
            self.app.record("left", id=name)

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
        return {each["id"] for each in records if BARE_WORKER in each.get("error", "")}

    def _leftovers(self):
        """A debounce key keeps, for a week, each dispatch whose end it cannot hear of: one whose
        send was cut short, or that a worker without the middleware refused."""
        records, unheard = self._records(), Counter()
        heard = {each["id"] for each in records if each["what"] == "accepted"}
        heard -= self._refused(records)
        for job in records:
            if job["what"] == "sending" and job["debounced"] and job["id"] not in heard:
                unheard[chaos_app.lock_name(job["kind"], job["version"], job["key"])] += 1

        def is_excused(name):
            most = unheard[name.partition("}:debounce:debounce:")[2]]
            return most and self.server.client.hlen(name) - 1 <= most

        return [name for name in leftovers(self.server) if not is_excused(name)]

    async def _unfinished(self):
        """Notes the jobs that failed visibly, and returns those with no outcome."""
        records = self._records()
        accepted = {each["id"] for each in records if each["what"] == "accepted"}
        accepted |= {each["holder"] for each in records if each["what"] == "superseded"}
        ends = ("done", "failed", "superseded")
        open_ = accepted - {each["id"] for each in records if each["what"] in ends}
        for job_id in open_:
            if error := await self.app.failure_of(job_id):
                self.app.record("failed", id=job_id, error=repr(error))
        return open_

    def _records(self):
        return [json.loads(line) for line in self.history.read_text().split("\n")[:-1]]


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
