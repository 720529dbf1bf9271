"""hold_dispatches, around real transactions."""

import asyncio

import pytest
from sqlalchemy import text
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from aiolocks import JobSkipped
from testbed.processes import until

from ..helpers import cancel, names


@pytest.fixture
async def engine(tmp_path):
    engine = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/db")
    async with engine.begin() as connection:
        await connection.execute(text("create table users (id integer primary key)"))
        await connection.execute(
            text("create table orders (user references users deferrable initially deferred)")
        )
    yield engine
    await engine.dispose()


@pytest.fixture
def runs():
    return []


@pytest.fixture
def job(app, locks, runs):
    @app.job(locks.unique("{n}"))
    async def job(n: int, extra=None):
        runs.append(n)
        return extra

    return job


async def test_the_job_sees_what_was_committed(app, locks, engine):
    @app.job(locks.unique())
    async def count():
        async with engine.connect() as connection:
            return await connection.scalar(text("select count(*) from users"))

    await app.start_worker()
    async with AsyncSession(engine) as session, locks.hold_dispatches(), session.begin():
        handle = await app.send(count)
        assert await names(locks) == []
        await session.execute(text("insert into users values (1)"))
    assert await app.result(handle) == 1


async def test_a_commit_that_fails_suppresses_no_real_dispatch(app, locks, engine, job, runs):
    await app.start_worker()
    with pytest.raises(IntegrityError):
        async with AsyncSession(engine) as session, locks.hold_dispatches(), session.begin():
            await session.execute(text("pragma foreign_keys = on"))
            await session.execute(text("insert into orders values (404)"))
            await app.send(job, 1, "rolled back")
            runs.append("reached the commit")
    assert await app.result(await app.send(job, 1, "real")) == "real"
    assert runs == ["reached the commit", 1]


async def test_an_exception_drops_only_its_own_blocks_jobs(app, locks, job):
    async with locks.hold_dispatches():
        await app.send(job, 1)
        with pytest.raises(KeyError):
            async with locks.hold_dispatches():
                await app.send(job, 2)
                raise KeyError
        async with locks.hold_dispatches():
            await app.send(job, 3)
        assert await names(locks) == []
    assert await names(locks) == ["unique:job:1", "unique:job:3"]
    await app.start_worker()
    await until(lambda: _none(locks))


async def _none(locks):
    return not await names(locks)


async def test_jobs_without_rules_are_held_too(app, locks, server):
    @app.job()
    async def plain():
        return "ran"

    async with locks.hold_dispatches():
        handle = await app.send(plain)
        assert server.client.keys() == []
    await app.start_worker()
    assert await app.result(handle) == "ran"


async def test_a_duplicates_handle_raises_and_arguments_are_as_sent(app, locks, job):
    extra = ["as sent"]
    async with locks.hold_dispatches():
        first, second = await app.send(job, 1, extra), await app.send(job, 1)
        extra.clear()
    await app.start_worker()
    assert await app.result(first) == ["as sent"]
    with pytest.raises(JobSkipped):
        await app.result(second)


async def test_every_send_is_tried_and_failures_come_together(app, locks, job):
    outcomes = [OSError("first"), None, OSError("third")]

    async def instead(send):
        if error := outcomes.pop(0):
            raise error
        return await send()

    app.intercept_sends(instead)
    with pytest.raises(ExceptionGroup) as caught:
        async with locks.hold_dispatches():
            handles = [await app.send(job, n, n) for n in range(3)]
    assert [str(error) for error in caught.value.exceptions] == ["first", "third"]
    await app.start_worker()
    assert await app.result(handles[1]) == 1


async def test_a_task_that_outlives_the_block_sends_normally(app, locks, job):
    ended = asyncio.Event()

    async def later():
        await ended.wait()
        return await app.send(job, 1, "sent")

    with pytest.raises(KeyError):
        async with locks.hold_dispatches():
            task = asyncio.create_task(later())
            raise KeyError
    ended.set()
    await app.start_worker()
    assert await app.result(await task) == "sent"


async def test_a_cancellation_after_the_commit_loses_no_job(app, locks, job, runs):
    async def request():
        async with locks.hold_dispatches():
            for n in range(3):
                await app.send(job, n)

    async def instead(send):
        task.cancel()
        return await send()

    app.intercept_sends(instead)
    task = asyncio.create_task(request())
    await asyncio.wait([task])
    await cancel(task)
    await app.start_worker()
    await until(lambda: len(runs) == 3)
