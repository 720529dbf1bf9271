"""Every command, on a rate and on a debounced key."""

import asyncio
import json

import pytest

from aiolocks import JobSkipped
from testbed.processes import until
from testbed.scale import Crowd

from ..helpers import held, real, real_too, virtual

pytestmark = virtual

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


@real_too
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


@real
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


@real
async def test_the_commands_agree_on_a_job_that_waits_for_quiet(
    cli, start, app, locks, events, server
):
    name, why = "debounce:reindex:7", "1 debounced job stands in no line"

    @app.job(locks.debounced("{n}", quiet=600, max_delay=600))
    async def reindex(n: int):
        pytest.fail("ran before its key was quiet")

    await app.start_worker()
    await app.send(reindex, 7)
    await events.wait("deferred")
    _, shown = await cli("show", name)
    assert "1 waiting" in shown and why in shown and "1 more" not in shown
    found = json.loads((await cli("show", "--json", name))[1])
    assert (found["waiting"], found["line"], found["out_of_line"]) == (1, [], 1)
    for command in ("drop", "skip", "release"):
        status, said = await cli(command, name)
        assert status == 1 and why in said
        assert "aiolocks skip" not in said and "no job waits" not in said
    await start("watch").says(name)
    await app.stop_workers()
    server.client.flushall()


async def test_drop_says_which_debounced_jobs_it_has_left(cli, locks, server):
    crowd = Crowd(locks, "debounce:reindex:7")
    await crowd.enter(600)
    await crowd.park(0)
    for dispatch in ("running", "job0", "sent", "sent too"):
        await crowd.store.announce_debounce(crowd.shard, crowd.key, dispatch)
    _, shown = await cli("show", crowd.key)
    assert "3 waiting" in shown and "job0" in shown and "2 debounced jobs stand in no" in shown
    status, said = await cli("drop", crowd.key)
    assert status == 0 and "1 dropped" in said and "2 debounced jobs stand in no" in said
    server.client.flushall()


@real
async def test_with_nothing_to_show_list_and_watch_name_rates_too(cli, start):
    assert "no lock, claim or rate matches" in (await cli("list"))[1]
    await start("watch").says("Nobody is waiting for a lock, a rate or a debounce.")
