import uuid

import pytest

from aiolocks import LockError
from testbed.processes import until
from testbed.services import rabbitmq

from ..helpers import own_server
from .test_brokers import crowd, on_k, parked
from .test_upgrade import park_with_old_release

pytestmark = pytest.mark.services


@pytest.fixture(scope="module")
def amqp():
    with rabbitmq() as url:
        yield url


@pytest.fixture
def name():
    return uuid.uuid4().hex


@pytest.fixture
def make_broker(amqp, name):
    from taskiq_aio_pika import AioPikaBroker, Exchange, Queue

    def make(*more):
        queues = [Queue(name=each) for each in (name, *more)]
        return AioPikaBroker(amqp, exchange=Exchange(name=name), task_queues=queues)

    return make


def record_sends(app):
    sends = []
    app.intercept_sends(lambda send: sends.append(send) or send())
    return sends


@own_server("appendonly yes")
async def test_blocked_messages_are_parked_and_never_sent_again(
    make_broker, make_app, locks, events, server
):
    app = make_app(broker=make_broker())
    sends = record_sends(app)

    @app.job(on_k(locks))
    async def blocked():
        return app.attempt

    await app.start_worker()
    async with locks.lock("k"):
        handles = [await blocked.kiq() for _ in range(30)]  # three times the prefetch count
        await until(lambda: parked(server) == 30)
    assert [await app.result(handle) for handle in handles] == [1] * 30
    assert len(sends) == 30
    assert await crowd(app, locks, 40, ordered=True) == list(range(40))


async def test_a_redis_that_could_lose_messages_is_refused(make_broker, make_app, locks):
    app = make_app(broker=make_broker())

    @app.job(on_k(locks))
    async def job():
        pass

    with pytest.raises(LockError, match=r"AOF.*park=True.*park=False"):
        await app.start_worker()


async def test_messages_that_wait_in_their_slots_outlive_their_worker(
    make_broker, make_app, locks, events, server
):
    first, second, runs = *(make_app(broker=make_broker(), park=False) for _ in range(2)), []
    sends = record_sends(first)

    for app in (second, first):

        @app.job(on_k(locks))
        async def job(n: int):
            runs.append(n)

    await first.start_worker()
    async with locks.lock("k"):
        handles = [await job.kiq(n) for n in range(30)]
        await events.wait("deferred", 10)
        assert not parked(server)
        await first.close()
    await second.start_worker()
    for handle in handles:
        await second.result(second.handle(handle.task_id))
    assert (sorted(runs), len(sends)) == (list(range(30)), 30)


@pytest.mark.parametrize("queues", ["default", "named", "one more"])
async def test_what_the_old_release_parked_still_runs(
    amqp, name, make_broker, make_app, locks, server, spawn, tmp_path, queues
):
    from taskiq_aio_pika import AioPikaBroker

    if queues == "default":
        old, app = f"AioPikaBroker({amqp!r})", make_app(broker=AioPikaBroker(amqp), park=True)
    else:
        old = f"AioPikaBroker({amqp!r}, exchange=Exchange({name=}), task_queues=[Queue({name=})])"
        more = [f"{name}-more"] if queues == "one more" else []
        app = make_app(broker=make_broker(*more), park=True)
    runs = []

    @app.job(on_k(locks))
    async def job(n: int):
        runs.append(n)

    async with locks.lock("k"):
        await park_with_old_release("taskiq_aio_pika", old, server, spawn, tmp_path)
    await app.start_worker()
    await until(lambda: sorted(runs) == [0, 1, 2])
