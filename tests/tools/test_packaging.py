import os
import shutil
import subprocess
import sys

import pytest

from testbed.processes import ROOT

pytestmark = pytest.mark.services

PLAIN = """
import asyncio, sys, aiolocks
locks = aiolocks.Locks(sys.argv[1])
@locks.without_overlapping()
async def job(ctx=None):
    print("ran", aiolocks.current_lease().fence > 0, "site-packages" in aiolocks.__file__)
"""
RUN = {
    "": "asyncio.run(job())",
    "arq": """
from arq import ArqRedis, Worker
from aiolocks.integrations.arq import Dispatcher, LockMiddleware
async def main():
    pool = ArqRedis.from_url(sys.argv[1])
    await locks.acquire("job", ttl=0.7)  # so that it is parked and woken
    await Dispatcher(pool, locks).enqueue_job(job)
    worker = Worker(**LockMiddleware(locks)({"functions": [job]}), redis_pool=pool, burst=True)
    await worker.run_check()
    await worker.close()
asyncio.run(main())""",
    "testing": """
from aiolocks.testing import in_memory
with in_memory(locks):
    asyncio.run(job())""",
    "taskiq,prometheus,opentelemetry": """
import aiolocks.metrics.opentelemetry, aiolocks.metrics.prometheus
from taskiq import InMemoryBroker
from aiolocks.integrations.taskiq import LockMiddleware
broker = InMemoryBroker(await_inplace=True).with_middlewares(LockMiddleware(locks))
asyncio.run(broker.register_task(job, "job").kiq())""",
}


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("extras", RUN)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_outside_the_checkout_and_runs_a_job(server, tmp_path, source, extras):
    uv = os.environ.get("UV") or shutil.which("uv") or ROOT / ".tools/uv/bin/uv"
    url = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(uv, "build", "--out-dir", tmp_path, cwd=ROOT)
        url = next(tmp_path.glob("*.whl")).as_uri()
    run(uv, "venv", "--python", sys.executable, "env", cwd=tmp_path)
    run(uv, "pip", "install", "--python", "env", f"aiolocks[{extras}] @ {url}", cwd=tmp_path)
    (tmp_path / "job.py").write_text(PLAIN + RUN[extras])
    assert run("env/bin/python", "job.py", server.url, cwd=tmp_path) == "ran True True\n"
    assert run("env/bin/aiolocks", "--url", server.url, "list", "--json", cwd=tmp_path) == "[]\n"
    assert list(tmp_path.glob("env/lib/*/site-packages/aiolocks/py.typed"))
