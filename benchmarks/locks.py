"""Plain locks."""

import asyncio
import random
import statistics
import time
from contextlib import suppress
from contextvars import Context
from functools import partial

import redis.asyncio

from aiolocks import Locks
from testbed.processes import until
from testbed.proxy import Proxy
from testbed.scale import LOADS
from testbed.servers import Cluster, Server

from .rows import SLICE, Row, column, counted, in_turns, redis_cpu, sized

DEFAULT, TUNED, FIFO = "redis-py Lock", "redis-py Lock, 2 ms polls", "redis-fifo-lock"
ENV = f"redis-py {redis.__version__.split('.')[0]}"


def contenders(url, *names):
    """For each, a function from a key to an async context manager."""
    client = redis.asyncio.Redis.from_url(url, max_connections=2000)
    found = {
        "ours": Locks(url).lock,
        DEFAULT: partial(client.lock, timeout=30),
        TUNED: partial(client.lock, timeout=30, sleep=0.002),
    }
    with suppress(ImportError):
        from redis_fifo_lock import FifoLock

        fifos = {}
        found[FIFO] = lambda key: (
            fifos.get(key) or fifos.setdefault(key, FifoLock(client, key))
        ).hold()
    return {name: lock for name, lock in found.items() if name in ("ours", *names)}


async def repeat(step, tasks):
    """Each task calls `step` with its own key, at least once. Returns the calls and seconds."""
    count, began = 0, time.perf_counter()

    async def work(key):
        nonlocal count
        while True:
            await step(key)
            count += 1
            if time.perf_counter() > began + SLICE:
                return

    await asyncio.gather(*(work(f"key:{n}") for n in range(tasks)))
    return count, time.perf_counter() - began


def entering(block):
    async def step(key):
        async with block(key):
            pass

    return step


async def race(server, work, steps, tasks, targets=(), cpu_targets=(), rounds=5):
    """A row of speed for each peer, and one of the server's CPU for those in `cpu_targets`."""

    async def run(step):
        before = redis_cpu(server)
        count, seconds = await repeat(step, tasks)
        return {"rate": count / seconds, "cpu": (redis_cpu(server) - before) * 1e6 / count}

    runs = await in_turns({name: partial(run, step) for name, step in steps.items()}, rounds)
    ours = runs.pop("ours")
    for peer, theirs in runs.items():
        rates = (column(ours, "rate"), peer, column(theirs, "rate"))
        yield Row(work, "/s", *rates, dict(targets).get(peer))
        if peer in cpu_targets:
            cpu = (column(ours, "cpu"), peer, column(theirs, "cpu"))
            yield Row(f"{work}: Redis CPU", "µs each", *cpu, cpu_targets[peer], True)


def pairs(locks):
    return {name: entering(lock) for name, lock in locks.items()}


async def throughput(server):
    for tasks, target, cpu in ((1, 1.2, {DEFAULT: 0.5}), (100, 15, {}), (1000, 15, {})):
        work = f"Acquire and release, {counted(tasks, 'task')} ({ENV})"
        steps = pairs(contenders(server.url, DEFAULT, FIFO))
        async for row in race(server, work, steps, tasks, {DEFAULT: target}, cpu):
            yield row
    with Server() as empty:
        async with Locks(empty.url) as locks:
            await repeat(entering(locks.lock), 1000)
            used = empty.client.info()["connected_clients"] - 1
        yield Row(
            f"Connections for 1,000 tasks ({ENV})", "", [used], target=3, lower_is_better=True
        )


async def fifty_waiters(lock):
    chance, waits, turns = random.Random(1), [], [0] * 50
    end = time.perf_counter() + 4 * SLICE

    async def work(index):
        while (asked := time.perf_counter()) < end:
            async with lock("hot"):
                waits.append(time.perf_counter() - asked)
                turns[index] += 1
                await asyncio.sleep(0.001)
            await asyncio.sleep(chance.expovariate(200))

    await asyncio.gather(*map(work, range(50)))
    return {
        "p99": statistics.quantiles(waits, n=100)[98] * 1000,
        "jain": sum(turns) ** 2 / (50 * sum(each**2 for each in turns)),
        "rate": len(waits) / (time.perf_counter() - end + 4 * SLICE),
    }


async def hand_off(holder, waiter):
    async def wait():
        async with waiter("lone"):
            return time.perf_counter()

    gaps = []
    for _ in range(sized(9)):
        async with holder("lone"):
            task = asyncio.create_task(wait(), context=Context())
            await asyncio.sleep(random.uniform(0.005, 0.105))
            released = time.perf_counter()
        gaps.append(await task - released)
    return statistics.median(gaps) * 1000


