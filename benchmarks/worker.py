"""The jobs that the benchmark's stock workers run: with aiolocks, by hand, or with no lock."""

import os

from redis.asyncio import Redis

from testbed.apps import from_environment

from .body import Body

OURS, RETRY_LATER, WAIT_IN_SLOT, NO_LOCK = "ours", "retry later", "wait in the slot", "no lock"
STACKS = (2, 10)


def build(env):
    app, way = from_environment(env), env["BENCH_WAY"]
    redis, locks = Redis.from_url(app.url, max_connections=2000), app.locks
    body = Body(env["BENCH_LOG"], redis)

    def define(name, *rules):
        async def job(key: str, kind: str, seconds: float, trips: int = 0):
            if way in (OURS, NO_LOCK):
                return await body(kind, seconds, trips)
            lock = redis.lock(key, timeout=30, sleep=0.002 if app.name == "arq" else 0.01)
            if not await lock.acquire(blocking=way == WAIT_IN_SLOT):
                await app.come_back_later()
            try:
                await body(kind, seconds, trips)
            finally:
                await lock.release()

        job.__name__ = name
        rules = rules if way == OURS else ()
        return app.job(*rules, tries=10**6 if way == RETRY_LATER else 1)(job)

    def stack(size):
        """Locks and rates by turns, none of which ever blocks."""
        return [
            locks.rate_limited(f"{n}:{{key}}", limit=1000, per=1)
            if n % 2
            else locks.without_overlapping(f"{n}:{{key}}")
            for n in range(size)
        ]

    @app.job()
    async def alone(count: int, seconds: float, trips: int):
        for _ in range(count):
            await body("hot", seconds, trips)

    app.jobs = {
        "alone": alone,
        "bare": define("bare"),
        "plain": define("plain", locks.without_overlapping("{key}")),
        "debounced": define("debounced", locks.debounced("{key}", quiet=0)),
        **{f"stack{size}": define(f"stack{size}", *stack(size)) for size in STACKS},
    }
    return app


if "BENCH_WAY" in os.environ:
    entry = build(os.environ).entry()
