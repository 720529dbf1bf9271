"""ARQ's options for one job, and the ways in which ARQ ends a job without a hook."""

import asyncio
import signal
from datetime import UTC, datetime, timedelta

import pytest
from arq import Retry
from arq.jobs import JobStatus
from arq.worker import JobExecutionFailed

from aiolocks import clock
from testbed.processes import until

from ..helpers import AT_ONCE, held, is_free, names, real_too, virtual, waiting
from .test_settings import blocked_on_k

pytestmark = virtual


@real_too
async def test_a_blocked_job_can_be_looked_at_and_aborted(make_app, locks, events):
    app = make_app(allow_abort_jobs=True)

    @app.job(locks.unique(), blocked_on_k(locks))
    async def job(n: int):
        return n

    await app.start_worker()
    async with locks.lock("k"):
        aborted, kept = await app.send(job, 1), await app.send(job, 2)
        await events.wait("deferred", 2)

        async def deferred():
            return await aborted.status() == JobStatus.deferred

        await until(deferred)
        assert (await aborted.info()).args == (1,)
        assert await aborted.abort(timeout=10, poll_delay=0.01)
        await waiting(locks, "k", 1)
        assert len(await names(locks, "unique:*")) == 1
    assert await app.result(kept) == 2


@real_too
async def test_aborting_a_running_job_frees_everything(make_app, locks):
    app = make_app(allow_abort_jobs=True)

    @app.job(locks.unique(), blocked_on_k(locks, ordered=True), tries=5)
    async def job():
        await asyncio.Event().wait()

    await app.start_worker()
    handle = await app.send(job)
    await held(locks, "k")
    assert await handle.abort(timeout=10, poll_delay=0.01)
    assert await names(locks) == []


@real_too
@pytest.mark.parametrize("fate", ["expired", "undecodable", "unknown", "out of tries", "deleted"])
async def test_a_job_that_is_gone_blocks_neither_its_claim_nor_its_line(
    app, locks, server, events, fate
):
    @app.job(locks.unique("k"), blocked_on_k(locks, ordered=True))
    async def job():
        return "ran"

    first = await app.send(job)
    payload = f"arq:job:{first.job_id}"
    renamed = (await app.pool.get(payload)).replace(b"\x03job", b"\x03jub")
    command = {
        "expired": ("DEL", payload),
        "undecodable": ("SET", payload, "junk"),
        "unknown": ("SET", payload, renamed),
        "out of tries": ("SET", f"arq:retry:{first.job_id}", 9),
        "deleted": ("DEL", "arq:queue"),
    }
    server.do(*command[fate])
    await app.start_worker()
    await until(lambda: not server.client.zcard("arq:queue"))
    assert await app.result(await app.send(job)) == "ran"
    assert [event.job_id for event in events.named("overtaken")] == [first.job_id]


@real_too
async def test_a_repeated_job_id_leaves_the_first_jobs_claim_alone(app, locks):
    @app.job(locks.unique("{n}"), blocked_on_k(locks, ordered=True))
    async def job(n: int):
        return n

    first = await app.send(job, 1, _job_id="mine")
    assert [await app.send(job, n, _job_id="mine") for n in (1, 2)] == [None, None]
    assert await names(locks, "unique:*") == ["unique:job:1"]
    await waiting(locks, "k", 1)
    await app.start_worker()
    assert (first.job_id, await app.result(first)) == ("mine", 1)


@pytest.mark.parametrize("option", ["_defer_by", "_defer_until"])
async def test_a_job_deferred_for_longer_than_unique_for_stays_unique(app, locks, option):
    @app.job(locks.unique(unique_for=0.5))
    async def job():
        return "ran"

    now, delay = datetime.fromtimestamp(clock.time(), UTC), timedelta(seconds=2)
    handle = await app.send(job, **{option: delay if option == "_defer_by" else now + delay})
    await app.start_worker()
    await asyncio.sleep(1)  # twice unique_for
    assert await app.send(job) is None
    assert await app.result(handle) == "ran"


