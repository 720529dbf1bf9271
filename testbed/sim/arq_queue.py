"""Jobs that stay queued: ARQ's own worker, on a simulated Redis that has no troubles."""

import asyncio
import pickle
from contextlib import suppress
from functools import partial

from arq.worker import Worker

from aiolocks import clock

from ..apps.arq import App
from ..promises.program import describe
from .network import Node, Route

NAME, MARKERS = "arq:queue", "arq:in-progress:*"


class Queue:
    def __init__(self, run):
        self._run, self._node, self._workers = run, Node("queue"), {}
        self._routes = {}
        self._lulled = []  # what wakes each worker that has put off its next poll
        self._node.server.on_write.append(self.end_lull)

    @property
    def is_empty(self):
        return not self._node.server.do("ZCARD", NAME)

    def app(self, host):
        route = self._routes[host] = Route(self._node, self._run.world.later, host.latency)
        plan = self._run.plan
        return App(route, host.locks, slots=plan.slots, poll_delay=plan.poll_delay)

    async def work(self, host):
        worker = self._workers[host] = _Worker(self, host, **host.app.entry(), handle_signals=False)
        running = asyncio.create_task(worker.async_run())
        stop = asyncio.create_task(host.stop_requested.wait())
        await asyncio.wait([running, stop], return_when=asyncio.FIRST_COMPLETED)
        for ending in (worker.close(), running):
            with suppress(asyncio.CancelledError):
                await ending

    def host_is_gone(self, host):
        if (worker := self._workers.pop(host, None)) is not None:
            marked = [e.rpartition(":")[2] for e in self._node.server.do("KEYS", MARKERS)]
            elsewhere = {job for each in self._workers.values() for job in each.job_tasks}
            ids = [each for each in marked if each not in elsewhere]
            self._run.record("hidden", ids=ids, seconds=worker.in_progress_timeout_s + 1)

    def record_when_stored(self, host, job_id, result):
        """A result may reach the server after its worker has been killed."""
        outcome = pickle.loads(result)
        error = {} if outcome["s"] else describe(outcome["r"])
        record = partial(self._run.record, "ended", host.name, id=job_id, **error)
        self._routes[host].traps.append((result.decode("latin-1"), lambda _: record()))

    def parked_only_in(self, keyspace):
        return []

    def end_lull(self):
        while self._lulled:
            self._lulled.pop().set()

    async def skip_empty_polls(self):
        later = (f"({clock.time() * 1000:.0f}", "inf", "WITHSCORES", "LIMIT", "0", "1")
        do = self._node.server.do
        due = do("ZRANGEBYSCORE", NAME, "-inf", later[0][1:])
        if not all(do("EXISTS", MARKERS.replace("*", job_id)) for job_id in due):
            return
        times = [float(e) / 1000 - clock.time() for e in do("ZRANGEBYSCORE", NAME, *later)[1:]]
        times += [do("PTTL", marker) / 1000 for marker in do("KEYS", MARKERS)]
        self._lulled.append(over := asyncio.Event())
        timer = clock.call_later(min([*times, clock.lull()]), over.set)
        await over.wait()
        timer.cancel()


class _Worker(Worker):
    def __init__(self, queue, host, **settings):
        super().__init__(**settings)
        self._queue, self._host = queue, host

    async def heart_beat(self):
        """In place of the health check and the cron jobs, which read the system's clock."""
        if clock.lull():
            await self._queue.skip_empty_polls()

    async def finish_job(self, job_id, finish, result, *rest):
        if finish:
            self._queue.record_when_stored(self._host, job_id, result)
        await super().finish_job(job_id, finish, result, *rest)

    async def finish_failed_job(self, job_id, result):
        self._queue.record_when_stored(self._host, job_id, result)
        await super().finish_failed_job(job_id, result)
