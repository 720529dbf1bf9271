import asyncio
import pickle
from contextvars import Context

import pytest

from aiolocks import JobSkipped, LockError, LockUnavailable
from aiolocks.jobs.rule import warn_of_missing_sender
from aiolocks.locks import space_of
from aiolocks.store.replies import RETURNED
from testbed.processes import until

from ..conftest import Events
from ..helpers import (
    AT_ONCE,
    Overlaps,
    cancel,
    held,
    is_free,
    names,
    real,
    real_too,
    take,
    virtual,
    waiting,
)

pytestmark = virtual


async def is_duplicate(app, events, job, *args):
    before = len(events.named("skipped"))
    await app.send(job, *args)
    return len(events.named("skipped")) > before


@real_too
async def test_ten_clicks_make_one_job(app, locks, events):
    runs = []

    @app.job(locks.unique("{user}"))
    async def report(user: int):
        runs.append(user)

    handles = await asyncio.gather(*(app.send(report, 402) for _ in range(10)))
    (holder,) = await held(locks, "unique:report:402")
    ids = [app.id_of(handle) for handle in handles]
    assert ids == [holder.job_id] + [None if app.name == "arq" else holder.job_id] * 9
    assert [(e.reason, e.key, e.job, e.holder_job_id, e.args) for e in events.named("skipped")] == [
        ("duplicate", "unique:report:402", "report", holder.job_id, (402,))
    ] * 9
    await app.start_worker()
    await app.result(handles[0])
    await app.result(await app.send(report, 403))
    assert runs == [402, 403]


@real_too
async def test_after_it_finishes_both_results_can_be_read(app, locks):
    @app.job(locks.unique("k"))
    async def job(n: int):
        return n

    await app.start_worker()
    handles = []
    for n in range(10):
        handles.append(await app.send(job, n))
        await app.result(handles[-1])
    assert [await app.result(handle) for handle in handles] == list(range(10))


async def test_a_duplicate_is_logged_whatever_its_listener_does(app, locks, caplog):
    @app.job(locks.unique("k"))
    async def job():
        pass

    first = await app.send(job)
    await app.send(job)
    locks.on("skipped")(lambda event: 1 / 0)
    await app.send(job)
    await locks.aclose()  # which writes the summary
    lines = [r.getMessage() for r in caplog.records if r.levelname == "WARNING"]
    assert len(lines) == 2
    assert all("unique:job:k" in line and app.id_of(first) in line for line in lines)
    await app.start_worker()
    await app.result(first)


async def test_on_duplicate_raise_and_force_release(app, locks):
    @app.job(locks.unique("k", on_duplicate="raise"))
    async def job():
        return "ran"

    first = await app.send(job)
    with pytest.raises(JobSkipped, match="unique:job:k"):
        await app.send(job)
    await take(locks, "unique:job:k", wait=0)  # a lock of that name is another thing
    assert await names(locks) == ["unique:job:k"]
    assert await locks.force_release("unique:job:k")
    second = await app.send(job)
    await app.start_worker()
    assert [await app.result(first), await app.result(second)] == ["ran", "ran"]


async def test_shared_claims_span_jobs(app, locks, events):
    rule = locks.unique("report:{n}", shared=True)

    @app.job(rule)
    async def pdf(n: int):
        pass

    @app.job(rule)
    async def csv(n: int):
        pytest.fail("a duplicate ran")

    handle = await app.send(pdf, 1)
    assert await is_duplicate(app, events, csv, 1)
    await app.start_worker()
    await app.result(handle)


@real_too
@pytest.mark.parametrize("how", ["raises", "is cancelled"])
async def test_a_failed_send_frees_the_claim_and_the_place_at_once(app, locks, events, how):
    sending = asyncio.Event()

    @app.job(locks.unique(), locks.without_overlapping(ordered=True))
    async def job():
        return "ran"

    async def instead(send):
        if sending.is_set():
            return await send()
        sending.set()
        await (asyncio.Event().wait() if how == "is cancelled" else asyncio.sleep(0))
        raise OSError("the broker is down")

    app.intercept_sends(instead)
    task = asyncio.create_task(app.send(job))
    await sending.wait()
    if how == "is cancelled":
        await cancel(task)
    else:
        with pytest.raises(Exception) as caught:
            await task
        assert isinstance(caught.value.__cause__ or caught.value, OSError)
    assert await names(locks) == []
    await app.start_worker()
    assert await app.result(await app.send(job)) == "ran"


