"""Names and keys: what a lock is called, and jobs that were sent under another definition."""

import asyncio
import json
from functools import partial

import pytest

from aiolocks import LockError, current_lease
from aiolocks.jobs.job import Job
from aiolocks.jobs.rule import warn_of_missing_sender
from aiolocks.jobs.stamp import Stamp
from aiolocks.locks import space_of
from testbed.processes import until

from ..helpers import Overlaps, held, is_free, names, take, waiting

NEVER = 600


def named(name, body):
    body.__name__ = name
    return body


async def test_two_jobs_from_one_factory_have_a_lock_each(app, locks):
    together = asyncio.Barrier(2)

    def make(name):
        async def job():
            await together.wait()
            return current_lease().key

        return app.job(locks.without_overlapping(on_busy="skip"))(named(name, job))

    jobs = [make("one"), make("two")]
    await app.start_worker()
    handles = [await app.send(job) for job in jobs]
    assert [await app.result(handle) for handle in handles] == ["one", "two"]


async def test_a_stub_in_another_service_gets_every_guarantee(make_app, make_locks, locks):
    worker, order, overlaps = make_app(), [], Overlaps()
    elsewhere = make_locks()
    service = make_app(elsewhere)

    def rules(locks):
        return locks.unique("{n}"), locks.without_overlapping("{key}", ordered=True)

    async def job(key: str, n: int):
        order.append(n)
        await overlaps.visit()

    async def stub(key: str, n: int): ...

    stub.__module__ = "json"
    senders = [(worker, worker.job(*rules(locks))(job))]
    senders.append((service, service.job(*rules(elsewhere))(named("job", stub))))
    handles = [await app.send(job, "k", n) for n, (app, job) in enumerate(senders * 5)]
    await service.send(senders[1][1], "k", 0)  # a duplicate
    assert await names(locks, "job:*") == ["job:k"]
    await worker.start_worker()
    await asyncio.gather(*map(worker.result, handles))
    assert (order, overlaps.most[None]) == (list(range(10)), 1)


CHANGES = {
    "shared": ({"key": "{n}"}, {"key": "account:{n}", "shared": True}, "account:1"),
    "key": ({"key": "a:{n}"}, {"key": "b:{n}"}, "job:b:1"),
    "function": ({"key": lambda n: f"a{n}"}, {"key": lambda n: f"b{n}"}, "job:b1"),
}


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("change", CHANGES)
async def test_a_job_sent_under_another_key_takes_both(make_app, locks, change, ordered):
    old, new, overlaps, keys = make_app(), make_app(), Overlaps(), set()
    *options, new_key = CHANGES[change]

    async def job(n: int):
        keys.add((current_lease().key, len(await names(locks))))
        await overlaps.visit()

    rules = [locks.without_overlapping(**each, ordered=ordered, backoff=NEVER) for each in options]
    senders = [(app, app.job(rule)(job)) for app, rule in zip((old, new), rules, strict=True)]
    handles = [await app.send(job, 1) for app, job in senders * 8]
    await new.start_worker()
    await asyncio.gather(*map(new.result, handles))
    assert overlaps.most[None] == 1
    assert {key for key, _ in keys} == {new_key} and (new_key, 2) in keys


@pytest.mark.parametrize("workers", ["b", "ba", "bab", "bca", "bcb"])
def test_the_senders_key_stays_first_whichever_workers_see_the_job(locks, workers):
    stamp = Stamp("id", "dispatch")
    for version in "a" + workers:

        async def body():
            pass

        rule = locks.without_overlapping(version, shared=True, ordered=True)
        job = Job(space_of(locks), "job", rule(body))
        ((_, keys),) = job.apply(stamp, partial(job.arguments, (), {}, 0))
        stamp = Stamp.loads(stamp.dumps())
    assert (keys.all, keys.current) == (sorted({"a", *workers}), [workers[-1]])
    assert stamp.first_key("lock") == "a"


async def test_a_key_is_rendered_once_by_the_sender(app, locks):
    renders = []

    @app.job(locks.without_overlapping(lambda: renders.append(1) or f"k{len(renders)}"))
    async def job():
        return current_lease().key

    await app.start_worker()
    assert await app.result(await app.send(job)) == "job:k1"
    assert renders == [1]


