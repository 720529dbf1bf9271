"""One caller's trouble stays with that caller, and a full server refuses only new work."""

import asyncio
import signal
import sys

import pytest

from aiolocks import LockLost, LockUnavailable
from testbed.apps import environment, stock_workers
from testbed.processes import until
from testbed.servers import leftovers

from ..conftest import Events
from ..helpers import held, is_free, keep, names, own_server, take, virtual, waiting
from ..jobs import stock_app

DAMAGE = {
    "a string": lambda client, name: client.set(name, "hello"),
    "bytes": lambda client, name: client.set(name, b"\x91\xc1\xff"),
    "a list": lambda client, name: client.pipeline().delete(name).rpush(name, "x").execute(),
}


def stored(locks, key, kind="lock:"):
    return f"{locks._space.layout.shard(key)}{kind}{key}"


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_key_fails_only_its_own_callers(locks, other, server, damage):
    DAMAGE[damage](server.client, stored(locks, "bad"))
    lease = await locks.acquire("held", ttl=60)
    first = asyncio.create_task(take(locks, "held"))
    await waiting(other, "held", 1)
    async with asyncio.timeout(2.5):  # less than a retry would take
        failed, good, released, _ = await asyncio.gather(  # all in one batch
            take(locks, "bad"), take(locks, "good"), lease.release(), first, return_exceptions=True
        )
    assert isinstance(failed, LockUnavailable) and "not ours" in str(failed)
    assert (failed.key, good.key, released, first.result().key) == ("bad", "good", True, "held")
    assert await names(other) == []
    assert server.client.delete(stored(locks, "bad"))


@pytest.mark.parametrize("kind", ["waiters:", "lane:here:"])
async def test_an_operation_that_fails_changes_nothing(locks, other, server, kind):
    async with locks.lock("k"):
        server.client.set(stored(locks, "k", kind), "foreign")
        before = {name: server.client.dump(name) for name in server.client.keys("*:k")}
        with pytest.raises(LockUnavailable, match="not ours"):
            await take(other, "k", wait=5)
        assert {name: server.client.dump(name) for name in server.client.keys("*:k")} == before
    server.client.delete(stored(locks, "k", kind))


async def test_a_holder_whose_key_is_damaged_hears_the_cause(locks, server):
    lease = await locks.acquire("a", ttl=60)
    holder = asyncio.create_task(keep(locks, "b", ttl=1))
    await held(locks, "b")
    server.client.mset({stored(locks, key): "foreign" for key in "ab"})
    with pytest.raises(LockUnavailable, match="not ours"):
        await lease.release()
    with pytest.raises(LockLost, match="not ours"):
        await holder
    server.client.flushall()


async def test_a_thousand_tasks_with_one_key_in_ten_damaged(locks, server):
    server.client.mset({stored(locks, f"k{n}"): "foreign" for n in range(0, 1000, 10)})
    outcomes = await asyncio.gather(
        *(take(locks, f"k{n}") for n in range(1000)), return_exceptions=True
    )
    assert [isinstance(each, Exception) for each in outcomes] == [n % 10 == 0 for n in range(1000)]
    server.client.flushall()


@virtual
@pytest.mark.parametrize("delay", [sys.maxsize, 1e300])
async def test_an_endless_delay_costs_no_other_job_its_lock(app, locks, events, server, delay):
    finish = asyncio.Event()

    @app.job(locks.without_overlapping("k", shared=True, ttl=1))
    async def long():
        await finish.wait()
        return "kept"

    @app.job(locks.unique("k"), tries=2)
    async def culprit():
        if app.name == "arq":
            from arq import Retry

            raise Retry(defer=delay)

    async def claim_is_long():
        return any(h.time_left > 10**8 for h in (await locks.inspect("unique:culprit:k")).holders)

    await app.start_worker()
    handle = await app.send(long)
    await held(locks, "k")
    if app.name == "arq":
        await app.send(culprit)
        await until(claim_is_long)
    else:
        await app.send_later(delay, culprit)
        await until(claim_is_long)
    await asyncio.sleep(1.2)  # longer than its lease
    finish.set()
    assert await app.result(handle) == "kept" and not events.named("lost")
    await locks.force_release("unique:culprit:k")


