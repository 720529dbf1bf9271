"""The trials of testbed.flow, and a web view under gunicorn. Speed is not judged here."""

import asyncio
import sys
from urllib.request import urlopen

import pytest

from testbed import flow
from testbed.apps import environment, stock_workers
from testbed.processes import Process, free_port, until

from . import stock_app

FULL = pytest.mark.services


@pytest.mark.parametrize("jobs", [200, pytest.param(1000, marks=FULL)])
async def test_a_limited_api_refuses_no_job_for_good(framework, server, jobs):
    seen = await flow.limited_api(framework, server, jobs, refusals=2, skewed=False)
    # A stalled machine can bunch up arrivals, so the exact windows are tested on the server's log.
    assert seen["most for one tenant"] <= 2 * flow.EACH and seen["most in all"] <= 2 * flow.IN_ALL


async def test_edits_from_two_producers_with_a_worker_killed(framework, server):
    seen = await flow.edits(framework, server)
    assert seen["overlaps"] == 0 and seen["runs"] < 500


@pytest.mark.parametrize("count", [300, pytest.param(2000, marks=FULL)])
async def test_transfers_keep_the_total(framework, server, count):
    assert (await flow.transfers(framework, server, count))["missing"] == 0


VIEW = """
import os, time, redis
from aiolocks import Locks

locks, client = Locks(os.environ["URL"]), redis.Redis.from_url(os.environ["URL"])
with locks.lock("before the fork"):
    pass

def deposit(environ, start_response):
    with locks.lock("account:0"):
        seen = int(client.get("balance:0") or 0)
        time.sleep(0.005)
        client.set("balance:0", seen + 1)
    start_response("200 OK", [])
    return [b""]
"""


async def test_a_sync_view_under_gunicorn_and_a_job_exclude_each_other(
    framework, server, spawn, tmp_path
):
    (tmp_path / "view.py").write_text(VIEW)
    address, env = f"127.0.0.1:{free_port()}", environment(framework, server.url)
    options = ("--preload", "--workers", 2, "--threads", 3, "--bind", address, "view:deposit")
    command = (sys.executable, "-m", "gunicorn", *options)
    home = {"URL": server.url, "HOME": str(tmp_path)}
    await spawn(Process(*command, env=home, cwd=tmp_path)).says("Booting worker")
    spawn(*await stock_workers(1, stock_app.__name__, env))
    app = stock_app.build(env)
    for n in range(60):
        await app.send(app.jobs["deposit"], 0, n, 0.005)

    def visit():
        urlopen(f"http://{address}").close()  # gunicorn lingers on a connection that stays open

    await asyncio.gather(*(asyncio.to_thread(visit) for _ in range(60)))
    await until(lambda: server.client.llen("done") == 60, timeout=30)
    assert server.client.get("balance:0") == "120"
    await app.close()
    await app.locks.aclose()
