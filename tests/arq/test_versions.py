"""An ARQ that has changed, and jobs that an earlier aiolocks has left in the queue."""

import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path

import arq
import pytest
from arq import func
from arq.jobs import Job

from aiolocks.integrations.arq import Dispatcher, internals
from testbed.processes import ROOT, python

from ..faults.test_mixed_versions import RELEASE
from ..helpers import names

APPLY = """if True:
    import sys
    from aiolocks import LockError, Locks
    from aiolocks.integrations.arq import LockMiddleware
    try:
        LockMiddleware(Locks(sys.argv[1]))({})
    except LockError as error:
        print(error)
    print("done")"""


@pytest.mark.parametrize(
    ("file", "old", "new", "missing"),
    [
        ("worker.py", "self.on_job_end(", "self.on_job_end(", None),
        ("worker.py", "self.on_job_end", "self.on_end", "on_job_end in Worker.run_job"),
        ("worker.py", "def start_jobs", "def begin_jobs", "sem in Worker.start_jobs"),
        ("connections.py", "pipe.zadd(", "pipe.xadd(", "zadd in ArqRedis.enqueue_job"),
        ("constants.py", "arq:job:", "arq:payload:", "key 'arq:job:'"),
    ],
)
async def test_a_changed_arq_is_refused(server, spawn, tmp_path, file, old, new, missing):
    skipped = shutil.ignore_patterns("__pycache__")
    path = shutil.copytree(Path(arq.__file__).parent, tmp_path / "arq", ignore=skipped) / file
    path.write_text(path.read_text().replace(old, new))
    process = spawn(python(APPLY, server.url, env={"PYTHONPATH": f"{tmp_path}:{ROOT}"}))
    await process.says("done")
    if missing is None:
        assert process.output.split() == ["done"]
    else:
        assert f"arq {version('arq')}" in process.output and missing in process.output


def test_a_worker_that_a_library_has_wrapped_is_not_refused(monkeypatch):
    for name in ("__init__", "run_job"):
        monkeypatch.setattr(arq.Worker, name, lambda self: None)
    internals._stock_names.cache_clear()
    internals.check()
    assert "on_job_end" in internals._stock_names("Worker.run_job")


OLD_WORKER = """if True:
    import asyncio, sys, aiolocks, arq
    from aiolocks.integrations.arq import Dispatcher, LockMiddleware
    locks = aiolocks.Locks(sys.argv[1])
    @locks.unique()
    @locks.without_overlapping("k", shared=True, ordered=sys.argv[2] == "True", backoff=600)
    async def job(ctx, n: int):
        raise AssertionError("the lock is held")
    async def main():
        deferred, pool = [], arq.ArqRedis.from_url(sys.argv[1])
        locks.on("deferred")(deferred.append)
        settings = LockMiddleware(locks)({"functions": [job], "redis_pool": pool})
        worker = arq.Worker(**settings, poll_delay=0.01, handle_signals=False)
        running = asyncio.create_task(worker.async_run())
        queue = Dispatcher(pool, locks, functions=[job])
        for n in range(3):
            await queue.enqueue_job(job, n, _job_id=str(n))
            while len(deferred) <= n or worker.tasks:
                await asyncio.sleep(0.01)
        await worker.close()
        for n in range(3, 6):
            await queue.enqueue_job(job, n, _job_id=str(n))
        await locks.aclose()
        print("left by", aiolocks.__file__)
    asyncio.run(main())"""


@pytest.mark.parametrize("ordered", [False, True], ids=["plain", "ordered"])
async def test_jobs_that_the_first_release_queued_and_parked_run(
    app, locks, server, spawn, tmp_path, ordered
):
    archive = subprocess.run(["git", "archive", RELEASE, "aiolocks"], cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, f"this test needs the git history: {archive.stderr.decode()}"
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tmp_path, check=True)
    where, runs = {"cwd": tmp_path, "env": {"PYTHONPATH": str(tmp_path)}}, []

    @locks.unique()
    @locks.without_overlapping("k", shared=True, ordered=ordered, backoff=600)
    async def job(ctx, n: int):
        runs.append((n, ctx["job_try"]))

    functions = [func(job, name="job")]
    async with locks.lock("k"):
        await spawn(python(OLD_WORKER, server.url, ordered, **where)).says(f"left by {tmp_path}")
        assert await Dispatcher(app.pool, locks, functions=functions).enqueue_job(job, 0) is None
        await app.start_worker(functions=functions)
    for n in range(6):
        await app.result(Job(str(n), app.pool), timeout=10)
    assert (runs if ordered else sorted(runs)) == [(n, 1) for n in range(6)]
    assert await names(locks) == []
