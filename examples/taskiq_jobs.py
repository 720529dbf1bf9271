"""A unique task and a non-overlapping task on Taskiq. With REDIS_URL set, in this folder:

taskiq worker taskiq_jobs:broker    # in one terminal
python taskiq_jobs.py               # in another
"""

import asyncio
import os

from redis.asyncio import Redis
from taskiq_redis import RedisAsyncResultBackend, RedisStreamBroker

from aiolocks import Locks
from aiolocks.integrations.taskiq import LockMiddleware

URL = os.environ["REDIS_URL"]

locks = Locks(URL)
redis = Redis.from_url(URL)
broker = (
    RedisStreamBroker(URL)
    .with_result_backend(RedisAsyncResultBackend(URL))
    .with_middlewares(LockMiddleware(locks))
)


@broker.task
@locks.without_overlapping("account:{account_id}", shared=True)
async def deposit(account_id: int, amount: int) -> int:
    balance = int(await redis.get(f"taskiq-balance:{account_id}") or 0)
    await asyncio.sleep(0.01)
    await redis.set(f"taskiq-balance:{account_id}", balance + amount)
    return balance + amount


@broker.task
@locks.unique("{user_id}")
async def build_report(user_id: int) -> None:
    await asyncio.sleep(1)


async def main() -> None:
    await broker.startup()

    # A duplicate gets the handle of the task that is already queued.
    clicks = await asyncio.gather(*(build_report.kiq(402) for _ in range(3)))
    print("reports queued:", len({task.task_id for task in clicks}))

    deposits = [await deposit.kiq(42, 5) for _ in range(10)]
    print("balance:", max([(await task.wait_result()).return_value for task in deposits]))
    await clicks[-1].wait_result()
    await broker.shutdown()


if __name__ == "__main__":
    asyncio.run(main())
