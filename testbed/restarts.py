"""Ordered jobs through rolling restarts of stock workers, at default settings."""

import argparse
import asyncio
import os
import signal
import sys
import time
from collections import defaultdict
from itertools import pairwise

from redis.asyncio import Redis

from .apps import FRAMEWORKS, environment, from_environment, stock_workers
from .processes import exit_on_sigterm, until
from .servers import Server

MODULE = "testbed.restarts"


def build(env):
    app = from_environment(env)
    redis = Redis.from_url(app.url)

    def define(name, **options):
        async def job(key: int, n: int, seconds: float):
            await asyncio.sleep(seconds)
            await redis.rpush("done", f"{key} {n} {time.monotonic()}")

        job.__name__ = name
        # A body that a signal cancels costs a try on ARQ, so it has ARQ's default of five.
        return app.job(app.locks.without_overlapping("{key}", **options), tries=5)(job)

    app.jobs = {True: define("ordered", ordered=True), False: define("plain")}
    return app


async def run(framework, server, *, jobs, keys, restarts, seconds, gap=0, ordered=True):
    """Returns the keys whose jobs were out of order, the longest standstill, and the restarts."""
    env = environment(framework, server.url)
    app, workers, restarted, sent = build(env), [], 0, 0
    await app.start()

    def done():
        rows = [each.split() for each in server.client.lrange("done", 0, -1)]
        return [(int(key), int(n), float(at)) for key, n, at in rows]

    def finished():
        return len({n for _, n, _ in done()}) == sent

    async def send():
        nonlocal sent
        for n in range(sent, sent := sent + jobs):
            await app.send(app.jobs[ordered], n % keys, n, seconds)

    try:
        await send()
        workers += await stock_workers(2, MODULE, env)
        while restarted < restarts and (restarted < 2 or not finished()):
            workers[0].popen.send_signal(signal.SIGTERM)
            await workers[0].exited()
            del workers[0]
            workers += await stock_workers(1, MODULE, env)
            restarted += 1
            await asyncio.sleep(gap)  # or ARQ would cancel a long job on every one of its tries
            if restarted == 1 and finished():  # on a busy machine, one restart can take that long
                await send()
        await until(finished, timeout=jobs / keys * seconds + 60, every=0.2)
    finally:
        for worker in workers:
            worker.kill()
        await app.close()
        await app.locks.aclose()
    by_key = defaultdict(list)
    for key, n, at in done():
        by_key[key].append((n, at))
    steps = [(key, *pair) for key, rows in by_key.items() for pair in pairwise(rows)]
    disordered = {key for key, before, after in steps if after[0] < before[0]}
    return disordered, max(after[1] - before[1] for _, before, after in steps) - seconds, restarted


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=FRAMEWORKS)
    for name, default in (
        ("jobs", 2000),
        ("keys", 20),
        ("restarts", 50),
        ("seconds", 1.6),
        ("gap", 1.0),
    ):
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--unordered", dest="ordered", action="store_false")
    options = vars(parser.parse_args())
    exit_on_sigterm()
    with Server() as server:
        disordered, longest, restarts = asyncio.run(
            run(options.pop("framework"), server, **options)
        )
    print(f"{restarts} restarts, and the longest standstill was {longest:.2f} s")
    print(f"keys out of order: {sorted(disordered)}")
    sys.exit(longest > 5 or (options["ordered"] and bool(disordered)))


if __name__ == "__main__":
    main()
elif "AIOLOCKS_TESTBED" in os.environ:
    entry = build(os.environ).entry()
