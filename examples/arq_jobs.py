"""A unique job and a non-overlapping job on ARQ. With REDIS_URL set, in this folder:

arq arq_jobs.WorkerSettings     # in one terminal
python arq_jobs.py              # in another
"""

import asyncio
import os

from arq import create_pool
from arq.connections import RedisSettings

from aiolocks import Locks
from aiolocks.integrations.arq import Dispatcher, LockMiddleware

locks = Locks(os.environ["REDIS_URL"])


@locks.without_overlapping("account:{account_id}", shared=True)
async def deposit(ctx, account_id: int, amount: int) -> int:
    balance = int(await ctx["redis"].get(f"arq-balance:{account_id}") or 0)
    await asyncio.sleep(0.01)
    await ctx["redis"].set(f"arq-balance:{account_id}", balance + amount)
    return balance + amount


@locks.unique("{user_id}")
async def build_report(ctx, user_id: int) -> None:
    await asyncio.sleep(1)


@LockMiddleware(locks)
class WorkerSettings:
    functions = [deposit, build_report]
    redis_settings = RedisSettings.from_dsn(os.environ["REDIS_URL"])


async def main() -> None:
    pool = await create_pool(WorkerSettings.redis_settings)
    queue = Dispatcher(pool, locks, functions=WorkerSettings.functions)

    clicks = await asyncio.gather(*(queue.enqueue_job("build_report", 402) for _ in range(3)))
    reports = [job for job in clicks if job is not None]
    print("reports queued:", len(reports))

    deposits = [await queue.enqueue_job(deposit, 42, 5) for _ in range(10)]
    print("balance:", max([await job.result() for job in deposits]))
    await reports[0].result()
    await pool.connection_pool.disconnect()


if __name__ == "__main__":
    asyncio.run(main())
