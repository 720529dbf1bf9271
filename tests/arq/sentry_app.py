"""Runs jobs under Sentry, which patches ARQ for good, and prints the errors that it reports."""

import asyncio
import json
import sys

import arq.worker
import sentry_sdk
from arq import ArqRedis, cron
from sentry_sdk.integrations.arq import ArqIntegration
from sentry_sdk.transport import Transport

from aiolocks import Locks
from aiolocks.integrations.arq import Dispatcher, LockMiddleware
from testbed.processes import until

url = sys.argv[1]
locks, reported, events = Locks(url), [], []
locks.on("*")(lambda event: events.append(event.name))


class InProcess(Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            values = event.get("exception", {}).get("values")
            reported.append(values[-1]["type"] if values else event["logentry"]["message"])


@locks.unique()
@locks.without_overlapping("k", shared=True)
async def waits(ctx, n: int):
    if n == 0:
        raise ZeroDivisionError


@locks.without_overlapping("k", shared=True, on_busy="skip")
async def skips(ctx):
    pass


@LockMiddleware(locks)
class Settings:
    functions = [waits, skips]
    cron_jobs = [cron(skips, month=2, day=28, run_at_startup=True)]


async def main():
    sentry_sdk.init(transport=InProcess(), integrations=[ArqIntegration()], traces_sample_rate=1)
    pool = ArqRedis.from_url(url)
    queue = Dispatcher(pool, locks, functions=Settings.functions)
    worker = arq.worker.create_worker(
        Settings, redis_pool=pool, burst=True, poll_delay=0.01, handle_signals=False
    )
    async with locks.lock("k"):
        for n in range(10):
            await queue.enqueue_job(waits, n)
        await queue.enqueue_job(skips)
        await pool.enqueue_job("waits", 1)
        running = asyncio.create_task(worker.async_run())
        await until(lambda: events.count("deferred") >= 10 and events.count("skipped") == 3)
    await running
    await worker.close()
    sentry_sdk.flush()
    print(f"{worker.jobs_complete} ran, and Sentry has {json.dumps(reported)}")


if __name__ == "__main__":
    asyncio.run(main())