@real_too
async def test_arguments_that_cannot_be_sent_claim_nothing(app, locks):
    @app.job(locks.unique("k"))
    async def job(value):
        pass

    with pytest.raises(Exception, match=r"serialize|send"):
        await app.send(job, lambda: None)
    assert await names(locks) == []


async def test_a_slow_send_keeps_its_claim_and_its_place(app, locks, events, monkeypatch):
    for rule in ("unique", "overlap"):
        monkeypatch.setattr(f"aiolocks.jobs.rules.{rule}.SEND_GRACE", 0.6)

    @app.job(locks.unique(), locks.without_overlapping(ordered=True))
    async def job():
        pass

    async def slowly(send):
        await asyncio.sleep(1.5)
        assert len(await names(locks)) == 2
        return await send()

    app.intercept_sends(slowly)
    await app.start_worker()
    await app.result(await app.send(job))
    assert not events.named("overtaken")


@real_too
async def test_the_claim_is_held_through_retries_and_freed_by_final_failure(app, locks):
    claims = []

    @app.job(locks.unique("k"), tries=3)
    async def job():
        claims.extend(holder.fence for holder in await held(locks, "unique:job:k"))
        raise app.retry()

    await app.start_worker()
    with pytest.raises(Exception, match=r"max 3 retries|^$"):
        await app.result(await app.send(job))
    assert claims == claims[:1] * 3
    assert await names(locks) == []


async def test_a_newcomer_is_skipped_while_a_retry_is_blocked(app, locks, events):
    blocker = asyncio.Future()

    @app.job(locks.unique(unique_for=0.5), locks.without_overlapping("k", shared=True), tries=2)
    async def job():
        if app.attempt == 1:
            blocker.set_result(asyncio.create_task(locks.acquire("k", ttl=60), context=Context()))
            await waiting(locks, "k", 1)
            raise app.retry()
        return app.attempt

    await app.start_worker()
    handle = await app.send(job)
    await events.wait("deferred", 2)  # blocked for longer than unique_for
    assert await is_duplicate(app, events, job)
    await (await (await blocker)).release()
    assert await app.result(handle) == 2


async def test_a_running_claim_is_a_renewed_lease(make_app, make_locks):
    locks, finish = make_locks(ttl=0.6), asyncio.Event()
    app, events = make_app(locks), Events(locks)

    @app.job(locks.unique("k"))
    async def job():
        await finish.wait()

    await app.start_worker()
    handle = await app.send(job)
    await until(lambda: app.pickups)
    await asyncio.sleep(1.3)  # two leases
    assert (await held(locks, "unique:job:k"))[0].time_left <= 0.6
    assert await is_duplicate(app, events, job)
    finish.set()
    await app.result(handle)


@real_too
async def test_a_job_hands_its_claim_to_one_successor(app, locks, events):
    runs, go_on = [], asyncio.Event()

    @app.job(locks.unique("k"))
    async def poll(n: int):
        runs.append(n)
        if n == 0:
            return [await is_duplicate(app, events, poll, each) for each in (1, 2)]
        await go_on.wait()

    await app.start_worker()
    assert await app.result(await app.send(poll, 0)) == [False, True]
    assert await is_duplicate(app, events, poll, 3)
    go_on.set()
    await until(lambda: is_free(locks, "unique:poll:k"))
    assert runs == [0, 1]


async def test_a_successor_that_cannot_be_sent_gives_the_claim_back(app, locks):
    async def fail(send):
        raise OSError("the broker is down")

    @app.job(locks.unique("k"))
    async def job():
        app.intercept_sends(fail)
        with pytest.raises(Exception, match=r"broker|Cannot send"):
            await app.send(job)
        return (await held(locks, "unique:job:k"))[0].job_id

    handle = await app.send(job)
    await app.start_worker()
    assert await app.result(handle) == app.id_of(handle)


