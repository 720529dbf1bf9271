"""Stock workers that stay frozen while their queue is filled, and what they record."""

import asyncio
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import asynccontextmanager, nullcontext, suppress
from pathlib import Path

from testbed.apps import FRAMEWORKS, environment, stock_workers
from testbed.processes import Process, until

from . import worker

FRAMEWORK = FRAMEWORKS[0]
NAME = {"arq": "ARQ", "taskiq": "Taskiq"}[FRAMEWORK]


class Station:
    """`send` takes a job's name in `benchmarks.worker`, and its arguments."""

    def __init__(self, log, workers, send):
        self.log, self.workers, self.send = log, workers, send

    async def __aenter__(self):
        for n in range(10):
            await self.send("plain", f"warm-up:{n}", "warm-up", 0)
        await self.work_until("warm-up", 10)
        return self

    async def __aexit__(self, *exc_info):
        for each in self.workers:
            each.kill()

    async def work_until(self, kind, count, seconds=100):
        for each in self.workers:
            each.thaw()
        try:
            await until(lambda: self.log.read_text().count(kind) >= count, seconds, every=0.05)
            await asyncio.sleep(0.1)  # for the last job's release and result
        finally:
            for each in self.workers:
                each.freeze()

    def take_records(self, kind):
        """For each job of this kind: when it began and ended, its process, and that one's CPU."""
        lines = list(map(str.split, self.log.read_text().splitlines()))
        self.log.write_text("")
        return [tuple(map(float, fields)) for each, *fields in lines if each == kind]

    async def drain(self, count, at_most=None):
        """Jobs a second and CPU a job, over `count` jobs or the first `at_most` seconds."""
        with suppress(TimeoutError) if at_most else nullcontext():
            await self.work_until("hot", count, at_most or 100)
        stopped, records, clocks = time.monotonic(), self.take_records("hot"), defaultdict(list)
        for _, _, pid, cpu in records:
            clocks[pid].append(cpu)
        last = max(each[1] for each in records) if len(records) >= count else stopped
        return {
            "rate": len(records) / (last - min(each[0] for each in records)),
            "cpu": sum(each[-1] - each[0] for each in clocks.values()) * 1000 / len(records),
        }


@asynccontextmanager
async def station(server, way, count=2, url=None, **options):
    """The workers reach Redis at `url`, and the sender reaches it directly."""
    with tempfile.NamedTemporaryFile() as log:
        options["middleware"] = way == worker.OURS
        extra = {"BENCH_WAY": way, "BENCH_LOG": log.name}
        env = environment(FRAMEWORK, url or server.url, **options) | extra
        app = worker.build(environment(FRAMEWORK, server.url, **options) | extra)
        workers = await stock_workers(count, worker.__name__, env)

        def send(job, *args):
            return app.send(app.jobs[job], *args)

        try:
            async with Station(Path(log.name), workers, send) as ready:
                yield ready
        finally:
            await app.close()


@asynccontextmanager
async def docket_station(server, url):
    from docket import Docket

    from . import docket_worker

    with tempfile.NamedTemporaryFile() as log:
        command = ("-m", "docket", "worker", "--tasks", f"{docket_worker.__name__}:tasks")
        env = {"BENCH_LOG": log.name, "DOCKET_URL": url}
        workers = [Process(sys.executable, *command, "--url", url, env=env) for _ in range(2)]
        for each in workers:
            await each.says("Starting worker")
        async with Docket(url=server.url) as docket:

            def send(_, key, *args):
                fields = dict(zip(("kind", "seconds", "trips"), args, strict=False))
                return docket.add(docket_worker.job)(key=key, **fields)

            async with Station(Path(log.name), workers, send) as ready:
                yield ready
