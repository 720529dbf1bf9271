import pytest

from testbed.processes import until
from testbed.services import nats

from .test_brokers import crowd, on_k, parked

pytestmark = pytest.mark.services


@pytest.fixture
def url(server):
    return server.companions.enter_context(nats())


@pytest.fixture(params=["pull", "push"])
def jetstream(request, url):
    from nats.js.api import ConsumerConfig
    from taskiq_nats import PullBasedJetStreamBroker, PushBasedJetStreamBroker

    def make(url=url, name="tasks", ack_wait=None):
        config = ack_wait and ConsumerConfig(durable_name="workers", ack_wait=ack_wait)
        options = {"subject": name, "stream_name": name, "consumer_config": config}
        if request.param == "pull":
            return PullBasedJetStreamBroker(url, durable="workers", **options)
        return PushBasedJetStreamBroker(url, queue="workers", **options)

    return make


async def test_a_hot_key_keeps_its_order(jetstream, make_app, locks):
    app = make_app(broker=jetstream(), park=True, slots=4)
    await app.start_worker()
    assert await crowd(app, locks, ordered=True) == list(range(20))


async def test_a_queue_without_jetstream(url, make_app, locks):
    from taskiq_nats import NatsBroker

    app = make_app(broker=NatsBroker(url, queue="workers"), park=True, slots=4)
    await app.start_worker()
    await until(lambda: app.broker.client._subs)
    await crowd(app, locks)


@pytest.mark.parametrize("park", [True, False])
async def test_a_blocked_message_does_not_trip_deduplication(
    jetstream, make_app, locks, events, park
):
    app = make_app(broker=jetstream(), park=park)

    @app.job(on_k(locks))
    async def job(n: int):
        return n

    await app.start_worker()
    async with locks.lock("k"):
        handles = [
            await job.kicker().with_labels(**{"Nats-Msg-Id": f"id{n}"}).kiq(n) for n in range(10)
        ]
        await events.wait("deferred", 10)
    assert [await app.result(handle) for handle in handles] == list(range(10))
    assert (await app.broker.js.stream_info("tasks")).state.last_seq == 10


@pytest.mark.parametrize("differs_in", ["server", "stream"])
async def test_two_services_keep_their_parked_messages_apart(
    jetstream, make_app, locks, server, differs_in
):
    if differs_in == "server":
        second = jetstream(url=server.companions.enter_context(nats()))
    else:
        second = jetstream(name="other")
    apps, handles = [make_app(broker=each, park=True) for each in (jetstream(), second)], []
    async with locks.lock("k"):
        for index, app in enumerate(apps):

            @app.job(on_k(locks))
            async def job(index=index):
                return index

            await app.start_worker()
            handles += [await job.kiq() for _ in range(5)]
        await until(lambda: parked(server) == 10)
    assert [await app.result(handle) for handle in handles] == [0] * 5 + [1] * 5


@pytest.mark.parametrize("park", [True, False])
async def test_a_unique_task_runs_once_though_it_is_redelivered_while_it_runs(
    jetstream, make_app, locks, server, park
):
    app, runs = make_app(broker=jetstream(ack_wait=1), park=park), []

    @app.job(locks.unique())
    async def job():
        runs.append(1)
        await until(lambda: app.pickups > 1)

    await app.start_worker()
    await app.result(await job.kiq())
    await until(lambda: not server.client.keys("*:message:*"))  # a parked copy has been dropped
    await app.stop_workers()
    assert runs == [1]


@pytest.mark.parametrize("park", [True, False])
async def test_a_unique_task_runs_once_though_a_full_worker_lets_it_be_redelivered(
    jetstream, make_app, locks, park
):
    app, runs = make_app(broker=jetstream(ack_wait=1), park=park, slots=1), []

    async def there_are_three_copies():
        (consumer,) = await app.broker.js.consumers_info("tasks")
        return consumer.delivered.consumer_seq - consumer.delivered.stream_seq >= 3

    @app.job(locks.unique())
    async def job(n: int):
        runs.append(n)
        await until(there_are_three_copies)

    @app.job()
    async def last():
        pass

    # With room to prefetch, a pull consumer keeps a fetch open while its one slot is taken.
    await app.start_worker(max_prefetch=100)
    for handle in [await job.kiq(n) for n in range(3)]:
        await app.result(handle)
    await app.result(await last.kiq())
    await app.stop_workers()
    assert sorted(runs) == [0, 1, 2]
    assert app.pickups >= 7  # with the copies
