import asyncio
import sys
from contextlib import nullcontext

import pytest

from testbed.processes import ROOT, Process, free_port, until
from testbed.services import postgres

httpx = pytest.importorskip("httpx")


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.services)])
def database(request):
    with postgres() if request.param == "postgresql" else nullcontext() as url:
        yield {"DATABASE_URL": url} if url else {}


@pytest.fixture
async def service(database, server, spawn, tmp_path):
    env = {"REDIS_URL": server.url, "LOCK_TTL": "2", "PYTHONPATH": f"{ROOT}:{ROOT}/examples"}

    async def start(ready, *words):
        process = spawn(Process(sys.executable, "-m", *words, env=env | database, cwd=tmp_path))
        await process.says(ready)
        return process

    port = free_port()
    await start("Uvicorn running", "uvicorn", "service.api:app", "--port", port)
    async with httpx.AsyncClient(
        base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30
    ) as client:

        async def reaches(balance):
            async def there():
                return (await client.get("/accounts/42")).json() == {"balance": balance}

            await until(there, timeout=30, every=0.05)

        await client.put("/accounts/42")
        client.reaches = reaches
        client.deposit = lambda name, amount: client.post(
            "/accounts/42/webhooks", json={"id": name, "amount": amount}
        )
        client.worker = lambda module, *more: start(
            "Started process", "taskiq", "worker", f"{module}:broker", "--workers", 1, *more
        )
        yield client


async def test_webhooks_and_reports(service):
    replies = await asyncio.gather(*(service.deposit(f"event{n // 2}", 5) for n in range(24)))
    assert {reply.status_code for reply in replies} == {202}
    clicks = await asyncio.gather(*(service.post("/accounts/42/reports") for _ in range(5)))
    (first_report,) = {click.json()["report_id"] for click in clicks}
    await asyncio.gather(*(service.worker("service.worker") for _ in range(2)))
    await service.reaches(60)

    async def read(report):
        reply = await service.get(f"/reports/{report}")
        return reply.is_success and reply.json()

    await until(lambda: read(first_report), every=0.05)
    report = (await service.post("/accounts/42/reports")).json()["report_id"]
    assert await until(lambda: read(report), every=0.05) == {"webhooks": 12, "total": 60}
    await service.reaches(60)


async def test_a_worker_frozen_past_its_lease_has_its_write_refused(service):
    frozen = await service.worker("tests.taskiq.freezing_worker", "--max-async-tasks", 1)
    await service.deposit("first", 5)
    await frozen.says("freezing")
    await service.worker("service.worker")
    await service.deposit("second", 100)
    await service.reaches(100)
    frozen.thaw()
    await frozen.says("the database refused the write")
    await service.reaches(105)  # its retry starts from the new balance
