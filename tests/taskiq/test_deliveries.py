"""Each message runs as often as its broker alone would have run it."""

import asyncio
from functools import wraps

import pydantic
import pytest
from taskiq import TaskiqDepends
from taskiq.kicker import AsyncKicker

from testbed.processes import until

from ..conftest import Events
from ..helpers import virtual, waiting
from .test_brokers import on_k, parked


@pytest.mark.parametrize("kind", ["list", "stream"])
async def test_a_parked_message_that_is_never_acknowledged(make_app, locks, events, server, kind):
    app, tasks = make_app(broker=kind), []

    def commit():
        yield
        raise KeyError

    @app.job(on_k(locks))
    async def job(_=TaskiqDepends(commit)):
        tasks.append(asyncio.current_task())

    await app.start_worker()
    async with locks.lock("k"):
        await job.kiq()
        await events.wait("deferred")
    await until(lambda: tasks and tasks[0].done())
    assert isinstance(tasks[0].exception(), KeyError)
    await locks.inspect("k")  # queued behind its clean-up
    if kind == "stream":  # it comes again after the broker's idle_timeout
        (calls,) = server.client.keys("aiolocks:*:calls:*")
        ((_, due),) = server.client.zrange(calls, 0, -1, withscores=True)
        assert due / 1000 > server.client.time()[0] + 500
        server.client.delete(calls, *server.client.keys("aiolocks:*:message:*"))
    assert not parked(server)


@pytest.mark.parametrize("stamped", [True, False])
async def test_sends_that_share_a_task_id_are_not_copies(make_app, locks, stamped):
    app, producer, runs = make_app(), make_app(middleware=stamped), []

    @app.job(on_k(locks))
    async def job(n: int):
        runs.append(n)
        await asyncio.sleep(0.02)

    sent = [0, 0, 1] if stamped else [0, 1, 2]
    for n in sent:
        await AsyncKicker("job", producer.broker, {}).with_task_id("same").kiq(n)
    await app.start_worker()
    await until(lambda: sorted(runs) == sent)


@virtual
@pytest.mark.xfail(strict=True, reason="it runs again in its slot after the parked copy has run")
async def test_a_message_that_was_both_parked_and_sent_round(
    make_app, make_locks, proxy, locks, server
):
    far = make_locks(proxy.url)
    app, events, runs = make_app(far, park=True), Events(far), []

    @app.job(on_k(far))
    async def job():
        runs.append(1)

    await app.start_worker()
    proxy.drop_reply_to("places.park")
    lease = await locks.acquire("k", ttl=60)
    await far.inspect("k")
    proxy.down = True  # so the lost reply is followed by an outage
    handle = await job.kiq()
    await events.wait("deferred")
    assert parked(server) == 1
    await lease.release()
    proxy.come_back()
    await app.result(handle)
    await until(lambda: not parked(server) and not app.broker.server.unacknowledged)
    assert runs == [1]


@virtual
async def test_a_copy_that_gets_its_slot_after_the_original_has_finished(make_app, locks, server):
    app, runs, copies = make_app(broker=server.broker(ack_wait=1)), [], []

    @app.job(locks.unique())
    async def job():
        runs.append(1)
        await asyncio.sleep(0.9)  # long enough that there might be a copy, though there is none

    app.intercept_sends(lambda send: copies.append(send) or send())
    await app.start_worker()
    await app.result(await job.kiq())
    await until(lambda: "finished" in map(server.client.get, server.client.keys("*:running:*")))
    await copies[0]()
    await asyncio.sleep(5)  # a copy that was not acknowledged would come again
    assert (app.pickups, runs) == (2, [1])


async def test_a_retry_delay_label_does_not_turn_order_off(app, locks):
    @app.job(on_k(locks, ordered=True), delay=60)
    async def job():
        pass

    handle = await job.kiq()
    await waiting(locks, "k", 1)
    await app.start_worker()
    await app.result(handle)


async def test_other_decorators_on_top(app, locks):
    def plain_wrapper(function):
        return wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))

    def in_executor(function):
        @wraps(function)
        async def wrapper():
            return await asyncio.get_running_loop().run_in_executor(None, function)

        return wrapper

    @app.job(plain_wrapper, on_k(locks))
    async def wrapped(n: int):
        return n

    @app.job(pydantic.validate_call, on_k(locks))
    def validated(n: int):
        return n

    await app.start_worker()
    assert [await app.result(await job.kiq(7)) for job in (wrapped, validated)] == [7, 7]
    with pytest.raises(TypeError, match="above the wrapper"):
        await app.job(in_executor, on_k(locks))(lambda: None).kiq()
