"""Stock workers that are stopped or killed while their keys are busy."""

import pytest

from testbed import restarts
from testbed.apps import environment, stock_workers
from testbed.processes import until
from testbed.servers import leftovers


async def test_rolling_restarts_jam_no_key(framework, server):
    """A jam lasts minutes, far longer than the run waits for its jobs."""
    size = {"jobs": 300, "keys": 10, "seconds": 0.1, "restarts": 3}
    disordered, _, restarted = await restarts.run(framework, server, **size)
    assert restarted >= 2 and not disordered


async def test_ordered_lines_go_on_behind_a_killed_arq_worker(framework, server, spawn):
    if framework != "arq":
        pytest.skip("Taskiq's brokers have no such markers")
    env = environment(framework, server.url, ttl=1.5)
    app = restarts.build(env)
    for n in range(200):
        await app.send(app.jobs[True], n % 10, n, 0.05)
    (victim,) = map(spawn, await stock_workers(1, restarts.MODULE, env))
    await until(lambda: server.client.llen("done") > 20)
    victim.kill()
    assert server.client.keys("arq:in-progress:*")
    spawn(*await stock_workers(1, restarts.MODULE, env))

    def done():
        return [tuple(map(int, each.split()[:2])) for each in server.client.lrange("done", 0, -1)]

    await until(lambda: len(set(done())) == 200, timeout=30)  # the markers would last 310 s
    for key in range(10):
        ran = [n for each, n in done() if each == key]
        assert ran == sorted(ran)
    await until(lambda: not leftovers(server))
    await app.close()
    await app.locks.aclose()