@own_server()
async def test_on_a_full_server_holders_renew_and_release_and_waiters_are_granted(locks, server):
    async with locks.lock("k", ttl=1) as lease:
        waiter = asyncio.create_task(take(locks, "k", ttl=1))
        await waiting(locks, "k", 1)
        server.do("CONFIG", "SET", "maxmemory", 1)
        for _ in range(6):  # longer than the lease
            refused, _ = await asyncio.gather(
                take(locks, "new"), lease.extend(1), return_exceptions=True
            )
            assert isinstance(refused, LockUnavailable) and "out of memory" in str(refused)
            await asyncio.sleep(0.25)
    assert (await waiter).fence > lease.fence
    assert await is_free(locks, "k")


@own_server()
async def test_a_full_server_drains_its_parked_tasks(framework, locks, server, spawn):
    if framework == "arq":
        pytest.skip("ARQ itself starts no job on a full server")
    env = environment(framework, server.url, broker="list")
    app = stock_app.build(env)
    (worker,) = map(spawn, await stock_workers(1, stock_app.__name__, env))
    async with locks.lock("k"):
        for n in range(171):
            await app.send(app.jobs["say"], n)
        await until(lambda: len(server.client.keys("*:message:*")) == 171)
        server.do("CONFIG", "SET", "maxmemory", 1)
    await until(lambda: worker.output.count("said it") == 171, timeout=40)
    worker.popen.send_signal(signal.SIGTERM)
    assert await worker.exited() == 0
    await app.close()


@virtual
@pytest.mark.parametrize(("before", "after"), [(4, 1), (1, 4)])
async def test_parked_jobs_run_by_the_limit_that_is_deployed(make_app, locks, before, after):
    old, new, events, inside, seen = make_app(), make_app(), Events(locks), set(), []

    async def job(n: int):
        inside.add(n)
        seen.append(len(inside))
        await until(lambda: max(seen) >= after, timeout=5)
        await asyncio.sleep(0.02)
        inside.remove(n)

    sent, _ = (
        app.job(locks.without_overlapping("k", shared=True, limit=limit, backoff=600))(job)
        for app, limit in ((old, before), (new, after))
    )
    await old.start_worker()
    async with locks.lock("k"):
        handles = [await old.send(sent, n) for n in range(12)]
        await events.wait("deferred", 12)
        await old.stop_workers()
        await new.start_worker()
    await asyncio.gather(*map(new.result, handles))
    assert max(seen) == after


@pytest.mark.parametrize("trouble", ["cannot be reached", "refused the user name or password"])
async def test_a_workers_trouble_is_one_warning_and_is_not_called_busy(
    make_app, make_locks, framework, server, proxy, caplog, trouble
):
    caplog.set_level("INFO", "aiolocks")
    server.do("ACL", "SETUSER", "app", "reset", "on", ">right", "~*", "&*", "+@all")
    locks = make_locks(f"redis://app:right@127.0.0.1:{proxy.port}")
    app, events = make_app(locks, **{"park": True} if framework == "taskiq" else {}), Events(locks)

    @app.job(locks.without_overlapping(backoff=0.1))
    async def job():
        return "ran"

    await app.start_worker()
    await app.result(await app.send(job))
    await until(lambda: not leftovers(server))  # the result is stored before the job's clean-up
    if "password" in trouble:
        server.do("ACL", "SETUSER", "app", "resetpass", ">changed")
        proxy.cut()
    else:
        proxy.go_down()
    handles = [await app.send(job) for _ in range(3)]
    await events.wait("deferred", 3)
    assert {event.reason for event in events.named("deferred")} == {"unavailable"}
    assert "is busy" not in caplog.text
    server.do("ACL", "SETUSER", "app", ">right")
    proxy.come_back()
    assert await asyncio.gather(*map(app.result, handles)) == ["ran"] * 3
    (warning,) = [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]
    assert trouble in warning and "is over" in caplog.text
