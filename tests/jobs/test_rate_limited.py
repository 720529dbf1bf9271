import asyncio
import time

import pytest

from aiolocks import JobSkipped, LockBusy, RetryAfter, current_lease
from testbed.processes import until

from ..helpers import AT_ONCE, Overlaps, is_free, real_too, virtual, waiting

pytestmark = virtual

NEVER = 600


async def test_blocked_jobs_leave_their_slots_and_are_called_in_order(make_app, locks, events):
    app, starts = make_app(slots=1), []

    @app.job(locks.rate_limited("api", limit=3, per=0.4, backoff=NEVER))
    async def job(n: int):
        starts.append((n, time.monotonic()))

    @app.job()
    async def other():
        return len(starts)

    handles = [await app.send(job, n) for n in range(12)]
    passed = await app.send(other)
    await app.start_worker()
    assert await app.result(passed) < 12
    await asyncio.gather(*map(app.result, handles))
    assert [n for n, _ in starts] == list(range(12))
    assert all(later[1] - first[1] >= 0.4 for first, later in zip(starts, starts[3:], strict=False))
    assert {(e.key, e.reason) for e in events.named("deferred")} == {
        ("rate:job:api", "rate_limited")
    }


@pytest.mark.parametrize("blocker", ["lock", "rate"])
async def test_a_blocked_job_spends_nothing_of_its_other_rules(app, locks, events, blocker):
    @app.job(
        locks.rate_limited("narrow", limit=2, per=1, shared=True, backoff=NEVER),
        locks.without_overlapping("k", shared=True, backoff=NEVER),
        locks.rate_limited("wide", limit=100, per=1, shared=True, backoff=NEVER),
    )
    async def job():
        return current_lease().key

    lease = await locks.acquire("k", ttl=60) if blocker == "lock" else await locks.pause("wide", 60)
    await app.start_worker()
    handles = [await app.send(job) for _ in range(2)]
    await events.wait("deferred", 2)
    await until(lambda: _unused(locks, "rate:narrow"))
    if lease is None:
        await until(lambda: is_free(locks, "k"))
    await (lease.release() if lease else locks.force_release("rate:wide"))
    assert await asyncio.gather(*map(app.result, handles)) == ["k", "k"]


async def _unused(locks, name):
    return not (await locks.inspect(name)).in_use


async def test_limits_and_costs_from_the_arguments(app, locks):
    overlaps = Overlaps()

    @app.job(
        locks.rate_limited(
            "{plan}", limit=lambda plan: len(plan) * 100, per=1, cost=lambda text: len(text)
        ),
        locks.rate_limited("{plan}", limit=1000, per=2),
        locks.without_overlapping("{plan}", limit=lambda plan: 3 if plan == "paid" else 1),
    )
    async def job(plan: str, text: str):
        async with overlaps.inside(plan):
            await until(lambda: overlaps.most["paid"] == 3)
            return (await locks.inspect(f"rate:job:{plan}")).windows

    await app.start_worker()
    handles = [await app.send(job, plan, "12345") for plan in ["paid", "hobby"] * 3]
    await asyncio.gather(*map(app.result, handles))
    assert overlaps.most == {"paid": 3, "hobby": 1}
    (last,) = (await locks.inspect("rate:job:hobby")).windows[1:]
    assert (last.per, last.limit, last.used) == (2, 1000, 3)


@pytest.mark.parametrize(
    ("limit", "cost", "text"),
    [
        (lambda n: 1 / n, 1, "limit of job could not be worked out: ZeroDivisionError"),
        (lambda n: "many", 1, "limit of job must be an int"),
        (5, lambda n: n, "cost of job must be from 1"),
        (5, lambda n: 6, "never fit"),
    ],
)
async def test_nonsense_fails_its_own_dispatch_or_job(app, locks, limit, cost, text):
    @app.job(locks.rate_limited(limit=limit, per=0.1, cost=cost))
    async def job(n: int):
        pytest.fail("ran without a charge")

    await app.start_worker()
    with pytest.raises((TypeError, ValueError), match=text):
        await app.send(job, 0)
    with pytest.raises((TypeError, ValueError), match=text):
        await app.result(await app.send_around(job, 0))


