"""One task for a stock worker, and a broker of a kind that aiolocks knows nothing about."""

import asyncio
import os

from redis.asyncio import Redis
from taskiq import AsyncBroker

from aiolocks.integrations.taskiq import LockMiddleware
from testbed.apps import from_environment


class HomeMadeBroker(AsyncBroker):
    def __init__(self):
        super().__init__()
        self.messages = asyncio.Queue()

    async def kick(self, message):
        self.messages.put_nowait(message.message)

    async def listen(self):
        while True:
            yield await self.messages.get()


def build(env):
    app = from_environment(env)
    if "HOME_MADE" in env:
        app.broker = HomeMadeBroker().with_middlewares(LockMiddleware(app.locks, park=True))

    @app.job(app.locks.without_overlapping("k", shared=True, ordered="ORDERED" in env))
    async def job(n: int):
        async with Redis.from_url(app.url) as redis:
            await redis.rpush("done", n)

    @app.job()
    async def nudge():
        pass

    app.jobs = job, nudge
    return app


def entry():
    return build(os.environ).entry()
