import asyncio

from redis.asyncio import Redis
from taskiq import TaskiqScheduler
from taskiq.schedule_sources import LabelScheduleSource

from testbed.apps import from_environment

app = from_environment()
redis = Redis.from_url(app.url)


@app.job(app.locks.without_overlapping(on_busy="skip"), schedule=[{"interval": 1}])
async def slow():
    await redis.incr("slow")
    while not await redis.exists("finish"):
        await asyncio.sleep(0.01)


@app.job(app.locks.unique(until="expired", unique_for=300), schedule=[{"interval": 1}])
async def once():
    await redis.incr("once")


entry = app.entry()
scheduler = TaskiqScheduler(entry, [LabelScheduleSource(entry)])
