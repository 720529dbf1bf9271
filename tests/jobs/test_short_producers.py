"""A producer that is gone as soon as its dispatch has returned."""

import pytest

from aiolocks.jobs.dispatch import SEND_GRACE
from testbed.apps import environment
from testbed.processes import python

from ..helpers import names

PRODUCER = """if True:
    import asyncio, os, sys
    from testbed.apps import from_environment
    app, ending = from_environment(), sys.argv[1]
    @app.job(app.locks.unique("k", shared=True))
    async def job():
        pass
    async def fail(send):
        raise OSError
    async def main():
        if ending == "fails":
            app.intercept_sends(fail)
        try:
            await app.send(job)
        finally:
            if ending in ("os._exit", "fails"):
                print("done", flush=True)
                os._exit(0)
    if ending == "run_until_complete":
        asyncio.new_event_loop().run_until_complete(main())
    else:
        asyncio.run(main())
    print("done")"""


@pytest.fixture
def produce(framework, server, spawn):
    async def produce(ending):
        process = spawn(python(PRODUCER, ending, env=environment(framework, server.url)))
        await process.says("done")
        assert await process.exited() == 0
        return process.output

    return produce


@pytest.mark.parametrize("ending", ["asyncio.run", "run_until_complete", "os._exit"])
async def test_its_claim_is_confirmed(app, locks, events, server, produce, ending):
    @app.job(locks.unique("k", shared=True))
    async def job():
        pass

    output = await produce(ending)
    await app.send(job)
    (skipped,) = events.named("skipped")
    (claim,) = server.client.keys("*:claim:*")
    assert server.client.ttl(claim) > SEND_GRACE
    assert "destroyed" not in output
    await locks.force_release(skipped.key)


async def test_a_failed_send_has_freed_its_claim_before_it_raises(locks, produce):
    await produce("fails")
    assert await names(locks) == []
