"""What looking at a great many keys costs the server, counted and not timed."""

import asyncio
import json

import pytest

from testbed.scale import Crowd, in_waves

from ..helpers import own_server

pytestmark = own_server()


@pytest.fixture(autouse=True)
async def tidy(locks, server):
    yield
    server.client.flushall()


def calls_of(server, command):
    return server.client.info("commandstats")[f"cmdstat_{command}"]["calls"]


async def park(locks, key, count):
    crowd = Crowd(locks, key)
    await crowd.enter(600)
    await in_waves(lambda n: crowd.park(f"{key}:{n}"), count)


async def test_the_backlog_of_many_lines_takes_few_calls(locks, server):
    lengths = [1200, 500, *range(1, 30), *[1] * 400]
    await asyncio.gather(*(park(locks, f"key:{n}", count) for n, count in enumerate(lengths)))
    # Without their messages, only the lines can say how many there are.
    server.client.delete(*server.client.keys("*:calls:*"))
    server.do("CONFIG", "RESETSTAT")
    (found,) = await locks.backlog()
    assert found.parked == sum(lengths) and calls_of(server, "evalsha") < 50


async def test_the_doctor_explains_many_standstills_in_few_calls(cli, locks, server):
    async def send_jobs_that_never_come(n):
        crowd = Crowd(locks, f"key:{n}")
        for name in map(str, range(n % 20 + 1)):
            job = {"id": name, "name": "job", "job_id": name, "queue": "q", "order_timeout": 60_000}
            crowd.store.reserve(crowd.shard, crowd.key, job, 600)
            await crowd.store.expect(crowd.shard, crowd.key, name, 0)

    await in_waves(send_jobs_that_never_come, 400)
    server.do("CONFIG", "RESETSTAT")
    findings = json.loads((await cli("doctor", "--json"))[1])
    texts = {each["command"].split()[-1]: each["text"] for each in findings if each["command"]}
    assert all(f"goes for {n % 20 + 1} in this line" in texts[f"key:{n}"] for n in range(400))
    assert calls_of(server, "evalsha") < 100
    assert server.client.info()["total_connections_received"] < 30


async def test_the_backlog_scans_the_database_twice_and_is_not_misled_by_names(cli, locks, server):
    for key in ("waiters:a", "rate:waiters:b", "calls:c", "rate:calls:d"):
        await park(locks, key, 1)
    server.do("CONFIG", "RESETSTAT")
    assert [(each.queue, each.parked) for each in await locks.backlog()] == [("queue", 4)]
    assert calls_of(server, "scan") == 2  # a database this small is one page
    server.do("CONFIG", "RESETSTAT")
    assert "4 wait for the queue queue" in (await cli("doctor"))[1]
    assert calls_of(server, "scan") == 2
