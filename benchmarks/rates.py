"""Rate limits. Each limiter is a function that waits for one permit of a key."""

import asyncio
import time
from functools import cache, partial

import limits.aio.storage
import limits.aio.strategies
import pyrate_limiter
import throttled.asyncio as throttled
from redis.asyncio import Redis

from aiolocks import Locks

from .locks import entering, race
from .rows import Row, counted, sized

LIMITS = "limits, moving window"
NEVER_REACHED = 100_000
POLL = 0.05  # `limits` has no way to wait


def ours(url, limit):
    return entering(partial(Locks(url).rate_limit, limit=limit, per=1))


def moving_window(url, limit):
    options = {"implementation": "redispy", "max_connections": 2000}
    storage = limits.aio.storage.RedisStorage(f"async+{url}", **options)
    limiter = limits.aio.strategies.MovingWindowRateLimiter(storage)
    rate = limits.RateLimitItemPerSecond(limit)

    async def permit(key):
        while not await limiter.hit(rate, key):
            await asyncio.sleep(POLL)

    return permit


def throttled_py(url, limit):
    store = throttled.RedisStore(url, {"CONNECTION_POOL_KWARGS": {"max_connections": 2000}})
    limiter = throttled.Throttled(using="gcra", quota=throttled.per_sec(limit), store=store)

    async def permit(key):
        if (await limiter.limit(key, timeout=60)).limited:
            raise TimeoutError("throttled-py gave up")

    return permit


def pyrate(url, limit):
    client, rates = Redis.from_url(url, max_connections=2000), [pyrate_limiter.Rate(limit, 1000)]

    async def build(key):
        bucket = await pyrate_limiter.RedisBucket.init(rates, client, f"pyrate:{key}")
        return pyrate_limiter.Limiter(bucket)

    limiter = cache(lambda key: asyncio.create_task(build(key)))

    async def permit(key):
        await (await limiter(key)).try_acquire_async(key)

    return permit


LIMITERS = {
    "ours": ours,
    LIMITS: moving_window,
    "throttled-py, GCRA": throttled_py,
    "pyrate-limiter": pyrate,
}


async def throughput(server):
    permits = {name: build(server.url, NEVER_REACHED) for name, build in LIMITERS.items()}
    for tasks, target in ((1, 1.1), (100, 6)):
        work = f"Permits, {counted(tasks, 'task')}"
        async for row in race(server, work, permits, tasks, {LIMITS: target}, {LIMITS: None}):
            yield row


async def crowd(server, permit, callers, limit):
    async def call():
        await permit("api")
        return time.perf_counter()

    await permit("warm-up")
    server.client.config_resetstat()
    times = await asyncio.gather(*(call() for _ in range(callers)))
    stats = server.client.info("commandstats")
    calls = sum(each["calls"] for name, each in stats.items() if name.startswith("cmdstat_eval"))
    # The first window's permits take no time.
    share = 100 * (callers / limit - 1) / (max(times) - min(times))
    commands = sum(each["calls"] for each in stats.values())
    return calls / callers, commands / callers, share


async def waiting(server):
    limit, windows = 50, sized(6)
    runs = {
        name: await crowd(server, build(server.url, limit), limit * windows, limit)
        for name, build in LIMITERS.items()
    }
    work, mine = f"{limit * windows} callers wait for {limit} a second", runs.pop("ours")
    for n, (what, unit, target, lower_is_better) in enumerate(
        (
            ("script calls", "a permit", 4, True),
            ("Redis commands", "a permit", None, True),
            ("share of the rate", "%", 98, False),
        )
    ):
        row = partial(Row, f"{work}: {what}", unit, [mine[n]], lower_is_better=lower_is_better)
        if target:
            yield row(target=target)
        for peer, theirs in runs.items():
            yield row(peer, [theirs[n]])
