"""Each test executes a snippet of docs/recipes.md, and checks what the page says of it."""

import asyncio

import pytest
from redis.asyncio import Redis

from aiolocks import LockReentry
from testbed.processes import ROOT, until

from ..helpers import cancel, real, virtual, waiting

pytestmark = virtual


def recipe(heading, locks):
    section = (ROOT / "docs/recipes.md").read_text().split(f"## {heading}\n")[1]
    names = {"__name__": __name__, "locks": locks}
    exec(section.split("```python\n")[1].split("```")[0], names)
    return names


async def test_readers_share_and_a_writer_is_alone_and_not_passed(locks):
    names, inside, seen = recipe("A read/write lock", locks), set(), []
    may_leave = asyncio.Event()

    async def visit(how, who):
        async with names[how]("doc"):
            inside.add(who)
            await may_leave.wait()
            await locks.inspect("doc")  # time for another to get in
            seen.append((who, set(inside)))
            inside.remove(who)

    tasks = [asyncio.create_task(visit("reading", n)) for n in range(3)]
    await until(lambda: len(inside) == 3)
    for place, (how, who) in enumerate([("writing", "writer"), ("reading", "late")], 1):
        tasks.append(asyncio.create_task(visit(how, who)))
        await waiting(locks, "doc", place)
    may_leave.set()
    await asyncio.gather(*tasks)
    assert seen[3:] == [("writer", {"writer"}), ("late", {"late"})]
    with pytest.raises(LockReentry):
        async with names["reading"]("doc"), names["writing"]("doc"):
            pass


async def test_a_singleton_fails_over_and_the_loser_stands_by(make_locks, proxy, locks):
    working, history = set(), []

    def start(who, locks):
        async def work():
            working.add(who)
            history.append(set(working))
            try:
                await asyncio.Event().wait()
            finally:
                working.remove(who)

        run_singleton = recipe("A singleton that fails over", locks)["run_singleton"]
        return asyncio.create_task(run_singleton("clock", work))

    first = start("first", make_locks(proxy.url, ttl=2))
    await until(lambda: working)
    second = start("second", locks)
    await waiting(locks, "singleton:clock", 1)
    proxy.go_down()
    await until(lambda: "second" in working)
    proxy.come_back()
    await waiting(locks, "singleton:clock", 1, timeout=30)
    await cancel(second)
    await until(lambda: "first" in working)
    await cancel(first)
    assert history == [{"first"}, {"second"}, {"first"}]


@real
async def test_a_stampede_computes_once_and_a_hit_takes_no_lock(locks, other, server):
    guards = [recipe("A guard against cache stampedes", each)["cached"] for each in (locks, other)]
    computed = []

    async def compute():
        computed.append(1)
        if len(computed) == 1:
            await waiting(locks, "fill:page", 19)
        return b"value"

    async with Redis.from_url(server.url) as cache:
        values = await asyncio.gather(*(cached(cache, "page", compute) for cached in guards * 10))
        assert values == [b"value"] * 20 and len(computed) == 1
        async with other.lock("fill:page"):
            assert await guards[0](cache, "page", compute) == b"value"


async def test_a_tenants_flood_stays_under_its_cap_and_leaves_slots_free(make_app, locks):
    app, running, may_end = make_app(slots=8), [], asyncio.Event()

    @app.job(recipe("A cap for each tenant", locks)["tenant_cap"])
    async def export(tenant: str, plan: str):
        running.append(tenant)
        if tenant != "quiet":
            await may_end.wait()

    await app.start_worker()
    floods = [("small", "free"), ("big", "paid")] * 12
    handles = [await app.send(export, *each) for each in floods]
    await app.result(await app.send(export, "quiet", "free"))
    await waiting(locks, "tenant:small", 10)
    await waiting(locks, "tenant:big", 7)
    await until(lambda: sorted(running) == ["big"] * 5 + ["quiet"] + ["small"] * 2)
    may_end.set()
    await asyncio.gather(*map(app.result, handles))
