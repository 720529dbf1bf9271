"""The jobs that the benchmark's stock workers run: with aiolocks, by hand, or with no lock."""

import asyncio
import os
import time

from redis.asyncio import Redis

from testbed.apps import from_environment

OURS, RETRY_LATER, WAIT_IN_SLOT, NO_LOCK = "ours", "retry later", "wait in the slot", "no lock"


def build(env):
    app, way = from_environment(env), env["BENCH_WAY"]
    log = os.open(env["BENCH_LOG"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    redis, locks = Redis.from_url(app.url, max_connections=2000), app.locks

    def record(kind, sent=0.0, began=0.0):
        now = time.monotonic()
        line = f"{kind} {sent} {began} {now} {os.getpid()} {time.process_time()}\n"
        os.write(log, line.encode())

    async def body(kind, seconds, sent):
        began = time.monotonic()
        if seconds:
            await asyncio.sleep(seconds)
        record(kind, sent, began)

    def define(name, **rule):
        async def job(key: str, kind: str, seconds: float, sent: float):
            if way in (OURS, NO_LOCK):
                return await body(kind, seconds, sent)
            lock = redis.lock(key, timeout=30, sleep=0.002 if app.name == "arq" else 0.01)
            if not await lock.acquire(blocking=way == WAIT_IN_SLOT):
                await app.come_back_later()
            try:
                await body(kind, seconds, sent)
            finally:
                await lock.release()

        job.__name__ = name
        rules = [locks.without_overlapping("{key}", **rule)] if way == OURS else []
        return app.job(*rules, tries=10**6 if way == RETRY_LATER else 1)(job)

    @app.job()
    async def alone(durations: list[float]):
        for seconds in durations:
            await body("hot", seconds, 0)

    app.on_pickup = lambda: record("pick-up")
    app.jobs = {
        "alone": alone,
        "plain": define("plain"),
        "ordered": define("ordered", ordered=True),
        "limited": define("limited", limit=4),
    }
    return app


if "BENCH_WAY" in os.environ:
    entry = build(os.environ).entry()
