import asyncio
import time

import pytest

from aiolocks import JobSkipped, Locks
from testbed.processes import until

from ..helpers import AT_ONCE, Overlaps, names, real_too, virtual

pytestmark = virtual


async def outcomes(app, handles):
    found = await asyncio.gather(*map(app.result, handles), return_exceptions=True)
    return [None if isinstance(each, JobSkipped) else each for each in found]


async def test_fifty_edits_give_one_run_of_the_last(app, locks, events, caplog, errors):
    @app.job(locks.debounced("{doc}", quiet=1, max_delay=60))
    async def reindex(doc: int, version: int):
        return version, time.monotonic()

    await app.start_worker()
    handles = []
    for version in range(50):
        sent = time.monotonic()
        handles.append(await app.send(reindex, 1, version))
    assert await names(locks) == ["debounce:reindex:1"]
    *earlier, (version, ran) = await outcomes(app, handles)
    assert earlier == [None] * 49 and version == 49 and 0.999 <= ran - sent < 1 + AT_ONCE
    assert {event.reason for event in events.named("skipped")} == {"superseded"}
    assert {event.reason for event in events.named("deferred")} == {"debounced"}
    assert len(events.named("skipped")) == 49 and "WARNING" not in caplog.text and not errors()


async def test_a_steady_stream_runs_again_and_again_and_never_backwards(app, locks):
    runs, handles, version = [], [], 0

    @app.job(locks.debounced("k", quiet=0.3, max_delay=0.4))
    async def job(version: int):
        runs.append(version)

    await app.start_worker()
    while len(runs) < 4:
        handles.append(await app.send(job, version := version + 1))
        await asyncio.sleep(0.005)
    await outcomes(app, handles)
    assert runs == sorted(set(runs)) and runs[-1] == version and len(runs) < version / 3


@real_too
@pytest.mark.parametrize("slots", [1, 10])
async def test_dispatches_during_a_run_give_exactly_one_more(make_app, locks, slots):
    app, finish, runs, overlaps = make_app(slots=slots), asyncio.Event(), [], Overlaps()

    @app.job(locks.debounced("k", quiet=0))
    async def job(n: int):
        async with overlaps.inside():
            runs.append(n)
            await finish.wait()
        return n

    await app.start_worker()
    handles = [await app.send(job, 0)]
    await until(lambda: runs)
    handles += [await app.send(job, n) for n in range(1, 8)]
    finish.set()
    assert await outcomes(app, handles) == [0, *[None] * 6, 7]
    assert (runs, overlaps.most[None]) == ([0, 7], 1)


@real_too
async def test_a_send_that_fails_supersedes_nothing(app, locks):
    @app.job(locks.debounced("k", quiet=0.05))
    async def job(n: int):
        return n

    async def fail(send):
        raise OSError("the broker is down")

    first = await app.send(job, 1)
    app.intercept_sends(fail)
    with pytest.raises(Exception, match=r"broker|Cannot send"):
        await app.send(job, 2)
    await app.start_worker()
    assert await app.result(first) == 1


async def test_a_job_that_redis_has_forgotten_runs_unless_a_later_one_is_known(app, locks, server):
    @app.job(locks.debounced("{key}", quiet=0.05))
    async def job(key: str, n: int):
        return n

    handles = [await app.send(job, "alone", 1), await app.send(job, "followed", 1)]
    await names(locks)
    server.client.delete(*server.client.keys("*debounce*"))
    handles.append(await app.send(job, "followed", 2))
    await app.start_worker()
    assert await outcomes(app, handles) == [1, None, 2]


@real_too
async def test_a_retry_is_superseded_by_a_later_dispatch(app, locks):
    runs = []

    @app.job(locks.debounced("k", quiet=0), tries=3)
    async def job(n: int):
        runs.append(n)
        if n == 1:
            await app.send(job, 2)
            raise app.retry()

    await app.start_worker()
    assert await outcomes(app, [await app.send(job, 1)]) == [None]
    await until(lambda: runs == [1, 2])


async def test_with_no_key_the_arguments_are_it_and_a_direct_call_ignores_it(app, locks, caplog):
    @app.job(locks.debounced(quiet=0.2))
    async def job(n: int):
        return n

    assert await app.call(job, 5) == 5
    handles = [await app.send_around(job, n) for n in (1, 2, 1)]
    await app.start_worker()
    assert sorted(await outcomes(app, handles), key=str) == [1, 2, None]


def test_bad_options_name_their_cause():
    locks = Locks("redis://127.0.0.1:1")
    with pytest.raises(ValueError, match="max_delay must not be below quiet"):
        locks.debounced(quiet=2, max_delay=1)
    with pytest.raises(TypeError, match="unique already"):
        locks.debounced(quiet=1)(locks.unique()(lambda: None))
