"""A rolling upgrade: a process on 0.1.0 shares its keys with one on this code."""

import asyncio
import subprocess

import pytest

from aiolocks import LockBusy
from testbed.processes import ROOT, python

from ..helpers import held, take, waiting

RELEASE = "1166f80"
# Heartbeats and leases are far longer than PROMPTLY, so only a wake-up can be in time.
TTL, PROMPTLY = 120, 5

# It obeys each line of a list, and says when it has.
OLD_PROCESS = """if True:
    import asyncio, sys, aiolocks, redis.asyncio
    url, limit, ttl = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    locks = aiolocks.Locks(url, ttl=ttl)
    async def main():
        print("running", aiolocks.__file__)
        orders = redis.asyncio.from_url(url, decode_responses=True, socket_timeout=None)
        while True:
            number, order = (await orders.blpop("orders"))[1].split()
            if order == "release":
                outcome = await lease.release()
            else:
                try:
                    wait = 0 if order == "try" else ttl
                    lease = await locks.acquire("k", ttl=ttl, limit=limit, wait=wait)
                    outcome = lease.fence
                except aiolocks.LockBusy:
                    outcome = "busy"
            print(outcome, f"<{number}>")
    asyncio.run(main())"""


class OldProcess:
    def __init__(self, process, server):
        self.process, self.server, self.sent = process, server, 0

    async def do(self, order):
        self.sent = number = self.sent + 1
        self.server.client.rpush("orders", f"{number} {order}")
        await self.process.says(f"<{number}>")
        return self.process.output.partition(f"<{number}>")[0].split()[-1]


@pytest.fixture(params=[1, 3], ids=["plain", "limit"])
def limit(request):
    return request.param


@pytest.fixture
async def old(server, spawn, tmp_path, limit):
    archive = subprocess.run(["git", "archive", RELEASE, "aiolocks"], cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, f"this test needs the git history: {archive.stderr.decode()}"
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tmp_path, check=True)
    where = {"cwd": tmp_path, "env": {"PYTHONPATH": str(tmp_path)}}
    process = spawn(python(OLD_PROCESS, server.url, limit, TTL, **where))
    await process.says(f"running {tmp_path}")
    return OldProcess(process, server)


async def test_old_and_new_exclude_each_other_and_hand_over_both_ways(old, locks, limit):
    def acquire():
        return locks.acquire("k", ttl=TTL, limit=limit, wait=TTL)

    others = [await asyncio.create_task(acquire()) for _ in range(limit - 1)]
    fences = [int(await old.do("try"))]
    for _ in range(2):
        with pytest.raises(LockBusy):
            await asyncio.create_task(take(locks, "k", limit=limit, wait=0))
        new_waiter = asyncio.create_task(acquire())
        await waiting(locks, "k", 1)
        assert await old.do("release") == "True"
        lease = await asyncio.wait_for(new_waiter, PROMPTLY)

        assert await old.do("try") == "busy"
        old_waiter = asyncio.create_task(old.do("wait"))
        await waiting(locks, "k", 1)
        assert await lease.release()
        fences += [lease.fence, int(await asyncio.wait_for(old_waiter, PROMPTLY))]
        assert len(await held(locks, "k")) == limit

    assert fences == sorted(set(fences))
    assert await old.do("release") == "True"
    for lease in others:
        assert await lease.release()
