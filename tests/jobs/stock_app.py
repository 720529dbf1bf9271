"""Jobs for workers that run as the frameworks' own commands. They report through Redis."""

import asyncio
import os

from redis.asyncio import Redis

from aiolocks import current_lease
from testbed.apps import from_environment


def build(env=os.environ):
    app = from_environment(env)
    locks, redis = app.locks, Redis.from_url(app.url, decode_responses=True)

    @app.job(locks.without_overlapping("account:{account}", shared=True))
    async def deposit(account: int, n: int, seconds: float):
        seen = int(await redis.get(f"balance:{account}") or 0)
        await asyncio.sleep(seconds)
        await redis.pipeline().set(f"balance:{account}", seen + 1).rpush("done", n).execute()

    @app.job(locks.unique("{n}"), locks.without_overlapping("k", shared=True), tries=5)
    async def gated(n: int):
        await redis.rpush("started", f"{n} {current_lease().fence}")
        while not await redis.sismember("open", n):
            await asyncio.sleep(0.01)
        await redis.rpush("done", n)

    @app.job(locks.without_overlapping("k", shared=True))
    async def say(n: int):
        print("said it", n)

    @app.job()
    async def nudge():
        await asyncio.sleep(0.05)

    app.jobs = {"nudge": nudge, "deposit": deposit, "gated": gated, "say": say}
    app.redis = redis
    return app


def __getattr__(name):
    if name != "entry":
        raise AttributeError(name)
    return build().entry()
