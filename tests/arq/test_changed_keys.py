"""ARQ retries a job from its stored payload, which has to know of every claim that was taken."""

import asyncio

from arq.worker import Retry

from ..helpers import names, virtual

pytestmark = virtual


async def test_a_retry_frees_the_claim_that_a_worker_with_another_key_took(make_app, locks):
    old, new, tries = make_app(), make_app(), asyncio.Queue()

    def define(app, key):
        async def job():
            if app is old:
                tries.put_nowait(await names(locks, "unique:*"))
                raise Retry(defer=0.5)

        return app.job(locks.unique(key), tries=100)(job)

    define(old, "old")
    handle = await new.send(define(new, "new"))
    await old.start_worker()
    assert await tries.get() == ["unique:job:new", "unique:job:old"]
    await old.stop_workers()
    await new.start_worker()
    await new.result(handle)
    assert await names(locks) == []