@pytest.mark.parametrize("ordered", [False, True])
async def test_a_rule_that_is_gone_takes_its_places_and_claims_with_it(
    make_app, locks, events, ordered
):
    old, new = make_app(), make_app()

    async def job(n: int):
        return n

    rule = locks.without_overlapping("k", shared=True, ordered=ordered, backoff=NEVER)
    sent = old.job(locks.unique(), rule)(job)
    new.job()(job)
    await old.start_worker()
    async with locks.lock("k"):
        handles = [await old.send(sent, n) for n in range(22)]
        await events.wait("deferred", 22)
        await old.stop_workers()
        await new.start_worker()
    assert await asyncio.gather(*(new.result(each, 10) for each in handles)) == list(range(22))
    await take(locks, "k", wait=1)
    assert not events.named("overtaken")


async def test_a_job_blocked_by_one_lock_gives_the_other_back(app, locks, events):
    rules = [locks.without_overlapping(key, shared=True, backoff=NEVER) for key in "ab"]

    @app.job(*rules)
    async def job():
        with pytest.raises(LockError, match="several"):
            current_lease()
        return [current_lease(key).key for key in "ab"]

    await app.start_worker()
    for busy, free in ("ab", "ba"):
        events.clear()
        async with locks.lock(busy):
            handle = await app.send(job)
            assert (await events.wait("deferred")).key == busy
            await until(lambda free=free: is_free(locks, free))
            await waiting(locks, busy, 1)
        assert await app.result(handle) == ["a", "b"]
        assert len(events.named("deferred")) == 1
        assert [event.key for event in events.named("acquired") if event.job] == ["a", "b"]
    assert await app.call(job) == ["a", "b"]


async def test_an_ordered_job_sent_around_the_integration_is_warned_of(app, locks, caplog):
    warn_of_missing_sender.cache_clear()

    @app.job(locks.without_overlapping(ordered=True))
    async def job():
        pass

    await app.start_worker()
    await app.result(await app.send_around(job))
    assert caplog.text.count("without the sender's part") == 1


async def test_parking_a_job_again_keeps_what_its_stamp_has_from_a_later_version(
    app, locks, events, monkeypatch
):
    dumps, seen = Stamp.dumps, []

    @app.job(locks.without_overlapping("k", shared=True, backoff=0.05))
    async def job():
        pass

    async with locks.lock("k"):
        monkeypatch.setattr(Stamp, "dumps", lambda self: dumps(self)[:-2] + ',"new":1},"newer"]')
        handle = await app.send(job)
        monkeypatch.setattr(Stamp, "dumps", lambda self: seen.append(dumps(self)) or seen[-1])
        await app.start_worker()
        await events.wait("deferred", 3)
        await held(locks, "k")
    await app.result(handle)
    *_, notes, tail = json.loads(seen[-1])
    assert (notes["new"], tail) == (1, "newer")


async def test_a_job_whose_new_key_cannot_be_made_runs_under_its_old_one(make_app, locks, caplog):
    old, new = make_app(), make_app()

    async def job(data: dict):
        return current_lease().key

    sent = old.job(locks.without_overlapping("{data[a]}", ordered=True))(job)
    new.job(locks.without_overlapping("{data[b]}", ordered=True))(job)
    handle = await old.send(sent, {"a": 1})
    await new.start_worker()
    assert await new.result(handle) == "job:1" and "cannot be made" in caplog.text


async def test_a_job_that_fails_for_want_of_a_key_gives_up_its_place(make_app, locks):
    old, new = make_app(), make_app()

    async def job(data: dict):
        pytest.fail("ran without its claim")

    ordered = locks.without_overlapping("k", shared=True, ordered=True)
    sent = old.job(ordered)(job)
    new.job(ordered, locks.unique("{data[b]}"))(job)
    handle = await old.send(sent, {"a": 1})
    await new.start_worker()
    with pytest.raises(ValueError, match="cannot read"):
        await new.result(handle)
    await until(lambda: is_free(locks, "k"), timeout=5)
