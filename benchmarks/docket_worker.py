"""The hot key's job, for Docket's stock worker."""

import os
from functools import cache

from docket import ConcurrencyLimit
from redis.asyncio import Redis

from .body import Body


@cache
def body():
    return Body(os.environ["BENCH_LOG"], Redis.from_url(os.environ["DOCKET_URL"]))


async def job(key: str, kind: str, seconds: float, trips: int = 0, limit=ConcurrencyLimit("key")):
    await body()(kind, seconds, trips)


tasks = [job]
