"""The jobs. Run them with `taskiq worker service.worker:broker`."""

import asyncio
import os

from sqlalchemy import func, select
from taskiq import SimpleRetryMiddleware, TaskiqEvents
from taskiq_redis import RedisAsyncResultBackend, RedisStreamBroker

from aiolocks import Locks, current_lease
from aiolocks.integrations.taskiq import LockMiddleware

from . import db

URL = os.environ["REDIS_URL"]

locks = Locks(URL, ttl=float(os.environ.get("LOCK_TTL", 30)))
broker = (
    RedisStreamBroker(URL)
    .with_result_backend(RedisAsyncResultBackend(URL, result_ex_time=3600))
    .with_middlewares(LockMiddleware(locks), SimpleRetryMiddleware(default_retry_count=5))
)
broker.add_event_handler(TaskiqEvents.WORKER_SHUTDOWN, lambda state: db.engine.dispose())


@broker.task(retry_on_error=True)
@locks.without_overlapping("account:{account_id}", shared=True)
async def apply_webhook(account_id: int, webhook_id: str) -> None:
    fence = current_lease().fence
    async with db.Session.begin() as session:
        balance = await db.stamp_account(session, account_id, fence)
        webhook = await session.get_one(db.Webhook, webhook_id)
    if not webhook.applied:  # a queue may deliver a job twice
        await asyncio.sleep(0.01)  # slow work, such as asking a payment provider
        await db.save_balance(webhook, balance + webhook.amount, fence)


@broker.task
@locks.unique("{account_id}")
async def build_report(account_id: int) -> dict[str, int]:
    await asyncio.sleep(1)  # reports take a while, so people click again
    totals = select(func.count(), func.coalesce(func.sum(db.Webhook.amount), 0))
    async with db.Session() as session:
        rows = await session.execute(totals.filter_by(account_id=account_id, applied=True))
        count, total = rows.one()
    return {"webhooks": count, "total": int(total)}
