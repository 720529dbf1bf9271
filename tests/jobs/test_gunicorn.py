"""A web view in forked, threaded workers, beside a job."""

import asyncio
import sys
from urllib.request import urlopen

from testbed.apps import environment, stock_workers
from testbed.processes import Process, free_port, until

from . import stock_app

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
