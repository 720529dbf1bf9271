import uuid

import pytest

from testbed.processes import until
from testbed.services import rabbitmq

from .test_brokers import crowd, on_k, parked

pytestmark = pytest.mark.services


@pytest.fixture(scope="module")
def amqp():
    with rabbitmq() as url:
        yield url


@pytest.mark.parametrize(
    ("server", "parks"), [(["appendonly yes"], True), ([], False)], indirect=["server"]
)
async def test_parking_and_going_round(amqp, make_app, locks, events, server, parks):
    from taskiq_aio_pika import AioPikaBroker, Exchange, Queue

    name = uuid.uuid4().hex
    broker = AioPikaBroker(amqp, exchange=Exchange(name=name), task_queues=[Queue(name=name)])
    app = make_app(broker=broker)

    @app.job(on_k(locks))
    async def blocked():
        return app.attempt

    await app.start_worker()
    async with locks.lock("k"):
        handles = [await blocked.kiq() for _ in range(30)]  # three times the prefetch count
        await until(lambda: len({event.job_id for event in events.named("deferred")}) == 30)
        assert parked(server) == (30 if parks else 0)
    assert [await app.result(handle) for handle in handles] == [1] * 30
    assert await crowd(app, locks, 40, ordered=True) == list(range(40))
