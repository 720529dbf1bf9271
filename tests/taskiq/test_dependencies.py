"""The lock has to cover whatever commits the task's work."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated

import pytest
from taskiq import Context, TaskiqDepends, TaskiqMiddleware

from aiolocks import LockLost, current_lease
from testbed.processes import until

from ..helpers import is_free, names


class Account:
    """Reads when it opens and writes when it closes, as a database session does."""

    def __init__(self, store):
        self.store, self.balance = store, store["balance"]

    async def commit(self):
        await asyncio.sleep(0.005)
        self.store["balance"] = self.balance


@pytest.fixture
def store():
    return {"balance": 0, "opened": 0}


@pytest.fixture
def open_account(store):
    async def open_account():
        store["opened"] += 1
        yield (account := Account(store))
        await account.commit()

    return open_account


async def twelve(app, task):
    handles = [await task.kiq(1) for _ in range(12)]
    await app.start_worker()
    await asyncio.gather(*map(app.result, handles))


async def test_a_commit_in_a_dependency(app, locks, store, open_account, events):
    @app.job(locks.without_overlapping("{n}"))
    async def add(n: int, account: Annotated[Account, TaskiqDepends(open_account)]):
        account.balance += 1

    await twelve(app, add)
    assert store == {"balance": 12, "opened": 12}  # a blocked delivery opens nothing
    assert events.named("deferred")


@pytest.mark.parametrize("inject_on_top", [True, False])
async def test_a_commit_in_a_dishka_provider(app, locks, store, inject_on_top):
    dishka = pytest.importorskip("dishka")
    from dishka.integrations.taskiq import FromDishka, inject, setup_dishka

    class Provider(dishka.Provider):
        @dishka.provide(scope=dishka.Scope.REQUEST)
        async def account(self) -> AsyncIterator[Account]:
            yield (account := Account(store))
            await account.commit()

    setup_dishka(dishka.make_async_container(Provider()), app.broker)
    app.broker.middlewares.insert(1, app.broker.middlewares.pop())  # as if it was set up first
    decorators = [inject(patch_module=True), locks.without_overlapping("{n}")]

    @app.job(*(decorators if inject_on_top else decorators[::-1]))
    async def add(n: int, account: FromDishka[Account]):
        account.balance += 1

    await twelve(app, add)
    assert store["balance"] == 12


async def test_a_commit_in_a_fastapi_dependency(app, locks, store, open_account):
    taskiq_fastapi = pytest.importorskip("taskiq_fastapi")
    from fastapi import Depends, FastAPI, Request

    taskiq_fastapi.init(app.broker, api := FastAPI())

    @app.job(locks.without_overlapping("{n}"))
    async def add(n: int, request: Request = TaskiqDepends(), account=Depends(open_account)):
        assert request.app is api
        account.balance += 1

    await twelve(app, add)
    assert store["balance"] == 12


async def test_dependencies_are_no_part_of_a_key(app, locks, events):
    @app.job(locks.unique())
    async def job(n: int, context: Context = TaskiqDepends()):
        pass

    with pytest.raises(ValueError, match="'context'"):
        locks.without_overlapping("{context}")(job.original_func)
    handle, _ = await job.kiq(1), await job.kiq(n=1)
    assert events.named("skipped")
    await app.start_worker()
    await app.result(handle)


async def test_a_loss_cancels_the_body_but_never_the_teardown(app, locks):
    steps = []

    async def resource():
        try:
            yield current_lease().key
        finally:
            await asyncio.sleep(0.2)  # max_hold passes during the second of these
            steps.append("closed")

    @app.job(locks.without_overlapping("k", shared=True, max_hold=0.1))
    async def job(seconds: float, key: str = TaskiqDepends(resource)):
        await asyncio.sleep(seconds)
        return key

    await app.start_worker()
    with pytest.raises(LockLost):
        await app.result(await job.kiq(60))
    assert await app.result(await job.kiq(0)) == "k"
    assert steps == ["closed"] * 2


@pytest.mark.parametrize("where", ["teardown", "pre_execute", "post_execute"])
async def test_an_error_outside_the_body_strands_nothing(app, locks, caplog, where):
    class Failing(TaskiqMiddleware):
        def pre_execute(self, message):
            fail("pre_execute")
            return message

        def post_execute(self, message, result):
            fail("post_execute")

    def fail(here):
        if here == where:
            failed.append(asyncio.current_task())
            raise KeyError

    def resource():
        yield
        fail("teardown")

    failed = []
    app.broker.add_middlewares(Failing())

    @app.job(locks.unique(), locks.without_overlapping("k", shared=True))
    async def job(_=TaskiqDepends(resource)):
        pass

    await job.kiq()
    await app.start_worker()
    await until(lambda: failed and failed[0].done())
    assert isinstance(failed[0].exception(), KeyError)
    await until(lambda: is_free(locks, "k"), timeout=5)
    assert await names(locks) == []