async def test_retry_after_pauses_the_rate_and_puts_the_job_first(app, locks, errors, caplog):
    starts = []

    @app.job(locks.rate_limited("api", limit=1, per=0.2, backoff=NEVER), tries=1)
    async def job(n: int):
        starts.append((n, time.monotonic()))
        if len(starts) in (1, 2):
            await waiting(locks, "rate:job:api", 2)
            raise RetryAfter(0.5)
        return app.attempt

    handles = [await app.send(job, n) for n in range(3)]
    await locks.pause("job:api", 0.5)  # so that they are all in line
    await app.start_worker()
    assert await asyncio.gather(*map(app.result, handles)) == [1, 1, 1]
    assert [n for n, _ in starts] == [0, 0, 0, 1, 2] and starts[1][1] - starts[0][1] >= 0.5
    assert not errors() and "WARNING" not in caplog.text


@pytest.mark.parametrize("rule", ["rate", "lock"])
async def test_max_wait_bounds_retry_after(app, locks, rule):
    runs = []
    rules = {
        "rate": locks.rate_limited(limit=100, per=0.1, max_wait=0.4),
        "lock": locks.without_overlapping(max_wait=0.4),
    }

    @app.job(locks.unique(), rules[rule])
    async def job():
        runs.append(1)
        raise RetryAfter(0.05)

    await app.start_worker()
    with pytest.raises(LockBusy, match="max_wait"):
        await app.result(await app.send(job))
    assert 2 <= len(runs) <= 10


async def test_skip_and_direct_calls(app, locks):
    calls = []

    @app.job(locks.rate_limited("api", limit=1, per=1, shared=True, on_busy="skip"))
    async def skipper():
        pytest.fail("ran over the limit")

    @app.job(locks.rate_limited("api", limit=1, per=1, shared=True))
    async def job():
        calls.append(time.monotonic())
        if len(calls) == 1:
            raise RetryAfter(0)

    await app.start_worker()
    await app.call(job)
    assert 1 <= calls[1] - calls[0] < 1 + AT_ONCE
    await locks.pause("api", 60)
    for attempt in (app.call(skipper), app.result(await app.send(skipper))):
        with pytest.raises(JobSkipped, match="rate:api"):
            await attempt
    await locks.force_release("rate:api")


async def test_parked_jobs_run_by_the_rate_that_is_deployed(make_app, locks, events):
    old, new = make_app(), make_app()

    async def job():
        pass

    sent = old.job(locks.rate_limited(limit=1, per=2, backoff=NEVER))(job)
    new.job(locks.rate_limited(limit=100, per=2, backoff=NEVER))(job)
    await locks.pause("job", 60)
    await old.start_worker()
    handles = [await old.send(sent) for _ in range(20)]
    await events.wait("deferred", 20)
    await old.stop_workers()
    await new.start_worker()
    await locks.force_release("rate:job")
    await asyncio.gather(*(new.result(each, 0.1) for each in handles))


@real_too
async def test_a_job_with_a_list_of_keys(app, locks):
    @app.job(locks.without_overlapping(["account:{a}", "account:{b}"], shared=True))
    async def transfer(a: int, b: int):
        return sorted({current_lease(f"account:{n}").key for n in (a, b)})

    @app.job(locks.without_overlapping(lambda ids, kind: {"set": set, "tuple": tuple}[kind](ids)))
    async def batch(ids: list[int], kind: str = "set"):
        return current_lease(str(ids[0])).key

    await app.start_worker()
    assert await app.result(await app.send(transfer, 2, 1)) == ["account:1", "account:2"]
    assert await app.result(await app.send(transfer, 1, 1)) == ["account:1"]
    assert await app.result(await app.send(batch, [3, 4])) == "batch:3"
    for args, text in (([[]], "empty"), ([list(range(101))], "100"), ([[1], "tuple"], "tuple")):
        with pytest.raises((TypeError, ValueError), match=text):
            await app.send(batch, *args)
