"""The web side. Run it with `uvicorn service.api:app`."""

from contextlib import asynccontextmanager, suppress

from fastapi import FastAPI, HTTPException
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from sqlalchemy.exc import IntegrityError

from aiolocks import LockUnavailable

from . import db
from .worker import apply_webhook, broker, build_report, locks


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
