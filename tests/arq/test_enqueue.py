"""The Dispatcher's enqueue, side by side with ARQ's own."""

import asyncio
import pickle
from datetime import UTC, datetime, timedelta
from functools import wraps
from uuid import uuid4

import pytest
from arq import ArqRedis
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import ResponseError

from aiolocks.integrations.arq import Dispatcher, dispatcher
from testbed.processes import until

from ..helpers import cancel, names

NOW = 4_000_000_000_000


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"_queue_name": "another", "_job_try": 3},
        {"_defer_by": 90.5},
        {"_defer_by": timedelta(hours=2), "_expires": 600},
        {"_defer_until": datetime.fromtimestamp(NOW / 1000 + 3600, UTC)},
        {"_defer_until": datetime.fromtimestamp(NOW / 1000 - 3600, UTC)},
        {"_expires": timedelta(minutes=5)},
    ],
    ids=lambda options: " ".join(options),
)
async def test_it_writes_what_arq_writes(app, server, monkeypatch, options):
    for module in ("arq.connections", "aiolocks.integrations.arq.dispatcher"):
        monkeypatch.setattr(f"{module}.timestamp_ms", lambda: NOW)
    client, written, expiries = server.client, [], []
    for sender in (app.pool, app.dispatcher):
        client.flushall()
        await sender.enqueue_job("job", b"\xff", n=1, _job_id="id", **options)
        queue = client.zrange(options.get("_queue_name", "arq:queue"), 0, -1, withscores=True)
        written.append((set(client.keys()), queue, pickle.loads(await app.pool.get("arq:job:id"))))
        expiries.append(client.ttl("arq:job:id"))
    assert written[0] == written[1]
    assert expiries[0] == pytest.approx(expiries[1], abs=20)


@pytest.mark.parametrize("key", ["arq:job:id", "arq:result:id"])
async def test_an_id_in_use_is_refused_and_claims_nothing(app, locks, server, key):
    @app.job(locks.unique())
    async def job():
        pass

    server.client.set(key, "first")
    for sender in (app.pool, app.dispatcher):
        assert await sender.enqueue_job("job", _job_id="id") is None
    assert await app.pool.get(key) == b"first" and not server.client.exists("arq:queue")
    assert await names(locks) == []


async def test_two_delays_are_refused(app):
    for sender in (app.pool, app.dispatcher):
        with pytest.raises(RuntimeError, match="not both"):
            await sender.enqueue_job("job", _defer_by=1, _defer_until=datetime.now(UTC))


async def test_only_a_wrapped_enqueue_job_takes_the_long_way(app, server, monkeypatch):
    def watches():
        return server.client.info("commandstats").get("cmdstat_watch", {}).get("calls", 0)

    before, stock, seen = watches(), ArqRedis.enqueue_job, []
    await app.dispatcher.enqueue_job("job")
    assert watches() == before

    @wraps(stock)
    async def traced(self, function, *args, **kwargs):
        seen.append(function)
        return await stock(self, function, *args, **kwargs)

    monkeypatch.setattr(ArqRedis, "enqueue_job", traced)
    handle = await app.dispatcher.enqueue_job("job", 7)
    assert seen == ["job"] and (await handle.info()).args == (7,)


@pytest.mark.parametrize("retries", [False, True], ids=["plain pool", "pool that retries"])
async def test_a_write_whose_reply_is_lost_is_not_sent_again(locks, server, proxy, retries):
    retry = {"retry": Retry(NoBackoff(), 3), "retry_on_error": [RedisConnectionError]}
    pool = ArqRedis.from_url(proxy.url, **retry if retries else {})
    dispatcher = Dispatcher(pool, locks)
    await dispatcher.enqueue_job("warm-up")
    server.client.config_resetstat()
    proxy.drop_reply_to("the argument")
    if retries:  # as from ARQ's own
        assert await dispatcher.enqueue_job("job", "the argument") is None
    else:
        with pytest.raises(RedisConnectionError):
            await dispatcher.enqueue_job("job", "the argument")
    assert server.client.info("commandstats")["cmdstat_exists"]["calls"] == 1
    assert proxy.replies_dropped == 1 and server.client.zcard("arq:queue") == 2
    await pool.aclose()


