"""What a worker on 0.1.0 has parked runs on this code, so the names of queues have to agree."""

import signal
import subprocess
import sys

import pytest

from testbed.processes import ROOT, Process, until
from testbed.servers import Server

from ..faults.test_mixed_versions import RELEASE
from .test_brokers import on_k, parked

pytestmark = pytest.mark.slow

OLD_APP = """
import asyncio, aiolocks
from aiolocks.integrations.taskiq import LockMiddleware
from {package} import *

print("running", aiolocks.__file__)
locks = aiolocks.Locks({url!r})
broker = {broker}.with_middlewares(LockMiddleware(locks, park=True))

@broker.task("job")
@locks.without_overlapping("k", shared=True, backoff=600)
async def job(n: int):
    pass

async def send():
    broker.is_worker_process = True  # so that it declares its queues
    await broker.startup()
    for n in range(3):
        await job.kiq(n)
    await broker.shutdown()

if __name__ == "__main__":
    asyncio.run(send())
"""


async def park_with_old_release(package, broker, server, spawn, folder):
    """Leaves `job(0)` to `job(2)` parked on "k", which the caller holds."""
    archive = subprocess.run(["git", "archive", RELEASE, "aiolocks"], cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, f"this test needs the git history: {archive.stderr.decode()}"
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    (folder / "old.py").write_text(OLD_APP.format(package=package, broker=broker, url=server.url))
    where = {"cwd": folder, "env": {"PYTHONPATH": str(folder)}}
    assert await spawn(Process(sys.executable, "old.py", **where)).exited() == 0
    command = ("-m", "taskiq", "worker", "old:broker", "--workers", 1)
    worker = spawn(Process(sys.executable, *command, **where))
    await worker.says(f"running {folder}")
    await until(lambda: parked(server) == 3, timeout=30)
    worker.popen.send_signal(signal.SIGTERM)
    await worker.exited()


@pytest.mark.parametrize("kind", ["list", "stream", "several streams", "another Redis"])
async def test_what_the_old_release_parked_still_runs(
    make_app, locks, server, spawn, tmp_path, kind
):
    second = kind == "another Redis" and server.companions.enter_context(Server())
    url = f"{(second or server).url}/2"
    streams = {"additional_streams": {"b": ">", "a": ">"}} if kind == "several streams" else {}
    if kind == "list":
        old = f"ListQueueBroker({url!r}, socket_timeout=None)"
    else:
        old = f"RedisStreamBroker({url!r}, consumer_id='0', **{streams})"
    app = make_app(url=url, broker="list" if kind == "list" else "stream", park=True, **streams)
    runs = []

    @app.job(on_k(locks))
    async def job(n: int):
        runs.append(n)

    async with locks.lock("k"):
        await park_with_old_release("taskiq_redis", old, server, spawn, tmp_path)
    await app.start_worker()
    await until(lambda: sorted(runs) == [0, 1, 2])
