"""The other features, each at a small size and a large one."""

import asyncio
import io
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, redirect_stdout
from functools import partial

import redis.asyncio

from aiolocks import Locks, cli
from aiolocks.jobs.stamp import Stamp
from aiolocks.leases.acquire import Standing
from testbed.scale import Crowd, in_waves

from .dispatch import compare, sender, serials
from .jobs import UNTHROTTLED, on_free_keys
from .locks import DEFAULT, pairs, race
from .rows import SLICE, Row, counted, in_turns, sized
from .stations import NAME, station
from .worker import OURS, STACKS


async def sync_pairs_a_second(lock, threads):
    def work(n):
        count = 0
        while time.perf_counter() < began + SLICE:
            with lock(f"key:{n}"):
                count += 1
        return count

    began = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(work, range(threads))) / (time.perf_counter() - began)


async def locks(server):
    ours, client = Locks(server.url), redis.asyncio.Redis.from_url(server.url)

    async def one_by_one(keys, _):
        async with AsyncExitStack() as stack:
            for key in keys:
                await stack.enter_async_context(client.lock(key, timeout=30))

    for size in (2, 100):
        keys = [f"account:{n}" for n in range(size)]
        steps = pairs({"ours": lambda _, keys=keys: ours.lock_all(keys)})
        steps[f"{DEFAULT}, one by one"] = partial(one_by_one, keys)
        async for row in race(server, f"`lock_all` of {size} keys", steps, 1, rounds=3):
            yield row

    theirs = partial(redis.Redis.from_url(server.url, max_connections=2000).lock, timeout=30)
    for threads in (1, 100):
        run = partial(sync_pairs_a_second, threads=threads)
        rates = await in_turns({OURS: partial(run, ours.lock), DEFAULT: partial(run, theirs)}, 3)
        work = f"Sync acquire and release, {counted(threads, 'thread')}"
        yield Row(work, "/s", rates[OURS], DEFAULT, rates[DEFAULT])


async def rules(server):
    debounced, plain = sender(server, partial(Locks.debounced, quiet=60)), sender(server)
    for how, argument, at_once in (
        ("one at a time on one key", int, 1),
        ("100 at once on new keys", serials.__next__, 100),
    ):
        contest = (f"debounced dispatch, {how}", debounced, "no rule", plain, argument)
        yield await compare(server, *contest, rounds=3, at_once=at_once)

    server.client.flushall()
    jobs = {"debounced": "a debounced job that is due"}
    jobs |= {f"stack{size}": f"a job with {size} free rules" for size in STACKS}
    async with station(server, OURS, 1, **UNTHROTTLED) as workers:
        runs = {job: partial(on_free_keys, workers, job, sized(300)) for job in ("bare", *jobs)}
        rates = await in_turns(runs, 3, warm_up=False)
    for job, work in jobs.items():
        yield Row(f"{NAME}, {work}", "/s", rates[job], "no rule", rates["bare"])


async def fill(locks, size):
    """Held locks, a tenth of them with a waiter, and a line each of parked and of absent jobs."""
    await in_waves(lambda n: locks.acquire(f"key:{n}", ttl=600), size)
    await in_waves(lambda n: Crowd(locks, f"key:{n}").enter(600), size // 10)
    await locks.acquire("hot", ttl=600)
    await in_waves(Crowd(locks, "hot").park, size)
    await in_waves(Crowd(locks, "ordered").reserve, size)


async def command(server, words):
    """In this process, so that the time is not that of starting Python."""
    with redirect_stdout(io.StringIO()) as output:
        status = await asyncio.to_thread(cli.main, ["--url", server.url, *words.split()])
    # The doctor finds fault with a queue that no worker serves.
    if status not in ((0, 1) if words == "doctor" else (0,)):
        raise RuntimeError(f"`{words}` exited with {status}: {output.getvalue()}")


def taskiq_message(job_id, ticket):
    from taskiq import TaskiqMessage

    stamp = Stamp(job_id, job_id, standing=Standing(ticket, "hot"))
    fields = {"labels": {"aiolocks": stamp.dumps()}, "args": [], "kwargs": {}}
    return TaskiqMessage(task_id=job_id, task_name="job", **fields).model_dump_json().encode()


def broker():
    """For `requeue`."""
    from taskiq_redis import RedisStreamBroker

    return RedisStreamBroker(os.environ["BENCH_BROKER"])


async def timed(work, step):
    began = time.perf_counter()
    await step
    return Row(work, "ms", [(time.perf_counter() - began) * 1000])


async def commands(server):
    os.environ["BENCH_BROKER"] = server.url
    run = (sys.executable, "-m", "aiolocks", "--url", server.url, "run", "key", "--", "true")
    started = asyncio.to_thread(subprocess.run, run, check=True)
    yield await timed("`aiolocks run key -- true`, with starting Python", started)
    for size in (sized(1000), sized(10_000)):
        server.client.flushall()
        async with Locks(server.url) as locks:
            await fill(locks, size)
            steps = {"backlog()": locks.backlog}
            for words in ("list", "show hot", "queues", "doctor", "skip ordered --all", "drop hot"):
                steps[f"aiolocks {words}"] = partial(command, server, words)
            for name, step in steps.items():
                yield await timed(f"`{name}`, {size:,} locks and jobs", step())
            server.client.flushall()
            await locks.acquire("hot", ttl=600)
            await in_waves(partial(Crowd(locks, "hot").park, body=taskiq_message), size)
            requeue = command(server, f"requeue {__name__}:broker --from queue")
            yield await timed(f"`aiolocks requeue`, {size:,} jobs", requeue)
