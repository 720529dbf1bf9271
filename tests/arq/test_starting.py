"""Jobs that are started between ARQ's polls, by a script of ours."""

import asyncio

import pytest

from testbed.processes import until

from .test_settings import blocked_on_k

ONE_POLL = {"poll_delay": 600}


def is_idle(worker):
    return worker.job_counter == 0 and worker.sem._value == worker.max_jobs + 1


@pytest.mark.parametrize("reply", ["arrives", "is lost"])
async def test_a_called_job_is_started_as_arq_would(make_app, locks, events, server, proxy, reply):
    app, seen = make_app(url=proxy.url), []

    @app.job(blocked_on_k(locks))
    async def job():
        marker_lasts = server.client.ttl(f"arq:in-progress:{app.job_id}")
        seen.append((marker_lasts, worker.job_counter, app.job_id in worker.tasks))

    async with locks.lock("k"):
        handle = await app.send(job)
        worker = await app.start_worker(**ONE_POLL)
        await events.wait("deferred")
        await until(lambda: is_idle(worker))
        if reply == "is lost":
            proxy.drop_reply_to("\r\nwake\r\n")
    await app.result(handle)
    assert seen == [(pytest.approx(worker.in_progress_timeout_s, abs=20), 1, True)]
    assert proxy.replies_dropped == (reply == "is lost")
    await until(lambda: is_idle(worker))


@pytest.mark.parametrize("reply", ["arrives", "is lost"])
async def test_jobs_behind_blocked_ones_start_once_with_no_poll(
    make_app, locks, server, proxy, reply
):
    app, runs = make_app(url=proxy.url, slots=4), []
    finish = asyncio.Event()

    @app.job(blocked_on_k(locks))
    async def blocked():
        pass

    @app.job()
    async def free(n):
        runs.append((n, app.attempt))
        await finish.wait()

    async with locks.lock("k"):
        handles = [await app.send(blocked, _defer_by=-10) for _ in range(30)]
        handles += [await app.send(free, n) for n in range(3)]
        if reply == "is lost":
            proxy.drop_reply_to("\r\nmark_due\r\n")
        worker = await app.start_worker(queue_read_limit=4, **ONE_POLL)
        await until(lambda: len(runs) == 3)
        assert worker.job_counter <= 4
        finish.set()
    for handle in handles:
        await app.result(handle)
    assert sorted(runs) == [(n, 1) for n in range(3)]
    assert proxy.replies_dropped == (reply == "is lost")
    await until(lambda: is_idle(worker) and not server.client.keys("arq:in-progress:*"))
