import asyncio
import sys
import threading
import time
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from testbed.processes import ROOT, Process, free_port, until
from testbed.services import postgres

httpx = pytest.importorskip("httpx")
pytestmark = pytest.mark.slow


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.services)])
def database(request):
    with postgres() if request.param == "postgresql" else nullcontext() as url:
        yield {"DATABASE_URL": url} if url else {}


@pytest.fixture
def mail_api():
    """It answers its first call with a 429. `calls` has the time of each."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            api.calls.append(time.monotonic())
            self.send_response(429 if len(api.calls) == 1 else 200)
            self.send_header("Retry-After", "2")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as api:
        api.calls = []
        threading.Thread(target=api.serve_forever).start()
        yield api
        api.shutdown()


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
        client.env, client.reaches = env, reaches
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


async def test_opposite_transfers_and_webhooks_lose_no_money(service):
    def transfer(name, source, target, amount):
        order = {"source": source, "target": target, "amount": amount}
        return service.put(f"/transfers/{name}", json=order)

    async def outcome(name):
        return (await service.get(f"/transfers/{name}")).json().get("outcome")

    await service.put("/accounts/43")
    await service.deposit("opening", 200)
    await asyncio.gather(*(service.worker("service.worker") for _ in range(2)))
    await service.reaches(200)
    await transfer("first", 42, 43, 100)
    await service.reaches(100)
    for n in range(8):
        await asyncio.gather(
            transfer(f"out{n}", 42, 43, 5),
            transfer(f"out{n}", 42, 43, 5),  # sent twice
            transfer(f"back{n}", 43, 42, 2),
            service.deposit(f"event{n}", 1),
        )
    await transfer("huge", 42, 43, 1000)
    for name in (f"{way}{n}" for way in ("out", "back") for n in range(8)):
        assert await until(lambda name=name: outcome(name), 30, every=0.05) == "done"
    assert await until(lambda: outcome("huge"), every=0.05) == "refused"
    await service.reaches(84)
    assert (await service.get("/accounts/43")).json() == {"balance": 124}


async def test_a_429_holds_back_every_statement(service, mail_api, locks):
    service.env |= {"MAIL_URL": f"http://127.0.0.1:{mail_api.server_port}", "no_proxy": "*"}
    await service.worker("service.worker")
    await service.post("/accounts/42/statements")

    async def is_paused():
        return (await locks.inspect("rate:mail")).paused_for

    await until(is_paused, 30)
    await asyncio.gather(*(service.post("/accounts/42/statements") for _ in range(7)))
    await until(lambda: len(mail_api.calls) == 1 + 8, 30)
    refused, first, *_, last = mail_api.calls
    assert first - refused >= 1.99 and last - refused >= 2.99  # eight need a second window


async def test_a_burst_of_renames_is_indexed_once(service):
    for n in range(10):
        await service.put("/accounts/42/name", json={"name": f"Ada draft{n}"})
    worker = await service.worker("service.worker")
    await worker.says("indexed account 42 as 'Ada draft9'")
    assert (await service.get("/search?word=draft9")).json() == [42]
    await service.put("/accounts/42/name", json={"name": "Ada Lovelace"})
    await worker.says("indexed account 42 as 'Ada Lovelace'")
    assert (await service.get("/search?word=draft9")).json() == []
    assert worker.output.count("indexed account") == 2
