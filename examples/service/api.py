"""The web side. Run it with `uvicorn service.api:app`."""

from contextlib import asynccontextmanager, suppress

from fastapi import FastAPI, HTTPException
from fastapi.responses import JSONResponse
from pydantic import BaseModel, PositiveInt
from sqlalchemy import select, update
from sqlalchemy.exc import IntegrityError

from aiolocks import LockUnavailable

from . import db
from .worker import apply_webhook, broker, build_report, locks, mail_statement, reindex, transfer


@asynccontextmanager
async def lifespan(app: FastAPI):
    async with db.engine.begin() as connection:
        await connection.run_sync(db.Base.metadata.create_all)
    await broker.startup()
    yield
    await broker.shutdown()
    await db.engine.dispose()


app = FastAPI(lifespan=lifespan)


class WebhookIn(BaseModel):
    id: str
    amount: int


class TransferIn(BaseModel):
    source: int
    target: int
    amount: PositiveInt


class NameIn(BaseModel):
    name: str


@app.exception_handler(LockUnavailable)
async def redis_is_down(request, error):
    return JSONResponse({"detail": "try again shortly"}, status_code=503)


@app.put("/accounts/{account_id}", status_code=204)
async def open_account(account_id: int) -> None:
    with suppress(IntegrityError):
        async with db.Session.begin() as session:
            session.add(db.Account(id=account_id))


@app.get("/accounts/{account_id}")
async def read_account(account_id: int) -> dict[str, int]:
    async with db.Session() as session:
        if (account := await session.get(db.Account, account_id)) is None:
            raise HTTPException(404)
    return {"balance": account.balance}


@app.post("/accounts/{account_id}/webhooks", status_code=202)
async def take_webhook(account_id: int, webhook: WebhookIn) -> None:
    await read_account(account_id)
    try:
        # The job is sent only once the row that it reads has been committed.
        async with locks.hold_dispatches(), db.Session.begin() as session:
            session.add(db.Webhook(account_id=account_id, **webhook.model_dump()))
            await apply_webhook.kiq(account_id, webhook.id)
    except IntegrityError:
        # The sender is repeating itself, perhaps because we crashed between commit and send.
        async with db.Session() as session:
            stored = await session.get_one(db.Webhook, webhook.id)
        if not stored.applied:
            await apply_webhook.kiq(stored.account_id, stored.id)


@app.post("/accounts/{account_id}/reports", status_code=202)
async def request_report(account_id: int) -> dict[str, str]:
    """A second click gets the id of the report that is already being built."""
    return {"report_id": (await build_report.kiq(account_id)).task_id}


@app.get("/reports/{report_id}")
async def read_report(report_id: str) -> dict[str, int]:
    if not await broker.result_backend.is_result_ready(report_id):
        raise HTTPException(404, "not ready")
    return (await broker.result_backend.get_result(report_id)).raise_for_error().return_value


@app.put("/transfers/{transfer_id}", status_code=202)
async def request_transfer(transfer_id: str, order: TransferIn) -> None:
    await read_account(order.source)
    await read_account(order.target)
    await transfer.kiq(transfer_id, order.source, order.target, order.amount)


@app.get("/transfers/{transfer_id}")
async def read_transfer(transfer_id: str) -> dict[str, str]:
    async with db.Session() as session:
        if (found := await session.get(db.Transfer, transfer_id)) is None:
            raise HTTPException(404, "not ready")
    return {"outcome": found.outcome}


@app.post("/accounts/{account_id}/statements", status_code=202)
async def request_statement(account_id: int) -> None:
    await read_account(account_id)
    await mail_statement.kiq(account_id)


@app.put("/accounts/{account_id}/name", status_code=204)
async def rename(account_id: int, new: NameIn) -> None:
    await read_account(account_id)
    async with locks.hold_dispatches(), db.Session.begin() as session:
        await session.execute(update(db.Account).filter_by(id=account_id).values(name=new.name))
        await reindex.kiq(account_id)


@app.get("/search")
async def search(word: str) -> list[int]:
    async with db.Session() as session:
        return list(await session.scalars(select(db.Word.account_id).filter_by(word=word.lower())))
