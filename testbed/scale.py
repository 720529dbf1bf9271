"""Loads of great size, driven through the store so that no worker is needed."""

import asyncio

from .processes import until


class Crowd:
    """Callers of one store that never renew, so that they can all lapse together."""

    def __init__(self, locks, key):
        self.store, self.key = locks._space.loop_state().store, key
        self.shard = self.store.layout.shard(key)

    async def enter(self, ttl, job=None, limit=1):
        token = self.store.new_token()
        return token, await self.store.enter(self.shard, self.key, token, ttl, limit, ttl, "", job)

    async def park(self, n, body=lambda job_id, ticket: b"x" * 200):
        job = {"id": f"job{n}", "name": "job", "job_id": f"job{n}", "queue": "queue"}
        token, busy = await self.enter(60, job)
        message = (job["id"], 3600, body(job["id"], busy.ticket))
        assert await self.store.park(self.shard, self.key, token, job, *message)

    async def reserve(self, n):
        """The place of an ordered job that has not come to a worker."""
        job = {"id": f"{self.key}{n}", "name": "job", "job_id": f"job{n}", "queue": "queue"}
        await self.store.reserve(self.shard, self.key, job, 3600)

    async def run(self, n):
        job = {"id": f"job{n}", "name": "job", "job_id": f"job{n}", "queue": "queue"}
        token, fence = await self.enter(60, job)
        assert type(fence) is int
        self.store.forget(self.shard, job["id"])
        await self.store.release(self.shard, self.key, token, job["id"])


async def in_waves(work, count):
    results = []
    for start in range(0, count, 2500):
        results += await asyncio.gather(*map(work, range(start, min(start + 2500, count))))
    return results


async def parked_jobs(locks, count):
    crowd, lease = Crowd(locks, "hot"), await locks.acquire("hot", ttl=600)
    await in_waves(crowd.park, count)
    assert (await locks.inspect("hot")).waiting == count
    await lease.release()
    for n in range(100):
        await crowd.run(n)
    await in_waves(lambda n: crowd.store.forget(crowd.shard, f"job{count - 1 - n}"), count)


async def held_locks(locks, count):
    release, holding = asyncio.Event(), []

    async def hold(n):
        async with locks.lock(f"key:{n}", ttl=30 if count > 10_000 else 12) as lease:
            holding.append(lease)
            await release.wait()

    async with asyncio.TaskGroup() as tasks:
        for n in range(count):
            tasks.create_task(hold(n))
        await until(lambda: len(holding) == count, 60)
        expires = holding[-1]._hold.expires
        await until(lambda: holding[-1]._hold.expires > expires, 60)  # all have been renewed
        release.set()


async def dead_waiters(locks, count):
    crowd, lease = Crowd(locks, "hot"), await locks.acquire("hot", ttl=600)
    await in_waves(lambda n: crowd.enter(1), count)
    await lease.release()
    async with locks.lock("hot"):
        assert (await locks.inspect("hot")).waiting == 0


async def lapsing_leases(locks, count):
    """Thousands of contended keys, and a full semaphore, whose holders all die."""

    async def contend(n):
        await Crowd(locks, f"key:{n}").enter(1)
        async with locks.lock(f"key:{n}"):
            pass

    async def queue_up(n):
        async with locks.lock("pool", limit=1000):
            pass

    await asyncio.gather(*map(contend, range(count // 10)))
    await in_waves(lambda n: Crowd(locks, "pool").enter(1, limit=1000), 1000)
    await in_waves(queue_up, 1000)


LOADS = {each.__name__: each for each in (parked_jobs, held_locks, dead_waiters, lapsing_leases)}
