"""The jobs. Run them with `taskiq worker service.worker:broker`."""

import asyncio
import os

import httpx
from sqlalchemy import delete, func, select
from taskiq import SimpleRetryMiddleware, TaskiqEvents
from taskiq_redis import RedisAsyncResultBackend, RedisStreamBroker

from aiolocks import Locks, RetryAfter, current_lease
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


@broker.task(retry_on_error=True)
@locks.without_overlapping(["account:{source}", "account:{target}"], shared=True)
async def transfer(transfer_id: str, source: int, target: int, amount: int) -> None:
    async with db.Session.begin() as session:
        for account_id in sorted((source, target)):
            fence = current_lease(f"account:{account_id}").fence
            await db.stamp_account(session, account_id, fence)
        if await session.get(db.Transfer, transfer_id):  # a queue may deliver a job twice
            return
        payer = await session.get_one(db.Account, source)
        payee = await session.get_one(db.Account, target)
        if covered := payer.balance >= amount:
            payer.balance -= amount
            payee.balance += amount
        session.add(db.Transfer(id=transfer_id, outcome="done" if covered else "refused"))


@broker.task(retry_on_error=True)
@locks.rate_limited("mail", limit=5, per=1, shared=True, max_wait=3600)
async def mail_statement(account_id: int) -> None:
    async with db.Session() as session:
        account = await session.get_one(db.Account, account_id)
    statement = {"account": account_id, "balance": account.balance}
    async with httpx.AsyncClient() as client:
        reply = await client.post(os.environ["MAIL_URL"], json=statement)
    if reply.status_code == 429:  # every worker holds off, not just this job
        raise RetryAfter(float(reply.headers.get("Retry-After", 10)))
    reply.raise_for_status()


@broker.task(retry_on_error=True)
@locks.debounced("{account_id}", quiet=1, max_delay=30)
async def reindex(account_id: int) -> None:
    async with db.Session.begin() as session:
        name = (await session.get_one(db.Account, account_id)).name
        await session.execute(delete(db.Word).filter_by(account_id=account_id))
        words = set(name.lower().split())
        session.add_all(db.Word(word=word, account_id=account_id) for word in words)
    print(f"indexed account {account_id} as {name!r}")