@real_too
@pytest.mark.parametrize("flip", [False, True])
async def test_until_started_gives_one_running_and_one_waiting(app, locks, events, flip):
    runs, finish = [], asyncio.Event()
    rules = [locks.unique("k", until="started"), locks.without_overlapping()]

    @app.job(*(rules[::-1] if flip else rules))
    async def sync(n: int):
        runs.append(n)
        await finish.wait()

    await app.start_worker()
    await app.send(sync, 0)
    await until(lambda: runs)
    second = await app.send(sync, 1)
    await events.wait("deferred")
    assert await is_duplicate(app, events, sync, 2)
    finish.set()
    await app.result(second)
    assert runs == [0, 1]


async def test_until_started_a_retry_neither_retakes_nor_frees(app, locks, events):
    started, fail = asyncio.Event(), asyncio.Event()

    @app.job(locks.unique("k", until="started"), tries=2)
    async def job():
        if app.attempt == 1:
            started.set()
            await fail.wait()
            raise app.retry()

    async def never_arrives(send):
        app.intercept_sends(lambda send: send())
        fail.set()
        await app.result(first)
        assert [holder.job_id for holder in await held(locks, "unique:job:k")] != [app.id_of(first)]
        raise KeyError

    await app.start_worker()
    first = await app.send(job)
    await started.wait()
    app.intercept_sends(never_arrives)
    with pytest.raises(Exception) as caught:
        await app.send(job)
    assert isinstance(caught.value.__cause__ or caught.value, KeyError)


async def test_until_expired_is_a_cooldown(app, locks, events):
    @app.job(locks.unique("k", until="expired", unique_for=1.5))
    async def job():
        pass

    await app.start_worker()
    await app.result(await app.send(job))
    assert await is_duplicate(app, events, job)
    await until(lambda: is_free(locks, "unique:job:k"))
    await app.result(await app.send(job))
    assert await locks.force_release("unique:job:k")


async def test_unique_for_counts_from_when_the_job_is_due(app, locks):
    @app.job(locks.unique("k", unique_for=10))
    async def job():
        pass

    await app.send_later(100, job)
    assert 110 - AT_ONCE < (await held(locks, "unique:job:k"))[0].time_left <= 110
    await locks.force_release("unique:job:k")


async def test_a_job_whose_claim_lapsed_still_runs(app, locks):
    @app.job(locks.unique("k", unique_for=0.05), tries=2)
    async def job(n: int):
        if app.attempt == 1:
            raise app.retry()
        return n

    first = await app.send(job, 1)
    await until(lambda: is_free(locks, "unique:job:k"))
    second = await app.send(job, 2)
    await app.start_worker()
    assert [await app.result(first), await app.result(second)] == [1, 2]


@real_too
async def test_jobs_sent_around_the_wrapper_are_claimed_in_the_worker(app, locks, events, caplog):
    warn_of_missing_sender.cache_clear()
    finish = asyncio.Event()

    @app.job(locks.unique("{n}"), tries=2)
    async def job(n: int):
        await finish.wait()
        if app.attempt == 1:
            raise app.retry()
        return "ran"

    await app.start_worker()
    first = await app.send_around(job, 1)
    await held(locks, "unique:job:1")
    with pytest.raises(JobSkipped):
        await app.result(await app.send_around(job, "1"))
    finish.set()
    assert await app.result(first) == "ran"
    assert caplog.text.count("sent without the sender's part") == 1


async def test_dispatch_with_redis_unreachable_sends_nothing(make_app, make_locks, proxy, server):
    locks = make_locks(proxy.url)
    app = make_app(locks)

    @app.job(locks.unique())
    async def job():
        return "called"

    proxy.go_down()
    with pytest.raises(LockUnavailable):
        await app.send(job)
    assert server.client.keys() == []
    assert await app.call(job) == "called"  # a direct call ignores unique
    proxy.come_back()


@pytest.mark.parametrize("first_send", ["succeeds", "fails"])
async def test_a_duplicate_waits_for_a_send_in_progress(app, locks, events, first_send):
    sending, go_on = asyncio.Event(), asyncio.Event()

    @app.job(locks.unique("k", on_duplicate="existing"))
    async def job(n: int):
        return n

    async def instead(send):
        if not sending.is_set():
            sending.set()
            await go_on.wait()
            if first_send == "fails":
                raise OSError("the broker is down")
        return await send()

    app.intercept_sends(instead)
    first = asyncio.create_task(app.send(job, 1))
    await sending.wait()
    second = asyncio.create_task(app.send(job, 2))
    assert not (await asyncio.wait([second], timeout=0.2))[0]
    go_on.set()
    await asyncio.gather(first, return_exceptions=True)
    handle = await second
    if app.name == "arq":
        assert await handle.info() is not None
    await app.start_worker()
    assert await app.result(handle) == {"succeeds": 1, "fails": 2}[first_send]


