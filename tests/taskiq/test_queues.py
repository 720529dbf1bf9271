"""Which worker gets a parked message."""

import asyncio
import shlex
from importlib.metadata import version

import pytest

from aiolocks import Locks
from aiolocks.integrations.taskiq import LockMiddleware
from aiolocks.integrations.taskiq.brokers import BrokerFacts
from aiolocks.locks import space_of
from testbed.processes import until
from testbed.servers import Server

from ..conftest import Events
from .plain_app import HomeMadeBroker
from .test_brokers import on_k, parked


def add_job(app, locks, returns=None):
    @app.job(on_k(locks))
    async def job():
        return returns

    return job


async def park_and_stop(app, locks, server, count=3):
    job = add_job(app, locks)
    await app.start_worker()
    async with locks.lock("k"):
        handles = [await job.kiq() for _ in range(count)]
        await until(lambda: parked(server) == count)
        await app.stop_workers()
    return handles


@pytest.mark.parametrize("park", [True, False])
async def test_a_task_from_an_additional_stream_stays_with_its_pool(
    make_app, locks, events, server, park
):
    if version("taskiq-redis").startswith("1.0."):
        pytest.skip("this taskiq-redis never acknowledges a message from an additional stream")
    brokers = server.companions.enter_context(Server())
    pool = make_app(url=brokers.url, park=park, additional_streams={"extra": ">"})
    other_pool, sender = make_app(url=brokers.url), make_app(url=brokers.url, queue="extra")
    add_job(pool, locks, "ran")
    job = add_job(sender, locks)
    await pool.start_worker()
    await other_pool.start_worker()
    async with locks.lock("k"):
        handles = [await job.kiq() for _ in range(10)]
        await events.wait("deferred", 10)
    assert [await pool.result(handle) for handle in handles] == ["ran"] * 10
    assert (brokers.client.xlen("taskiq"), other_pool.pickups) == (0, 0)


async def test_named_queues_keep_unknown_brokers_apart(make_app, locks, server):
    handles = []
    async with locks.lock("k"):
        for name in ("billing", "mail"):
            middleware = LockMiddleware(locks, park=True, queue=name)
            app = make_app(broker=HomeMadeBroker(), middlewares=[middleware])
            job = add_job(app, locks, name)
            await app.start_worker()
            handles += [await job.kiq() for _ in range(5)]
        await until(lambda: parked(server) == 10)
    assert [await app.result(handle) for handle in handles] == ["billing"] * 5 + ["mail"] * 5


@pytest.mark.parametrize("kind", ["list", "stream"])
async def test_a_parked_task_waits_for_a_worker_that_knows_it(make_app, locks, server, kind):
    handles = await park_and_stop(make_app(broker=kind), locks, server)
    ignorant, knowing = make_app(broker=kind), make_app(broker=kind)
    await ignorant.start_worker()
    await until(lambda: ignorant.pickups >= 2)
    await ignorant.stop_workers()
    assert parked(server) == 3

    add_job(knowing, locks, "ran")
    await knowing.start_worker()
    assert [await knowing.result(handle, 40) for handle in handles] == ["ran"] * 3


@pytest.mark.parametrize("before", [[], ["b"]])
async def test_adding_a_stream_strands_nothing(make_app, locks, server, caplog, before):
    old = make_app(additional_streams=dict.fromkeys(before, ">"))
    handles = await park_and_stop(old, locks, server)
    new = make_app(additional_streams=dict.fromkeys(["a", "b", "c"], ">"))
    add_job(new, locks, "ran")
    await new.start_worker()
    assert [await new.result(handle) for handle in handles] == ["ran"] * 3
    assert "requeue" not in caplog.text


async def test_tasks_parked_under_a_name_that_nobody_serves_get_a_warning(
    make_app, locks, server, caplog
):
    old = make_app(queue="old name")
    handles = await park_and_stop(old, locks, server)
    moved, stranger = make_app(queue="new"), make_app(queue="stranger")
    add_job(moved, locks)
    await stranger.start_worker()
    await moved.start_worker()
    await until(lambda: "requeue" in caplog.text)
    await old.start_worker()
    for handle in handles:
        await old.result(handle)

    (warning,) = [each for each in caplog.records if "requeue" in each.getMessage()]
    command = shlex.split(warning.getMessage().partition("run: ")[2])
    assert command[:2] == ["aiolocks", "requeue"] and warning.levelname == "WARNING"
    assert command[-2:] == ["--from", "taskiq:/0/old name/taskiq"]
    assert moved.pickups == stranger.pickups == 0


@pytest.mark.parametrize("kind", ["list", "stream"])
async def test_parked_tasks_drain_while_a_full_redis_has_new_ones_in_every_slot(
    make_app, make_locks, server, kind
):
    full = server.companions.enter_context(Server())
    locks, runs = make_locks(full.url), []
    app, events = make_app(locks, broker=kind, park=True, slots=2), Events(locks)

    @app.job(locks.without_overlapping("{key}", shared=True, backoff=600))
    async def job(key: str):
        runs.append(key)
        await asyncio.sleep(0.01)

    def refused():
        return {each.job_id for each in events.named("deferred") if each.reason == "unavailable"}

    await app.start_worker()
    async with locks.lock("k"):
        old = [await job.kiq("k") for _ in range(10)]
        await until(lambda: parked(full) == 10)
        full.do("CONFIG", "SET", "maxmemory", 1)
        new = [await job.kiq(f"new{n}") for n in range(5)]
        await until(lambda: len(refused()) == 2)
    for handle in old:
        await app.result(handle)
    assert runs == ["k"] * 10

    full.do("CONFIG", "SET", "maxmemory", 0)
    for handle in new:
        await app.result(handle)
    assert len(runs) == 15


def test_rabbitmq_brokers_without_a_url_have_names_of_their_own(server):
    taskiq_aio_pika = pytest.importorskip("taskiq_aio_pika")

    def name(**options):
        broker = taskiq_aio_pika.AioPikaBroker(**options)
        return BrokerFacts(broker, space_of(Locks(server.url))).queue_name()

    assert name() == "taskiq:AioPikaBroker/"  # as in 0.1.0
    places = [{}, {"host": "a"}, {"host": "b"}, {"port": 1}, {"virtualhost": "billing"}]
    assert len({name(**place) for place in places}) == len(places)
    assert name(host="a", virtualhost="v", password="secret") == name(url="amqp://u:p@a:5672/v")
