"""What looking at a great many keys costs the server, counted and not timed."""

import asyncio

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