async def test_a_retrys_delay_keeps_the_claim_and_is_not_cut_short(app, locks):
    times = []

    @app.job(locks.unique(unique_for=0.2), blocked_on_k(locks, ordered=True), tries=2)
    async def job():
        times.append(asyncio.get_running_loop().time())
        if app.attempt == 1:
            raise Retry(defer=1.5)

    worker = await app.start_worker()
    handle = await app.send(job)
    await until(lambda: worker.jobs_retried)
    await asyncio.sleep(0.4)  # twice unique_for
    assert await app.send(job) is None
    await app.result(handle)
    assert 1.499 <= times[1] - times[0] < 1.5 + 2 * AT_ONCE


@real_too
@pytest.mark.parametrize("through_dispatcher", [True, False])
@pytest.mark.parametrize("expires", [None, 100, timedelta(days=1, seconds=30)])
async def test_being_blocked_extends_only_the_default_expiry(
    app, locks, events, server, through_dispatcher, expires
):
    @app.job(blocked_on_k(locks))
    async def job():
        pass

    async with locks.lock("k"):
        queue = app.dispatcher if through_dispatcher else app.pool
        handle = await queue.enqueue_job("job", _expires=expires)
        before = server.client.ttl(f"arq:job:{handle.job_id}")
        await app.start_worker()
        await events.wait("deferred")
        gained = server.client.ttl(f"arq:job:{handle.job_id}") - before
    assert gained > 250 if expires is None else gained <= 0
    await app.result(handle)


async def test_a_blocked_job_that_expires_is_passed(app, locks, events, server):
    @app.job(blocked_on_k(locks))
    async def job():
        return "ran"

    await app.start_worker()
    async with locks.lock("k"):
        expiring = await app.send(job, _expires=1)
        await events.wait("deferred")
        following = await app.send(job)
        await until(lambda: not server.client.exists(f"arq:job:{expiring.job_id}"))
    assert await app.result(following) == "ran"
    with pytest.raises(JobExecutionFailed, match="expired"):
        await app.result(expiring)


@real_too
async def test_a_parked_job_that_arq_hides_does_not_stall_the_line(app, locks, events, server):
    @app.job(blocked_on_k(locks))
    async def job():
        return "ran"

    worker = await app.start_worker()
    async with locks.lock("k"):
        hidden = await app.send(job)
        await until(lambda: worker.jobs_retried and not worker.tasks)
        server.client.set(f"arq:in-progress:{hidden.job_id}", 1)  # as a killed worker leaves it
        following = await app.send(job)
        await events.wait("deferred", 2)
    assert await app.result(following) == "ran"
    assert await is_free(locks, "k")


async def test_a_helper_that_is_handed_ctx_is_a_direct_call(make_app, locks):
    app = make_app(middleware=False)

    @locks.without_overlapping()
    async def helper(ctx):
        return "ran"

    async def job(ctx):
        return await helper(ctx)

    await app.start_worker(functions=[job])
    assert await app.result(await app.dispatcher.enqueue_job(job)) == "ran"


async def test_a_helper_in_a_task_of_its_own_is_a_direct_call(app, locks):
    @locks.without_overlapping("{n}")
    async def helper(ctx, n):
        return n

    async def job(ctx):
        return await asyncio.gather(helper(ctx, 1), helper(ctx, 2))

    await app.start_worker(functions=[job])
    assert await app.result(await app.dispatcher.enqueue_job(job)) == [1, 2]


async def test_a_shutdown_during_the_release_keeps_the_result(make_app, make_locks, proxy):
    locks = make_locks(proxy.url)
    app = make_app(locks)

    @app.job(locks.without_overlapping())
    async def job():
        proxy.delay = 0.5
        asyncio.get_running_loop().call_later(0.1, worker.handle_sig, signal.SIGTERM)
        return "ran"

    worker = await app.start_worker()
    assert await app.result(await app.send(job), timeout=5) == "ran"
    proxy.delay = 0
