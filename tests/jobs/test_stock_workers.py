"""Whole processes: the stock `arq` and `taskiq worker` commands, at work and being killed."""

import re
import signal

import pytest

from testbed.apps import environment, stock_workers
from testbed.processes import python, until
from testbed.servers import leftovers

from ..conftest import Events
from ..helpers import held, is_free, waiting
from . import stock_app


@pytest.fixture
async def stock(framework, server, locks, spawn):
    class Stock:
        def configure(self, **options):
            self.env = environment(framework, server.url, **options)
            self.app = stock_app.build(self.env)

        async def workers(self, count):
            return [spawn(w) for w in await stock_workers(count, stock_app.__name__, self.env)]

        def send(self, name, *args):
            return self.app.send(self.app.jobs[name], *args)

        def list(self, name):
            return server.client.lrange(name, 0, -1)

        async def done(self, count, timeout=100):
            await until(lambda: server.client.llen("done") >= count, timeout, every=0.05)

    yield (stock := Stock())
    await until(lambda: not any(":running:" in name for name in leftovers(server)))
    await stock.app.close()
    await stock.app.locks.aclose()
    await stock.app.redis.connection_pool.disconnect()


def pickups(workers):
    return sum(w.output.count(" → ") + w.output.count("Executing task") for w in workers)


def unsettled(server, framework):
    """How many jobs a worker has picked up and not put down."""
    if framework == "arq":
        return len(server.client.keys("arq:in-progress:*"))
    return server.client.xpending("taskiq", "taskiq")["pending"]


async def test_a_hot_key_loses_no_update_and_logs_one_line_for_each_job(stock, locks, server):
    stock.configure()
    workers = await stock.workers(2)
    async with locks.lock("account:0"):
        for n in range(200):
            await stock.send("deposit", 0, n, 0.002)
        await stock.app.result(await stock.send("deposit", 1, 200, 0))
        await until(lambda: any("'account:0' is busy, with" in w.output for w in workers))
    await stock.done(201)
    assert sorted(map(int, stock.list("done"))) == list(range(201))
    assert server.client.get("balance:0") == "200"
    assert pickups(workers) == 201  # as far as the log shows: blocked ones are summarised
    assert sum(w.output.count("'account:0' is busy, with") for w in workers) < 20
    assert not [w for w in workers if "Traceback" in w.output or "try=" in w.output]


async def test_a_killed_workers_lock_and_claim_pass_on(stock, locks, server):
    stock.configure(ttl=1.5, slots=1)
    (victim,) = await stock.workers(1)
    await stock.send("gated", 1)
    await until(lambda: stock.list("started"))
    await stock.workers(1)
    server.client.sadd("open", 2)
    await stock.send("gated", 2)
    await waiting(locks, "k", 1)
    victim.kill()
    await stock.done(1, timeout=4)  # ttl + 1 s, and time to run
    await until(lambda: is_free(locks, "unique:gated:1"), timeout=1)
    first, second = (int(line.split()[1]) for line in stock.list("started"))
    assert first < second


async def test_a_lock_has_an_expiry_by_default(stock, locks, server):
    stock.configure()
    await stock.workers(1)
    handle = await stock.send("gated", 1)
    assert 20 < (await held(locks, "k"))[0].time_left <= 30
    assert all(0 < server.client.ttl(key) <= 30 for key in server.client.keys("*:lock:k"))
    server.client.sadd("open", 1)
    await stock.app.result(handle)


async def test_sigterm_and_then_sigkill_lose_nothing(stock, locks, server, framework):
    # Each framework's own way of bringing back a killed job, made quick.
    quick = {"arq": {"job_completion_wait": 30}, "taskiq": {"idle_timeout": 1000}}[framework]
    stock.configure(ttl=1, **quick)
    (victim,) = await stock.workers(1)
    for n in range(3):
        await stock.send("gated", n)
        await (waiting(locks, "k", n) if n else held(locks, "k"))
    await until(lambda: unsettled(server, framework) == 1)
    victim.signal(signal.SIGTERM)
    await victim.says("shutdown on", "Waiting for", "interrupted")
    victim.kill()
    for marker in server.client.keys("arq:in-progress:*"):
        server.client.delete(marker)
    await stock.workers(2)
    for count in range(1, 4):
        while len(stock.list("started")) <= count:
            # The stream broker looks for abandoned messages only when a new one comes.
            await stock.app.result(await stock.send("nudge"))
        running = stock.list("started")[count:]
        assert len(running) == 1
        server.client.sadd("open", running[0].split()[0])
        await stock.done(count)
    assert sorted(stock.list("done")) == ["0", "1", "2"]


async def test_a_producer_killed_in_mid_send_frees_its_claim(stock, locks, spawn):
    stock.configure()
    code = """if True:
        import asyncio, os
        from tests.jobs.stock_app import build
        app = build()
        app.intercept_sends(lambda send: os._exit(9))
        asyncio.run(app.send(app.jobs["gated"], 1))"""
    assert await spawn(python(code, env=stock.env)).exited() == 9
    await held(locks, "unique:gated:1")
    await until(lambda: is_free(locks, "unique:gated:1"), timeout=6)
    events = Events(stock.app.locks)
    await stock.send("gated", 1)
    assert not events
    assert await locks.force_release("unique:gated:1")


async def test_our_log_lines_have_the_workers_own_format(stock, locks):
    stock.configure()
    (worker,) = await stock.workers(1)
    async with locks.lock("k"):
        for n in range(300):
            handle = await stock.send("say", n)
        await worker.says("'k' is busy, with 300 in line")
    await stock.app.result(handle)
    ours = [line for line in worker.output.splitlines() if "'k' is busy" in line]
    assert len(ours) < 6 and "retrying job" not in worker.output
    assert all(re.match(r"\d\d:\d\d:\d\d: |\[\d{4}-.*\]\[aiolocks\]", line) for line in ours)
