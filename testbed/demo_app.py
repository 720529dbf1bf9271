"""The demo's jobs, and its measurements on one framework."""

import asyncio
import json
import logging
import os
import sys
import time

from redis.asyncio import Redis

from .apps import FRAMEWORKS, environment, from_environment, stock_workers
from .processes import exit_on_sigterm, until

DEPOSITS, TTL = 50, 2
CALLS, RATE, EDITS = 30, 10, 20


def build(env):
    app = from_environment(env)
    app.redis = redis = Redis.from_url(app.url)

    async def add_one(account):
        balance = int(await redis.get(account) or 0)
        await asyncio.sleep(0.01)
        await redis.set(account, balance + 1)

    @app.job()
    async def unlocked(account: str):
        await add_one(account)

    @app.job(app.locks.without_overlapping("{account}"))
    async def locked(account: str):
        await add_one(account)

    @app.job(app.locks.unique("{user}"))
    async def report(user: int):
        await redis.incr("reports")
        await redis.blpop("clicking has stopped", 4)

    @app.job(app.locks.without_overlapping("export", shared=True))
    async def export(seconds: float):
        await asyncio.sleep(seconds)
        return time.time()

    @app.job(app.locks.rate_limited("api", limit=RATE, per=1))
    async def call_api():
        return time.time()

    @app.job(app.locks.debounced("{document}", quiet=1))
    async def reindex(document: int, version: int):
        await redis.rpush("indexed", version)

    app.jobs = unlocked, locked, report, export, call_api, reindex
    return app


async def measure(url):
    env = environment(FRAMEWORKS[0], url, ttl=TTL)
    app, skips = build(env), []
    unlocked, locked, report, export, call_api, reindex = app.jobs
    app.locks.on("skipped")(skips.append)
    workers = await stock_workers(2, __spec__.name, env)
    rows = {}

    for label, job in (("no lock", unlocked), ("without_overlapping", locked)):
        handles = [await app.send(job, label) for _ in range(DEPOSITS)]
        await asyncio.gather(*map(app.result, handles))
        rows[f"balance after {DEPOSITS} deposits, {label}"] = int(await app.redis.get(label))

    first, *_ = [await app.send(report, 402) for _ in range(10)]
    await app.redis.rpush("clicking has stopped", 1)
    await app.result(first)
    rows["10 dispatches of a unique job: runs"] = int(await app.redis.get("reports"))
    rows["10 dispatches of a unique job: skipped events"] = len(skips)

    handles = [await app.send(call_api) for _ in range(CALLS)]
    starts = await asyncio.gather(*map(app.result, handles))
    rows[f"{CALLS} jobs at {RATE} a second: most started in any second"] = max(
        sum(first <= each < first + 1 for each in starts) for first in starts
    )

    *_, last = [await app.send(reindex, 7, version) for version in range(1, EDITS + 1)]
    await app.result(last)
    indexed = await app.redis.lrange("indexed", 0, -1)
    rows[f"{EDITS} edits, debounced: versions indexed"] = b",".join(indexed).decode()

    async def holders():
        return (await app.locks.inspect("export")).holders

    async def has_missed_a_renewal():
        return all(each.time_left < TTL / 2 for each in await holders())

    await app.send(export, 60)
    (holder,) = await until(holders)
    next(each for each in workers if each.popen.pid == os.getpgid(holder.pid)).kill()
    killed = time.time()
    # Sent at once, the job could go to the dying worker's read, and Taskiq would wait ten minutes.
    await until(has_missed_a_renewal)
    passed_on = await app.result(await app.send(export, 0))
    rows[f"worker killed in mid-job (ttl {TTL} s): next job ran after"] = (
        f"{passed_on - killed:.1f} s"
    )

    await app.close()
    await app.redis.connection_pool.disconnect()
    return rows


if __name__ == "__main__":
    exit_on_sigterm()
    logging.getLogger("aiolocks").setLevel(logging.ERROR)
    print(json.dumps(asyncio.run(measure(sys.argv[1]))))
else:
    entry = build(os.environ).entry()