async def test_jobs_that_are_sent_in_one_millisecond_keep_their_order(app, server, monkeypatch):
    @app.job()
    async def job():
        pass

    now = dispatcher.timestamp_ms()
    monkeypatch.setattr(dispatcher, "timestamp_ms", lambda: now)
    ids = [(await app.send(job)).job_id for _ in range(20)]
    assert server.client.zrangebyscore("arq:queue", now - 1, now) == ids


async def test_jobs_that_are_sent_at_once_share_a_few_calls(app, server):
    await app.dispatcher.enqueue_job("warm-up", _queue_name="another")
    server.client.config_resetstat()
    sends = [app.dispatcher.enqueue_job("job", n, _job_id=f"id{n % 300}") for n in range(310)]
    handles = [each for each in await asyncio.gather(*sends) if each is not None]
    assert server.client.info("commandstats")["cmdstat_evalsha"]["calls"] < 10
    assert len(handles) == server.client.zcard("arq:queue") == 300
    for handle in handles:
        assert handle.job_id == f"id{(await handle.info()).args[0] % 300}"


async def test_a_send_that_fails_or_is_cancelled_harms_none_beside_it(app, server):
    server.client.set("damaged", "no sorted set")
    queues = ["arq:queue", "arq:queue", "damaged", "arq:queue"]
    first, cancelled, failed, last = (
        asyncio.create_task(app.dispatcher.enqueue_job("job", _queue_name=each)) for each in queues
    )
    await asyncio.sleep(0)
    await cancel(cancelled)
    with pytest.raises(ResponseError, match="WRONGTYPE"):
        await failed
    assert {(await first).job_id, (await last).job_id} <= set(
        server.client.zrange("arq:queue", 0, -1)
    )


async def test_an_id_that_cannot_be_sent_fails_alone(app):
    ids = ["first", "second", uuid4(), "last"]
    sends = [app.dispatcher.enqueue_job("job", _job_id=each) for each in ids]
    outcomes = await asyncio.gather(*sends, return_exceptions=True)
    assert [isinstance(each, Exception) for each in outcomes] == [False, False, True, False]


async def test_a_send_that_is_cancelled_while_it_waits_for_a_connection_is_not_made(locks, server):
    connections = BlockingConnectionPool.from_url(server.url, max_connections=1)
    dispatcher = Dispatcher(ArqRedis(connections), locks)
    has_the_only_one = await Redis(connection_pool=connections, single_connection_client=True)
    ids = ["first", "cancelled", "last"]
    tasks = [asyncio.create_task(dispatcher.enqueue_job("job", _job_id=each)) for each in ids]
    await until(lambda: len(connections._condition._waiters) == 2)
    await cancel(tasks.pop(1))
    await has_the_only_one.aclose()
    await asyncio.gather(*tasks)
    assert set(server.client.zrange("arq:queue", 0, -1)) == {"first", "last"}
    await connections.disconnect()


async def test_sends_go_on_after_every_task_was_cancelled(app, server):
    def three_at_once():
        return asyncio.gather(*(app.dispatcher.enqueue_job("job") for _ in range(3)))

    before, cancelled = asyncio.all_tasks(), three_at_once()
    await asyncio.sleep(0)
    await cancel(*asyncio.all_tasks() - before)
    await asyncio.gather(cancelled, return_exceptions=True)
    assert all(await three_at_once())


async def test_sends_at_once_from_eager_tasks(app, server):
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    await asyncio.gather(*(app.dispatcher.enqueue_job("job") for _ in range(5)))
    assert server.client.zcard("arq:queue") == 5
