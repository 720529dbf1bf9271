"""Every command, on a rate and on a debounced key."""

import asyncio
import json

import pytest

from aiolocks import JobSkipped
from testbed.processes import until

from ..helpers import held

RATE = "rate:call:api"


@pytest.fixture
async def blocked(app, locks):
    """The handles of two jobs that wait for a rate, which a third has used up."""

    @app.job(locks.rate_limited("api", limit=3, per=600, cost=lambda cost: cost, backoff=600))
    async def call(cost: int):
        return cost

    async def parked():
        return sum(each.parked for each in await locks.backlog()) == 2

    await app.start_worker()
    await app.result(await app.send(call, 3))
    handles = [await app.send(call, 1), await app.send(call, 2)]
    await until(parked)
    yield handles
    await locks.force_release(RATE)


async def test_list_show_and_release(cli, app, locks, blocked):
    row = (await cli("list"))[1].splitlines()[1]
    assert row.startswith(RATE) and "3/3 per 600s" in row and row.endswith(" 2")
    await locks.pause("call:api", 300)
    (found,) = json.loads((await cli("list", "rate:*", "--json"))[1])
    assert found["windows"] == [{"per": 600, "limit": 3, "used": 3}]
    assert 0 < found["paused_for"] <= 300
    _, shown = await cli("show", RATE)
    assert shown.startswith(f"{RATE}: 3/3 per 600s, paused for ")
    assert all(app.id_of(handle) in shown for handle in blocked)
    status, said = await cli("release", RATE)
    assert status == 0 and said.startswith(f"reset {RATE}, which was at 3/3")
    assert await asyncio.gather(*map(app.result, blocked)) == [1, 2]


async def test_watch_queues_and_drop(cli, start, app, blocked):
    watch = start("watch")
    await watch.says("3/3 per 600s")
    assert "2 waiting on 1 keys" in watch.output and RATE in watch.output
    (queue,) = json.loads((await cli("queues", "--json"))[1])
    assert (queue["parked"], queue["served"]) == (2, True)
    assert "2 dropped" in (await cli("drop", RATE))[1]
    for handle in blocked:
        with pytest.raises(JobSkipped, match="dropped"):
            await app.result(handle)


async def test_a_line_stands_still_only_once_its_rate_has_room(cli, app, locks, blocked):
    async def standstill():
        return json.loads((await cli("show", "--json", RATE))[1])["standstill"]

    async def waited_past_a_turn():
        return (await locks.backlog())[0].oldest > 2.5

    await until(waited_past_a_turn, every=0.1)
    assert await standstill() is None and (await cli("doctor"))[0] == 0
    await app.stop_workers()
    await locks.force_release(RATE)
    assert (await until(standstill))["reason"] == "no_worker"
    status, said = await cli("doctor")
    assert status == 1 and f"aiolocks drop {RATE}" in said
    await app.start_worker()
    await asyncio.gather(*map(app.result, blocked))


async def test_a_debounced_job_that_waits_for_a_run_is_shown_and_can_be_dropped(
    cli, app, locks, events
):
    name, may_end = "debounce:reindex:7", asyncio.Event()

    @app.job(locks.debounced("{n}", quiet=0, backoff=600))
    async def reindex(n: int):
        await may_end.wait()

    await app.start_worker()
    running = await app.send(reindex, 7)
    await held(locks, name)
    later = await app.send(reindex, 7)
    await events.wait("deferred")
    (found,) = json.loads((await cli("list", "--json"))[1])
    assert (found["key"], found["holders"][0]["job_id"]) == (name, app.id_of(running))
    assert app.id_of(later) in (await cli("show", name))[1]
    assert "1 dropped" in (await cli("drop", name))[1]
    may_end.set()
    await app.result(running)
    with pytest.raises(JobSkipped, match="dropped"):
        await app.result(later)