async def test_copies_from_lapsed_claims_run_one_at_a_time(app, locks, events):
    overlaps, handles = Overlaps(), []

    @app.job(locks.unique("k", unique_for=0.05))
    async def job():
        await overlaps.visit(seconds=0.05)

    for _ in range(4):
        handles.append(await app.send(job))
        await until(lambda: is_free(locks, "unique:job:k"))
    await app.start_worker()
    await asyncio.gather(*map(app.result, handles))
    assert overlaps.most[None] == 1 and not events.named("acquired")


async def test_a_successor_waits_for_the_job_that_handed_its_claim_on(app, locks, events):
    steps = []

    @app.job(locks.unique("k"))
    async def job(n: int):
        if n == 0:
            await app.send(job, 1)
            await events.wait("deferred")
        steps.append(n)

    await app.start_worker()
    await app.send(job, 0)
    await until(lambda: len(steps) == 2)
    assert steps == [0, 1]


async def test_a_skip_names_the_job_that_has_the_claim(app, locks):
    @app.job(locks.unique("k", on_duplicate="raise"))
    async def job():
        pass

    first = await app.send(job)
    with pytest.raises(JobSkipped) as caught:
        await app.send(job)
    assert pickle.loads(pickle.dumps(caught.value)).holder_job_id == app.id_of(first)
    await locks.force_release("unique:job:k")


@real_too
async def test_a_claim_whose_job_ran_without_the_middleware_is_taken_over(make_app, locks):
    app, bare = make_app(), make_app(middleware=False)

    async def job(n: int):
        return n

    guarded = app.job(locks.unique("k"))(job)
    bare.job()(job)
    first = await app.send(guarded, 1)
    await bare.start_worker()
    assert await app.result(first) == 1
    await bare.stop_workers()
    second = await app.send(guarded, 2)
    await app.start_worker()
    assert await app.result(second) == 2


@real_too
async def test_a_claim_is_taken_over_if_its_retry_was_refused_for_want_of_the_middleware(
    make_app, locks
):
    app, bare = make_app(), make_app(middleware=False)

    async def job(n: int):
        return n

    guarded = app.job(locks.unique("k"))(job)
    bare.job(locks.unique("k"))(job)
    first = await app.send(guarded, 1)
    # As a worker does that picks the job up and hands it back.
    store, key = space_of(locks).loop_state().store, "unique:job:k"
    (holder,) = (await locks.inspect(key)).holders
    await store.pass_claim(store.layout.shard(key), key, holder.token, "", RETURNED, None)
    await bare.start_worker()
    with pytest.raises(LockError, match="no lock middleware"):
        await app.result(first)
    await bare.stop_workers()
    second = await app.send(guarded, 2)
    await app.start_worker()
    assert await app.result(second) == 2


@real
async def test_each_click_gets_an_answer_where_reading_a_result_deletes_it(app, locks):
    if app.name == "arq":
        pytest.skip("ARQ's results can always be read again")
    app.broker.result_backend.keep_results = False

    @app.job(locks.unique("k"))
    async def job():
        return "ran"

    first, second = await app.send(job), await app.send(job)
    await app.start_worker()
    assert await app.result(first) == "ran"
    with pytest.raises(JobSkipped, match=app.id_of(first)):
        await app.result(second)


async def test_a_tick_admits_one_job_however_late_in_it_the_second_comes(
    app, locks, events, server, monkeypatch
):
    @app.job(locks.unique(until="tick", unique_for=60))
    async def job():
        pass

    await app.start_worker()
    dropped = []
    for second in (0, 56, 59.9, 60, 116, 56):  # the last sender's clock lags
        monkeypatch.setattr("aiolocks.clock.time", lambda s=second: 60 * 30_000_000 + s)
        dropped.append(await is_duplicate(app, events, job))
    assert dropped == [False, True, True, False, True, True]
    await until(lambda: app.pickups == 2)
    await app.stop_workers()
    for name in await names(locks):
        await locks.force_release(name)
