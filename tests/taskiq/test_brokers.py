import asyncio

import pytest
from taskiq import Context, InMemoryBroker, TaskiqDepends, TaskiqEvents
from taskiq.acks import AcknowledgeType
from taskiq.brokers.shared_broker import AsyncSharedBroker
from taskiq.exceptions import SharedBrokerListenError
from taskiq.formatters.json_formatter import JSONFormatter
from taskiq.serializers import MSGPackSerializer, PickleSerializer
from taskiq_redis import PubSubBroker, RedisAsyncResultBackend

from aiolocks import JobSkipped, LockBusy, LockError, Locks, current_lease
from aiolocks.integrations.taskiq import LockMiddleware
from testbed.processes import until
from testbed.servers import Server

from ..conftest import Events
from ..helpers import Overlaps, held, virtual, waiting


def on_k(locks, **options):
    return locks.without_overlapping("k", shared=True, backoff=600, **options)


def parked(server):
    return len(server.client.keys("aiolocks:*:message:*"))


def pending(server):
    return server.client.xpending("taskiq", "taskiq")["pending"]


async def crowd(app, locks, count=20, **options):
    """Runs that many jobs on one key, and returns the order in which they ran."""
    overlaps, order = Overlaps(), []

    @app.job(locks.unique(), on_k(locks, **options))
    async def job(n: int):
        order.append(n)
        await overlaps.visit()

    lease = await locks.acquire("k", ttl=60)
    handles = [await job.kiq(n // 2) for n in range(2 * count)]
    await lease.release()
    await asyncio.gather(*(app.result(handle, 60) for handle in handles))
    assert (sorted(order), overlaps.most[None]) == (list(range(count)), 1)
    return order


@pytest.mark.parametrize("park", [True, False])
@pytest.mark.parametrize("kind", ["list", "stream"])
async def test_redis_brokers(make_app, locks, kind, park):
    app = make_app(broker=kind, park=park, slots=4)
    await app.start_worker()
    order = await crowd(app, locks, ordered=park)
    assert order == list(range(20)) or not park


@virtual
@pytest.mark.parametrize("in_place", [False, True])
async def test_the_in_memory_broker(make_app, locks, events, in_place):
    app = make_app(broker=InMemoryBroker(await_inplace=in_place))
    await crowd(app, locks)

    @app.job(on_k(locks))
    async def chain(more: int):
        return more and (await chain.kiq(more - 1)).task_id

    async with locks.lock("k") as lease:
        handle = await chain.kiq(1)
        await waiting(locks, "k", 1)
        assert current_lease().token == lease.token
    assert await app.result(handle)
    await until(lambda: not app.broker._running_tasks)
    assert len(events.named("acquired")) == 24 and events.named("deferred")


@pytest.mark.parametrize("encoding", ["json", "msgpack", "pickle"])
async def test_a_parked_message_keeps_its_labels(app, locks, events, encoding):
    if encoding == "json":
        app.broker.with_formatter(JSONFormatter())
    else:
        app.broker.with_serializer(
            {"msgpack": MSGPackSerializer, "pickle": PickleSerializer}[encoding]()
        )
    labels = {"raw": b"\xff\x00", "flag": False, "ratio": 0.5, "text": "é"}

    @app.job(on_k(locks), **labels)
    async def job(context: Context = TaskiqDepends()):
        seen.update(context.message.labels)

    seen = {}
    await app.start_worker()
    async with locks.lock("k"):
        await job.kicker().with_labels(delay=1).kiq()
        await events.wait("deferred")
    await until(lambda: seen)
    assert labels.items() <= seen.items() and float(seen["delay"]) == 1


@pytest.mark.parametrize("ack_type", [each.value for each in AcknowledgeType])
@pytest.mark.parametrize("as_label", [True, False])
async def test_every_ack_type(app, locks, events, server, ack_type, as_label):
    runs, labels = [], {"ack_type": ack_type} if as_label else {}

    @app.job(on_k(locks), **labels)
    async def job(context: Context = TaskiqDepends()):
        runs.append(parked(server))
        if ack_type == "manual":
            await context.ack()

    @app.job(on_k(locks, on_busy="skip"), **labels)
    async def skipper():
        pass

    @app.job(on_k(locks, max_wait=0), **labels)
    async def impatient():
        pass

    await app.start_worker(ack_type=None if as_label else AcknowledgeType(ack_type))
    async with locks.lock("k"):
        handle = await job.kiq()
        for refused, error in ((skipper, JobSkipped), (impatient, LockBusy)):
            with pytest.raises(error):
                await app.result(await refused.kiq())
        await until(lambda: parked(server) == 1 and not pending(server))
    await app.result(handle)
    assert runs == [0 if ack_type == "when_received" else 1]


@pytest.mark.parametrize(
    ("settings", "park", "parks"),
    [
        ((), None, "refused"),
        ((), True, True),
        (("appendonly yes",), None, True),
        (("appendonly yes",), False, False),
        (("appendonly yes", "maxmemory 1gb", "maxmemory-policy volatile-lru"), None, True),
        (("appendonly yes", "maxmemory 1gb", "maxmemory-policy allkeys-lru"), None, "refused"),
    ],
)
async def test_messages_are_parked_only_where_they_are_safe(
    make_app, make_locks, settings, park, parks
):
    with Server(*settings) as second:
        locks = make_locks(second.url)
        app, events = make_app(locks, park=park), Events(locks)

        @app.job(on_k(locks))
        async def job():
            return "ran"

        if parks == "refused":
            with pytest.raises(LockError, match=r"AOF.*park=True.*park=False"):
                await app.start_worker()
        else:
            await app.start_worker()
            async with locks.lock("k"):
                handle = await job.kiq()
                await events.wait("deferred")
                assert parked(second) == parks
            assert await app.result(handle) == "ran"
        await app.close()
        await locks.aclose()


async def test_a_large_message_is_parked(app, locks, events, server):
    @app.job(on_k(locks))
    async def job(text: str):
        return len(text)

    await app.start_worker()
    async with locks.lock("k"):
        handle = await job.kiq("x" * 5_000_000)
        await events.wait("deferred")
        assert parked(server) == 1
    assert await app.result(handle) == 5_000_000


@pytest.mark.parametrize("park", [True, False])
@pytest.mark.parametrize("rule", ["unique", "limited"])
async def test_a_redelivered_copy_never_runs_beside_its_original(
    make_app, locks, server, rule, park
):
    app, runs, finish = make_app(idle_timeout=100, park=park), [], asyncio.Event()

    @app.job(locks.unique("k") if rule == "unique" else on_k(locks, limit=5))
    async def job():
        runs.append(len(runs))
        await finish.wait()
        return len(runs)

    @app.job()
    async def nudge():  # the broker looks for idle messages only when a new one comes
        await asyncio.sleep(0.05)

    await app.start_worker()
    handle, nudges = await job.kiq(), 0
    while app.pickups - nudges < 2:
        await app.result(await nudge.kiq())
        nudges += 1
    await until(
        lambda: any("copied" in server.client.get(k) for k in server.client.keys("*running:*"))
    )
    assert len(await held(locks, "unique:job:k" if rule == "unique" else "k")) == 1
    finish.set()
    assert await app.result(handle) == 1
    await until(lambda: not pending(server) and not parked(server))
    await app.stop_workers()
    assert runs == [0] and await app.result(handle) == 1
    assert "finished" in map(server.client.get, server.client.keys("aiolocks:*:running:*"))


async def test_two_apps_on_one_redis_keep_their_parked_messages_apart(
    make_app, locks, events, server
):
    apps = [make_app(), make_app(queue="other"), make_app(url=f"{server.url}/1")]
    async with locks.lock("k"):
        handles = []
        for index, app in enumerate(apps):

            @app.job(on_k(locks))
            async def job(index=index):
                return index

            await app.start_worker()
            handles += [await job.kiq() for _ in range(5)]
        await events.wait("deferred", 15)
    assert [await apps[0].result(handle) for handle in handles] == [0] * 5 + [1] * 5 + [2] * 5


async def test_shared_tasks(app, locks, events, monkeypatch):
    monkeypatch.setattr("taskiq.AsyncBroker.global_task_registry", {})
    shared = AsyncSharedBroker()

    @shared.task
    @locks.unique()
    @on_k(locks)
    async def job():
        return "ran"

    shared.default_broker(app.broker)
    await app.start_worker()
    async with locks.lock("k"):
        handle = await job.kiq()
        assert (await job.kiq()).task_id == handle.task_id
        await events.wait("deferred")
    assert await app.result(handle) == "ran"


async def test_middleware_that_is_added_late_still_blocks(make_app, locks, events):
    app = make_app(middleware=False)
    add = lambda state: app.broker.add_middlewares(LockMiddleware(locks))  # noqa: E731
    app.broker.add_event_handler(TaskiqEvents.WORKER_STARTUP, add)

    @app.job(on_k(locks))
    async def job():
        return current_lease().key

    async with locks.lock("k"):
        handle = await job.kiq()
        await app.start_worker()
        await events.wait("deferred")
    assert await app.result(handle) == "k"


@virtual
async def test_a_parked_message_runs_once_after_its_decorator_is_removed(make_app, locks, events):
    old, new, runs = make_app(), make_app(), []

    async def job():
        runs.append(1)
        await asyncio.sleep(3.5)  # longer than a taken message is hidden

    new.job()(job)
    job.__name__ = "job"
    await old.start_worker()
    async with locks.lock("k"):
        handle = await old.job(on_k(locks))(job).kiq()
        await events.wait("deferred")
        await old.stop_workers()
    await new.start_worker()
    await new.result(handle)
    assert runs == [1]


async def test_a_message_read_ahead_is_handed_back(make_app, locks, events, server):
    app, finish = make_app(broker="list", slots=1), asyncio.Event()

    @app.job(on_k(locks))
    async def hot():
        await finish.wait()

    @app.job()
    async def other():
        return "ran"

    await app.start_worker()
    async with locks.lock("k"):
        await hot.kiq()
        await events.wait("deferred")
        await until(lambda: server.client.info()["blocked_clients"])
    await until(lambda: app.pickups == 2)
    handle = await other.kiq()  # the read that was under way takes it, but there is no slot
    await until(lambda: server.client.llen("taskiq") == 1)
    finish.set()
    assert await app.result(handle) == "ran"


@virtual
async def test_a_backlog_and_a_hot_key_do_not_starve_each_other(make_app, locks, events):
    app, done = make_app(slots=2), []

    @app.job(locks.without_overlapping("{key}", shared=True, backoff=600))
    async def job(key: str):
        await asyncio.sleep(0.005)
        done.append(key[0])

    await app.start_worker()
    async with locks.lock("hot1"), locks.lock("hot2"), locks.lock("hot3"):
        for n in range(150):
            await job.kiq(f"hot{n % 3 + 1}")
        await events.wait("deferred", 150)
        await app.stop_workers()
        for n in range(150):
            await job.kiq(f"cold{n}")
    await app.start_worker()
    await until(lambda: len(done) == 300, timeout=40)
    assert done[:100].count("h") > 10 and done[:100].count("c") > 1


async def test_what_cannot_be_safe_is_refused(app, locks, server):
    @app.broker.task
    async def task():
        pass

    with pytest.raises(TypeError, match=r"below @broker\.task"):
        locks.unique()(task)
    with pytest.raises(TypeError, match="broadcasts"):
        PubSubBroker(server.url).with_middlewares(LockMiddleware(locks))
    with pytest.raises(TypeError, match="already"):
        app.broker.with_middlewares(LockMiddleware(locks))
    with pytest.raises(TypeError, match="park"):
        LockMiddleware(locks, park="yes")

    @app.job(Locks(server.url).unique())
    async def foreign():
        pass

    with pytest.raises(ValueError, match="another Locks"):
        await app.start_worker()


async def test_the_shared_broker_still_says_that_it_cannot_listen(locks):
    with pytest.raises(SharedBrokerListenError):
        await AsyncSharedBroker().with_middlewares(LockMiddleware(locks)).listen()


async def test_a_duplicate_keeps_its_own_handle_where_a_result_is_read_once(app, locks, server):
    app.broker.with_result_backend(RedisAsyncResultBackend(server.url, keep_results=False))

    @app.job(locks.unique())
    async def job():
        return "ran"

    first, second = await job.kiq(), await job.kiq()
    await app.start_worker()
    with pytest.raises(JobSkipped) as skipped:
        await app.result(second)
    assert skipped.value.holder_job_id == first.task_id
    assert await app.result(first) == "ran"
