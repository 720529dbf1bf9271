"""Plain locks."""

import asyncio
import gc
import random
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from contextvars import Context
from functools import partial
from pathlib import Path

import redis.asyncio

from aiolocks import Locks
from testbed.proxy import Proxy
from testbed.scale import LOADS
from testbed.servers import Cluster, Server

from .rows import Row, column, in_turns

DEFAULT, TUNED, FIFO = "redis-py Lock", "redis-py Lock, 2 ms polls", "redis-fifo-lock"
ENV = f"redis-py {redis.__version__.split('.')[0]}"
SLICE = 0.5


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


async def pairs_a_second(lock, tasks, keys=None, seconds=SLICE):
    count, began = 0, time.perf_counter()

    async def work(key):
        nonlocal count
        while time.perf_counter() < began + seconds:
            async with lock(key):
                count += 1

    await asyncio.gather(*(work(f"key:{n % (keys or tasks)}") for n in range(tasks)))
    return count / (time.perf_counter() - began)


async def race(work, locks, tasks, targets=(), **options):
    rates = await in_turns(
        {name: partial(pairs_a_second, lock, tasks, **options) for name, lock in locks.items()}
    )
    ours = rates.pop("ours")
    for peer, theirs in rates.items():
        yield Row(f"{work} ({ENV})", "/s", ours, peer, theirs, dict(targets).get(peer))


async def throughput(server):
    for tasks, target in ((1, 1.1), (100, 10), (1000, 10)):
        work = f"Acquire and release, {tasks:,} task{'s on their own keys' if tasks > 1 else ''}"
        async for row in race(
            work, contenders(server.url, DEFAULT, FIFO), tasks, {DEFAULT: target}
        ):
            yield row
    with Server() as empty:
        async with Locks(empty.url) as locks:
            await pairs_a_second(locks.lock, 1000)
            used = empty.client.info()["connected_clients"] - 1
        yield Row(
            f"Connections for 1,000 tasks ({ENV})", "", [used], target=3, lower_is_better=True
        )


async def fifty_waiters(lock):
    chance, waits, turns = random.Random(1), [], [0] * 50
    end = time.perf_counter() + 2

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
        "rate": len(waits) / (time.perf_counter() - end + 2),
    }


async def hand_off(holder, waiter):
    async def wait():
        async with waiter("lone"):
            return time.perf_counter()

    gaps = []
    for _ in range(15):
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


def resident_mb():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


async def footprint(server):
    locks, used = Locks(server.url), lambda: server.client.info()["used_memory"]
    await (await locks.acquire("warm-up", ttl=1)).release()
    before = used()
    await asyncio.gather(*(locks.acquire(f"account:{n}", ttl=60) for n in range(20_000)))
    each = (used() - before) / 20_000
    yield Row("Redis memory for a held lock", "bytes", [each], target=1000, lower_is_better=True)

    async def churn(first, last):
        for n in range(first, last):
            async with locks.lock(f"once:{n}"):
                pass

    sizes = []
    for start, step in ((-100_000, 1000), (0, 10_000)):
        await asyncio.gather(*(churn(start + i * step, start + (i + 1) * step) for i in range(100)))
        sizes.append(resident_mb())
    work = "Process growth over a million acquisitions"
    yield Row(work, "MB", [sizes[1] - sizes[0]], target=2, lower_is_better=True)

    timed = "t = time.perf_counter(); import aiolocks; print(time.perf_counter() - t)"
    command = [sys.executable, "-E", "-c", f"import redis.asyncio, anyio, time; {timed}"]
    # The first run writes the bytecode that an installed package comes with.
    times = [float(subprocess.check_output(command)) * 1000 for _ in range(8)][1:]
    yield Row("`import aiolocks`, beyond redis-py and anyio", "ms", times, "", None, 30, True)


async def scale(server):
    server.client.config_set("slowlog-log-slower-than", 500)
    server.client.config_set("slowlog-max-len", 100_000)
    for name, load in LOADS.items():
        server.client.slowlog_reset()
        async with Locks(server.url) as locks:
            await load(locks, 100_000)
        with redis.Redis.from_url(server.url, protocol=2) as raw:
            log = raw.slowlog_get(100_000)
        slow = [each["duration"] for each in log if each["command"].startswith(b"EVALSHA")]
        work = f"Longest script call, {name.replace('_', ' ')}"
        yield Row(work, "ms", [max(slow, default=500) / 1000], target=10, lower_is_better=True)


async def wide(server):
    plain, heard = Locks(server.url), Locks(server.url)
    heard.on("*")(lambda event: None)
    for work, tasks, ours, peer, theirs, options in (
        ("10,000 tasks", 10_000, plain.lock, "100 tasks", plain.lock, {}),
        ("A listener on every event", 100, heard.lock, "none", plain.lock, {}),
        (
            "`limit=10`, 100 tasks on one key",
            100,
            partial(plain.lock, limit=10),
            "",
            None,
            {"keys": 1},
        ),
        (
            "`limit=100`, 1,000 tasks on one key",
            1000,
            partial(plain.lock, limit=100),
            "",
            None,
            {"keys": 1},
        ),
        ("50 hot keys, 500 tasks", 500, plain.lock, "", None, {"keys": 50}),
    ):
        rates = await in_turns(
            {
                "ours": partial(pairs_a_second, ours, tasks, **options),
                "theirs": partial(pairs_a_second, theirs or plain.lock, 100),
            }
        )
        yield Row(work, "/s", rates["ours"], peer or "100 free keys", rates["theirs"])

    with Proxy(server.port) as proxy:
        proxy.delay = 0.001
        for tasks in (1, 100):
            work = f"1 ms of added latency, {tasks} task{'s' * (tasks > 1)}"
            async for row in race(work, contenders(proxy.url, DEFAULT), tasks):
                yield row

    with Cluster() as cluster:
        client = redis.asyncio.RedisCluster.from_url(cluster.url, max_connections=2000)
        locks = {"ours": Locks(client).lock, DEFAULT: partial(client.lock, timeout=30)}
        for tasks in (100, 1000):
            async for row in race(f"Cluster, {tasks:,} tasks", locks, tasks):
                yield row
        await client.aclose()

    for count in (10_000, 100_000):
        await asyncio.gather(*(plain.acquire(f"{count}:{n}", ttl=120) for n in range(count)))
        began = time.perf_counter()
        found = [each async for each in plain.scan(f"{count}:*")]
        yield Row(f"`scan` of {len(found):,} locks", "s", [time.perf_counter() - began])
