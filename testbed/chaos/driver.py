"""Runs the processes, breaks things, lets everything drain, and returns the history."""

import asyncio
import itertools
import json
import random
import sys
import time
from collections import Counter
from contextlib import suppress
from functools import partial

from ..apps import environment
from ..processes import Process
from ..servers import leftovers
from . import app as chaos_app

TTL, DRAIN_WITHIN = 1.5, 120

# Each framework's own way of bringing back a killed worker's jobs, made quick.
SETTINGS = {
    "arq": {"job_timeout": 8, "poll_delay": 0.1},
    "taskiq": {"idle_timeout": 6000, "unacknowledged_lock_timeout": 1},
}
OPERATIONS = "locks.enter locks.release locks.renew places.park claims.claim calls.take"


class Run:
    """The locks are reached through the proxy, and the queue directly."""

    def __init__(self, framework, server, proxy, history, seed, sabotage):
        self.server, self.proxy, self.history = server, proxy, history
        self.chance, self.faults = random.Random(seed), Counter()
        self.env = environment(
            framework, server.url, locks_url=proxy.url, ttl=TTL, **SETTINGS[framework]
        )
        self.env |= {"CHAOS_HISTORY": str(history)} | ({"CHAOS_SABOTAGE": "1"} if sabotage else {})
        self.app = chaos_app.build(self.env)
        self._seeds = (f"{seed}.{n}" for n in itertools.count())
        self._starters = {
            f"worker{n}": partial(self.app.stock_worker, chaos_app.__name__, self.env)
            for n in range(3)
        }
        self._starters |= {name: partial(self._producer, name) for name in ("a", "b")}
        self._processes = {}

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
            for name in ("a", "b"):
                del self._starters[name]
                self._processes.pop(name).kill()
            await self._drain()
        finally:
            supervisor.cancel()
            for process in self._processes.values():
                process.kill()
            await self.app.close()
        return self._records()

    # Each fault takes one number from 0 to 1, so that the seed alone decides the whole schedule.

    async def kill_worker(self, roll):
        self._processes[f"worker{int(roll * 3)}"].kill()

    async def kill_producer(self, roll):
        self._processes["ab"[int(roll * 2)]].kill()

    async def freeze(self, roll):
        process = self._processes[sorted(self._processes)[int(roll * 500) % 5]]
        process.freeze()
        await asyncio.sleep(roll * 2.5 * TTL)
        process.thaw()

    async def cut(self, roll):
        self.proxy.go_down()
        await asyncio.sleep(roll**2 * 2 * TTL)
        self.proxy.come_back()

    async def go_silent(self, roll):
        self.proxy.silent = True
        await asyncio.sleep(roll**2 * 2 * TTL)
        self.proxy.come_back()

    async def drop_reply(self, roll):
        operations = OPERATIONS.split()
        self.proxy.drop_reply_to(operations[int(roll * len(operations))])

    async def delay_replies(self, roll):
        self.proxy.delay = roll * 0.4
        await asyncio.sleep(2)
        self.proxy.delay = 0

    async def flush_scripts(self, roll):
        self.server.do("SCRIPT", "FLUSH")

    async def restart_redis(self, roll):
        self.server.restart()

    def _producer(self, name):
        command = (sys.executable, "-m", chaos_app.__name__, name, next(self._seeds))
        return Process(*command, env=self.env)

    async def _supervise(self):
        # Both frameworks' workers exit when their queue's connection breaks.
        while True:
            for name, start in self._starters.items():
                if name not in self._processes or not self._processes[name].alive:
                    if name in self._processes:
                        self._processes[name].kill()
                    self._processes[name] = start()
            await asyncio.sleep(0.2)

    async def _drain(self):
        deadline, quiet = time.monotonic() + DRAIN_WITHIN, 0
        while time.monotonic() < deadline and quiet < 2:
            with suppress(Exception):  # a stream broker looks for lost messages only on a new one
                await self.app.send(self.app.nudge)
            await asyncio.sleep(0.5)
            quiet = 0 if await self._unfinished() or leftovers(self.server) else quiet + 1
        for name in leftovers(self.server):
            self.app.record("left", id=name)

    async def _unfinished(self):
        """Notes the jobs that failed visibly, and returns those with no outcome."""
        records = self._records()
        accepted = {each["id"] for each in records if each["what"] == "accepted"}
        open_ = accepted - {each["id"] for each in records if each["what"] in ("done", "failed")}
        for job_id in list(open_)[:20]:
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
}
