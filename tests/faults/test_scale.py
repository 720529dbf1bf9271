"""100,000 of everything. Work is counted in Redis commands, which a busy machine cannot blur.

The benchmark runs the same loads and times them.
"""

import pytest

from aiolocks.store import script
from testbed.scale import LOADS, Crowd, in_waves

from ..helpers import own_server

COUNTING = b"""
local real, commands = redis, 0
local function counted(...) commands = commands + 1 return real.call(...) end
local redis = { call = counted, pcall = real.pcall, sha1hex = real.sha1hex }
local reply = (function() %b end)()
real.call('ZADD', 'commands', 'GT', commands, 'most')
return reply
"""


@pytest.fixture
def most_commands(server, monkeypatch):
    """The most that one script call has run since this was last asked."""
    source = COUNTING % script.source()
    monkeypatch.setattr(script, "source", lambda: source)
    monkeypatch.setattr(script, "digest", script.digest.__wrapped__)
    return lambda: server.client.zpopmax("commands")[0][1]


@own_server()
@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize("count", [5_000, pytest.param(100_000, marks=pytest.mark.services)])
async def test_no_call_does_more_than_a_bounded_amount_of_work(most_commands, locks, load, count):
    await LOADS[load](locks, count)
    assert most_commands() <= 1200


@own_server()
async def test_the_cost_of_a_job_does_not_grow_with_the_line(most_commands, locks, server):
    costs = []
    for length in (10, 5000):
        server.client.flushall()
        crowd, lease = Crowd(locks, "hot"), await locks.acquire("hot", ttl=600)
        await in_waves(crowd.park, length)
        await lease.release()
        await crowd.run(0)
        most_commands()
        await crowd.run(1)
        await crowd.park(length)
        costs.append(most_commands())
    server.client.flushall()
    assert costs[1] <= costs[0] + 10  # a few come and go with the time that a hold took
