import asyncio
import re
import signal
from importlib.metadata import version

import pytest
from taskiq import InMemoryBroker
from taskiq.receiver import Receiver

from aiolocks import LockError
from aiolocks.integrations.taskiq import LockMiddleware
from testbed.apps import environment, stock_workers
from testbed.processes import until
from testbed.servers import Server

from . import plain_app
from .plain_app import HomeMadeBroker
from .test_brokers import on_k, pending

REFUSALS = {
    "unsafe": r"job can be blocked.*AOF.*park=True.*park=False",
    "unnamed": r"HomeMadeBroker cannot be named.*queue=.*park=False",
    "ordered": r"job is ordered, which park=False cannot do",
}


@pytest.fixture
def second(server):
    return server.companions.enter_context(Server())


@pytest.mark.parametrize("case", REFUSALS)
async def test_a_worker_refuses_to_start(make_app, locks, second, case):
    options = {
        "unsafe": {"url": second.url},
        "unnamed": {"broker": HomeMadeBroker(), "park": True},
        "ordered": {"park": False},
    }
    app = make_app(**options[case])

    @app.job(on_k(locks, ordered=case == "ordered"))
    async def job():
        pass

    with pytest.raises(LockError, match=REFUSALS[case]):
        await app.start_worker()


@pytest.mark.parametrize("case", REFUSALS)
async def test_the_stock_worker_refuses_to_start(server, second, spawn, case):
    options = {"unsafe": {"locks_url": second.url}, "ordered": {"park": False}}.get(case, {})
    env = environment("taskiq", server.url, flags=["--max-fails", 1], **options)
    env |= {"unnamed": {"HOME_MADE": "1"}, "ordered": {"ORDERED": "1"}}.get(case, {})
    app = plain_app.build(env)
    worker = spawn(app.stock_worker(plain_app.__name__, env))
    assert await worker.exited() != 0
    assert re.search(f"LockError: .*{REFUSALS[case]}", worker.output)
    assert app.ready not in worker.output


@pytest.mark.parametrize("case", ["unsafe", "unnamed"])
async def test_tasks_that_cannot_block_need_no_parking(make_app, locks, second, case):
    app = make_app(url=second.url) if case == "unsafe" else make_app(broker=HomeMadeBroker())

    @app.job(on_k(locks, on_busy="skip"))
    async def job():
        return "ran"

    await app.start_worker()
    assert await app.result(await job.kiq()) == "ran"


async def test_unsafe_parking_is_refused_once_a_late_redis_answers(make_app, make_locks, second):
    locks = make_locks(second.url)
    app = make_app(locks)

    @app.job(on_k(locks))
    async def job():
        pass

    second.kill()
    await app.start_worker()
    _, running = app.workers.pop()
    await asyncio.sleep(1.5)  # longer than a worker puts off listening
    assert not running.done()
    second.start()
    await until(running.done)
    assert "AOF" in repr(running.exception())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["list", "stream"])
@pytest.mark.parametrize("why", ["park=False", "Redis is down", "Redis is frozen"])
async def test_a_worker_with_waiting_tasks_stops_and_loses_nothing(
    server, second, make_locks, spawn, kind, why
):
    options = {"idle_timeout": 500, "xread_count": 1} if kind == "stream" else {}
    options |= {"broker": kind, "slots": 4, "park": why != "park=False", "locks_url": second.url}
    env = environment("taskiq", server.url, **options)
    app = plain_app.build(env)
    job, nudge = app.jobs
    lease = await make_locks(second.url).acquire("k", ttl=60) if why == "park=False" else None
    (worker,) = map(spawn, await stock_workers(1, plain_app.__name__, env))
    if why == "Redis is down":
        second.kill()
    elif why == "Redis is frozen":
        second.process.freeze()
    for n in range(10):
        await job.kiq(n)
    await until(
        lambda: pending(server) >= 4 if kind == "stream" else server.client.llen("taskiq") <= 6
    )

    worker.popen.send_signal(signal.SIGTERM)
    assert await worker.exited() == 0
    assert "Traceback" not in worker.output and not server.client.exists("done")

    if lease:
        await lease.release()
    elif why == "Redis is down":
        second.start()
    else:
        second.process.thaw()
    spawn(*await stock_workers(1, plain_app.__name__, env))

    async def all_done():
        await nudge.kiq()  # a stream broker looks for idle messages only when a new one comes
        return server.client.llen("done") >= 10

    await until(all_done, timeout=60, every=0.2)
    assert sorted(map(int, server.client.lrange("done", 0, -1))) == list(range(10))
    await app.close()
    await app.locks.aclose()


@pytest.mark.parametrize("park", [True, False])
@pytest.mark.parametrize("when", ["reading", "being stopped"])
async def test_a_broker_error_ends_the_worker_as_it_would_without_locks(locks, when, park):
    async def outcome(*middlewares):
        reading, stop = asyncio.Event(), asyncio.Event()

        class Failing(HomeMadeBroker):
            async def listen(self):
                try:
                    reading.set()
                    if when == "being stopped":
                        yield await self.messages.get()
                finally:
                    raise ConnectionResetError

        broker = Failing().with_middlewares(*middlewares)
        running = asyncio.create_task(Receiver(broker, max_async_tasks=1).listen(stop))
        await reading.wait()
        if when == "being stopped":
            stop.set()
        return repr(await asyncio.gather(running, return_exceptions=True))

    plain = await outcome()
    assert await outcome(LockMiddleware(locks, park=park, queue="q")) == plain
    assert "ConnectionResetError" in plain or version("taskiq").startswith("0.12")


@pytest.mark.parametrize(
    ("owner", "method"),
    [(Receiver, "callback"), (Receiver, "run_task"), (InMemoryBroker, "wait_all")],
)
@pytest.mark.parametrize("change", ["rewritten", "removed"])
def test_a_changed_taskiq_is_refused_by_its_version(locks, monkeypatch, owner, method, change):
    async def rewritten(self, delivery):
        pass

    broker = HomeMadeBroker()
    if change == "rewritten":
        monkeypatch.setattr(owner, method, rewritten)
    else:
        monkeypatch.delattr(owner, method)
    with pytest.raises(LockError, match=f"does not work with taskiq {version('taskiq')}, which"):
        broker.add_middlewares(LockMiddleware(locks))