async def contention(server):
    first, second = (contenders(server.url, DEFAULT, TUNED, FIFO) for _ in range(2))
    runs = await in_turns({name: partial(fifty_waiters, first[name]) for name in first}, 3, False)
    ours, work = runs.pop("ours"), f"One key, 50 waiters ({ENV})"
    yield Row(f"{work}: fairness", "Jain", column(ours, "jain"), target=0.99)
    for peer, theirs in runs.items():
        p99s, target = (column(ours, "p99"), peer, column(theirs, "p99")), {DEFAULT: 10}.get(peer)
        yield Row(f"{work}: p99 wait", "ms", *p99s, target, lower_is_better=True)
        yield Row(f"{work}: turns", "/s", column(ours, "rate"), peer, column(theirs, "rate"))
    gaps = await in_turns({n: partial(hand_off, first[n], second[n]) for n in first}, 3, False)
    ours = gaps.pop("ours")
    for peer, theirs in gaps.items():
        target = {DEFAULT: 50, FIFO: 1}.get(peer)
        yield Row(f"Release to a lone waiter ({ENV})", "ms", ours, peer, theirs, target, True)


async def network(server):
    with Proxy(server.port) as proxy:
        proxy.delay = 0.001
        for tasks in (1, 100):
            work = f"1 ms of added latency, {counted(tasks, 'task')}"
            steps = pairs(contenders(proxy.url, DEFAULT))
            async for row in race(server, work, steps, tasks, rounds=3):
                yield row
    with Cluster() as cluster:
        client = redis.asyncio.RedisCluster.from_url(cluster.url, max_connections=2000)
        steps = pairs({"ours": Locks(client).lock, DEFAULT: partial(client.lock, timeout=30)})
        async for row in race(server, "Cluster, 100 tasks", steps, 100, rounds=3):
            yield row
        await client.aclose()


async def cpu_to_drain(server, count):
    """Seconds of this process's CPU and of the server's, from the release to the last turn."""
    async with Locks(server.url) as locks, asyncio.TaskGroup() as waiters:
        lease, take_turn = await locks.acquire("hot", ttl=600), entering(locks.lock)
        turns = [waiters.create_task(take_turn("hot")) for _ in range(count)]

        async def all_are_in_line():
            return (await locks.inspect("hot")).waiting == count

        await until(all_are_in_line, 60, every=0.1)
        here, there = time.process_time(), redis_cpu(server)
        await lease.release()
        await asyncio.wait(turns)
        return time.process_time() - here, redis_cpu(server) - there


async def long_line(server):
    few, many = sized(5000), sized(50_000)
    short, long = await cpu_to_drain(server, few), await cpu_to_drain(server, many)
    work = f"Draining a line of {many:,} waiters"
    growth = [sum(long) / sum(short)]
    yield Row(f"{work}: CPU", f"times that of {few:,}", growth, target=12, lower_is_better=True)
    for whose, ours, theirs in zip(("client", "Redis"), long, short, strict=True):
        each = ([ours * 1e6 / many], f"a line of {few:,}", [theirs * 1e6 / few])
        yield Row(f"{work}: {whose} CPU", "µs each", *each, lower_is_better=True)


async def footprint(server):
    count, used = sized(10_000), lambda: server.client.info()["used_memory"]
    async with Locks(server.url) as locks:
        await (await locks.acquire("warm-up", ttl=1)).release()
        before = used()
        await asyncio.gather(*(locks.acquire(f"account:{n}", ttl=60) for n in range(count)))
        each = (used() - before) / count
    yield Row("Redis memory for a held lock", "bytes", [each], target=1000, lower_is_better=True)

    server.client.config_set("slowlog-log-slower-than", 100)
    server.client.config_set("slowlog-max-len", 100_000)
    for name, load in LOADS.items():
        server.client.flushall()
        server.client.slowlog_reset()
        async with Locks(server.url) as locks:
            await load(locks, count)
        with redis.Redis.from_url(server.url, protocol=2) as raw:
            log = raw.slowlog_get(100_000)
        slow = [each["duration"] for each in log if each["command"].startswith(b"EVALSHA")]
        work = f"Longest script call, {name.replace('_', ' ')}"
        yield Row(work, "ms", [max(slow) / 1000], target=10, lower_is_better=True)
