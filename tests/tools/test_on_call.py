"""The commands and gauges, as the person on call uses them."""

import asyncio
import json
import os
import signal
import subprocess

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from prometheus_client import CollectorRegistry

from aiolocks import JobSkipped
from aiolocks.metrics.opentelemetry import observe_backlog
from aiolocks.metrics.prometheus import BacklogCollector
from testbed.apps import environment
from testbed.processes import free_port, until

from ..helpers import held, is_free, real, real_too, take, virtual, waiting

pytestmark = virtual

APP = "tests.tools.on_call_app"


@pytest.fixture
def paste(cli):
    async def paste(command):
        script = f'aiolocks() {{ printf "%s\\0" "$@"; }}\n{command}'
        env = os.environ | {"LC_ALL": "C.UTF-8"}
        words = subprocess.check_output(["bash", "-c", script], env=env).decode().split("\0")
        status, output = await cli(*words[:-1])
        assert status == 0, output
        return output

    return paste


@pytest.fixture
def standstill(cli):
    async def standstill(key="k"):
        async def shown():
            return json.loads((await cli("show", "--json", key))[1])["standstill"]

        return await until(shown, every=0.1)

    return standstill


@pytest.fixture
def taskiq_only(framework):
    if framework != "taskiq":
        pytest.skip("only Taskiq parks its messages")


def payments(app, ran, *rules, tries=1):
    @app.job(*rules, tries=tries)
    async def pay(n: int):
        ran.append(n)

    return pay


def rule(locks, key="k", **options):
    return locks.without_overlapping(key, shared=True, backoff=600, **options)


async def parked(locks, count):
    async def there():
        return sum(each.parked for each in await locks.backlog()) == count

    await until(there, 30)


async def problems(cli, *options):
    status, output = await cli("doctor", "--json", *options)
    found = [each for each in json.loads(output) if each["level"] == "problem"]
    assert status == bool(found)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("ordered", [False, True])
async def test_counts_are_exact_beyond_one_page(cli, app, locks, ordered):
    pay = payments(app, ran := [], rule(locks, ordered=ordered))
    await app.start_worker()
    async with locks.lock("k"):
        for n in range(520):
            await app.send(pay, n)
        await parked(locks, 520)
        (queue,) = json.loads((await cli("queues", "--json"))[1])
        assert (queue["parked"], queue["served"]) == (520, True) and queue["oldest"] > 0
        assert "and 470 more" in (await cli("show", "k"))[1]
        await app.stop_workers()
        name, count, _, served = (await cli("queues"))[1].splitlines()[1].split()
        assert (name, count, served) == (queue["queue"], "520", "NO")
        (problem,) = await problems(cli)
        assert problem["text"].startswith("520 wait")
    await app.start_worker()
    await until(lambda: len(ran) == 520, 60)
    await parked(locks, 0)


@real
@pytest.mark.parametrize("exporter", ["prometheus", "opentelemetry"])
async def test_gauges_follow_the_backlog_down_to_zero(app, locks, other, exporter):
    read = gauges(exporter, other, queues=["idle"])
    assert read() == {"idle": (0, 0, 0)}
    pay = payments(app, [], rule(locks))
    await app.start_worker()
    async with locks.lock("k"):
        handles = [await app.send(pay, n) for n in range(3)]
        await parked(locks, 3)
        (backlog,) = await locks.backlog()
        count, oldest, served = read()[backlog.queue]
        assert (count, served) == (3, 1) and oldest >= backlog.oldest
    await asyncio.gather(*map(app.result, handles))
    await app.stop_workers()
    await until(lambda: read() == {"idle": (0, 0, 0), backlog.queue: (0, 0, 0)})


@real
@pytest.mark.parametrize("exporter", ["prometheus", "opentelemetry"])
async def test_gauges_do_not_read_zero_in_an_outage(make_locks, exporter):
    locks = make_locks(f"redis://127.0.0.1:{free_port()}")
    assert gauges(exporter, locks, queues=["idle"])() == {}


def gauges(exporter, locks, **options):
    """Returns a function that reads {queue: (parked, oldest, served)}."""

    def scrape():
        return {(s.name, s.labels["queue"]): s.value for m in registry.collect() for s in m.samples}

    def collect():
        data = reader.get_metrics_data()
        metrics = data.resource_metrics[0].scope_metrics[0].metrics if data else ()
        return {
            (m.name, p.attributes["queue"]): p.value for m in metrics for p in m.data.data_points
        }

    if exporter == "prometheus":
        (registry := CollectorRegistry()).register(BacklogCollector(locks, **options))
        names = ("aiolocks_parked_jobs", "aiolocks_oldest_parked_seconds", "aiolocks_queue_served")
    else:
        observe_backlog(locks, MeterProvider([reader := InMemoryMetricReader()]), **options)
        names = ("aiolocks.parked_jobs", "aiolocks.oldest_parked", "aiolocks.queue_served")

    def read():
        values = scrape() if exporter == "prometheus" else collect()
        return {queue: tuple(values[name, queue] for name in names) for _, queue in values}

    return read


@real_too
@pytest.mark.parametrize("state", ["parked", "parked in order", "queued in order", "in its slot"])
async def test_drop_ends_jobs_as_skipped(cli, make_app, locks, events, framework, state):
    if state == "in its slot" and framework == "arq":
        pytest.skip("an ARQ job always leaves its slot")
    app = make_app(**{"park": False} if state == "in its slot" else {})
    pay = payments(app, ran := [], locks.unique("{n}"), rule(locks, ordered="order" in state))
    if state != "queued in order":
        await app.start_worker()
    async with locks.lock("k"):
        handles = [await app.send(pay, n) for n in range(4)]
        await (parked(locks, 4) if "parked" in state else waiting(locks, "k", 4))
        status, said = await cli("drop", "k", "--job", app.id_of(handles[2]))
        assert status == 0 and app.id_of(handles[2]) in said and "1 dropped" in said
        await waiting(locks, "k", 3)
        assert "3 dropped" in (await cli("drop", "k"))[1]
        if state == "queued in order":
            await app.start_worker()
        for handle in handles:
            with pytest.raises(JobSkipped, match="dropped"):
                await app.result(handle)
    assert [event.reason for event in events.named("skipped")] == ["dropped"] * 4
    await app.result(await app.send(pay, 2))  # its claim went with it
    assert ran == [2]


@pytest.mark.parametrize(
    ("key", "namespace"), [("k", "aiolocks"), ("-it's $HOME `id` !\\ \n\x9bé*", "-my app's")]
)
async def test_the_printed_command_ends_a_line_that_ran_without_the_middleware(
    cli, paste, make_app, make_locks, key, namespace
):
    locks, option = make_locks(namespace=namespace), f"--namespace={namespace}"
    new, old, ran = make_app(locks), make_app(middleware=False), []
    pay = payments(new, ran, locks.unique("{n}"), rule(locks, key, ordered=True))
    payments(old, ran)
    await old.start_worker()
    for n in range(5):
        await new.result(await new.send(pay, n))
    await old.stop_workers()

    (problem,) = await problems(cli, option)
    assert "never came" in problem["text"] and "5 in this line" in problem["text"]
    assert problem["command"] in (await cli("doctor", option))[1]
    assert problem["command"] in (await cli("show", option, "--", key))[1]
    status, said = await cli("release", option, "--", key)
    assert status == 1 and "1 passed over" in await paste(said[said.index("aiolocks skip") :])
    assert "4 passed over" in await paste(problem["command"])
    await new.start_worker()
    again = await new.send(pay, 0)  # the claim that the old worker left does not stop it
    await new.result(again)
    assert ran == [0, 1, 2, 3, 4, 0] and not await problems(cli, option)
    for n in range(1, 5):
        await new.result(await new.send(pay, n))


async def test_skipping_all_leaves_parked_jobs_in_order(cli, make_app, locks):
    absent, app, ran = make_app(queue="absent"), make_app(), []
    late, pay = (payments(each, ran, rule(locks, ordered=True)) for each in (absent, app))
    await app.start_worker()
    handles = []
    for n in range(210):  # more than one page of the line
        await absent.send(late, -1)
        handles.append(await app.send(pay, n))
    await parked(locks, 210)
    assert "210 passed over" in (await cli("skip", "k", "--all"))[1]
    await app.result(handles[-1])
    assert ran == list(range(210))
    await absent.start_worker()
    await until(lambda: ran.count(-1) == 210, 60)  # they still run


async def test_a_renamed_job_keeps_its_lock_by_sharing_the_old_name(make_app, locks):
    old, new, done = make_app(queue="old"), make_app(queue="new"), asyncio.Event()

    @old.job(locks.without_overlapping("{n}"))
    async def pay(n: int):
        await done.wait()

    @new.job(rule(locks, "pay:{n}"))
    async def charge(n: int):
        assert done.is_set()

    for app in (old, new):
        await app.start_worker()
    await old.send(pay, 7)
    await held(locks, "pay:7")
    handle = await new.send(charge, 7)
    await parked(locks, 1)
    done.set()
    await new.result(handle)


async def test_jobs_that_fill_the_slots_pass_an_ordered_one(make_app, locks):
    app, inside, go = make_app(slots=10), [], asyncio.Event()
    pay = payments(app, [], rule(locks, ordered=True))

    @app.job()
    async def nested():
        inside.append(1)
        await go.wait()
        await take(locks, "k")

    handles = [await app.send(nested) for _ in range(10)]
    await app.start_worker()
    await until(lambda: len(inside) == 10)
    handles.append(await app.send(pay, 0))
    go.set()
    await asyncio.gather(*map(app.result, handles))


async def test_a_line_with_stopped_workers_is_reported_and_stays_in_order(cli, app, locks):
    pay = payments(app, ran := [], rule(locks, ordered=True, order_timeout=1))
    handles = [await app.send(pay, n) for n in range(20)]
    (problem,) = await problems(cli)  # which takes longer than order_timeout
    assert "20 in this line" in problem["text"] and "start" in problem["remedy"].lower()
    assert await locks.backlog() == []  # they are in the framework's queue, and none is parked
    await app.start_worker()
    await asyncio.gather(*map(app.result, handles))
    assert ran == list(range(20))


async def test_show_names_a_queue_that_nobody_serves(paste, standstill, app, locks):
    pay = payments(app, ran := [], rule(locks))
    await app.start_worker()
    async with locks.lock("k"):
        handle = await app.send(pay, 0)
        await parked(locks, 1)
        await app.stop_workers()
    found = await standstill()
    assert found["reason"] == "no_worker"
    await paste(found["command"])
    await app.start_worker()
    with pytest.raises(JobSkipped):
        await app.result(handle)
    assert not ran


async def test_show_names_a_retry_that_keeps_its_place(paste, standstill, app, locks, framework):
    if framework != "arq":
        pytest.skip("Taskiq's Redis brokers cannot delay")
    from arq import Retry

    @app.job(rule(locks, ordered=True), tries=2)
    async def pay(n: int):
        if n == 0:
            raise Retry(defer=90)

    _, second = await app.send(pay, 0), await app.send(pay, 1)
    await app.start_worker()
    found = await standstill()
    assert found["reason"] == "retry" and "due in" in found["text"]
    await paste(found["command"])
    await app.result(second)


async def test_show_names_a_job_that_finds_no_slot(paste, standstill, make_app, locks):
    app, started, done = make_app(slots=1), asyncio.Event(), asyncio.Event()
    pay = payments(app, [], rule(locks))

    @app.job()
    async def hog():
        started.set()
        await done.wait()

    await app.start_worker()
    async with locks.lock("k"):
        handle = await app.send(pay, 0)
        await parked(locks, 1)
        await app.send(hog)
        await started.wait()
    try:
        found = await standstill()
        assert found["reason"] == "absent" and "no free slot" in found["text"]
        await paste(found["command"])
    finally:
        done.set()
    await app.result(handle)  # it still runs


@real
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
async def test_a_line_goes_on_after_its_worker_has_gone(
    cli, paste, spawn, server, make_app, make_locks, framework, how
):
    if (framework, how) == ("taskiq", signal.SIGTERM):
        pytest.skip("Taskiq waits for the task")
    app = make_app(locks := make_locks(ttl=2))
    pay = payments(app, ran := [], rule(locks, ordered=True), tries=3)
    await app.start()
    worker = spawn(app.stock_worker(APP, environment(framework, server.url, ttl=2) | {"HANG": ""}))
    handles = [await app.send(pay, n) for n in range(3)]
    await worker.says("paying 0")
    await parked(locks, 2)
    worker.signal(how)
    await worker.exited()
    await app.start_worker()
    if framework == "taskiq":  # its broker delivers it again only after idle_timeout
        (problem,) = await until(lambda: problems(cli))
        assert "killed" in problem["text"]
        await paste(problem["command"])
    await app.result(handles[-1])
    assert ran == ([0, 1, 2] if framework == "arq" else [1, 2])


@pytest.mark.parametrize("ordered", [False, True])
async def test_a_hot_key_that_moves_passes_doctor(cli, app, locks, ordered):
    @app.job(rule(locks, ordered=ordered))
    async def pay():
        await asyncio.sleep(0.02)  # short enough that the next jobs are called early

    async def keep_it_hot():
        while hot:
            await app.result(await app.send(pay))

    await app.start_worker()
    hot, senders = True, [asyncio.create_task(keep_it_hot()) for _ in range(10)]
    try:
        assert [await problems(cli) for _ in range(2)] == [[], []]
    finally:
        hot = False
        await asyncio.gather(*senders)


@real
async def test_requeue_gives_parked_tasks_to_a_worker_without_the_middleware(
    taskiq_only, cli, cli_process, server, make_app, locks
):
    new, old, ran = make_app(), make_app(middleware=False, slots=1), []
    pay = payments(new, ran, rule(locks, ordered=True))
    payments(old, ran)
    await new.start_worker()
    async with locks.lock("k"):
        handles = [await new.send(pay, n) for n in range(30)]
        await parked(locks, 30)
        await new.stop_workers()
    env = environment("taskiq", server.url, middleware=False)
    status, said = await cli_process("requeue", f"{APP}:entry", env=env)
    assert status == 0 and "requeued 30" in said
    await old.start_worker()
    await asyncio.gather(*map(old.result, handles))
    assert ran == list(range(30)) and await locks.backlog() == []
    assert (await cli_process("requeue", f"{APP}:entry", env=env))[0] == 1
    (problem,) = await problems(cli)
    assert "'k' stands still" in problem["text"]
    assert "30 passed over" in (await cli("skip", "k", "--all"))[1]
    assert await is_free(locks, "k")


@real
@pytest.mark.parametrize("ordered", [False, True])
async def test_requeue_brings_tasks_from_a_queue_that_has_moved(
    taskiq_only, cli_process, server, make_app, locks, ordered
):
    before, after, ran = make_app(queue="before"), make_app(queue="after"), []
    pay = payments(before, ran, locks.unique("{n}"), rule(locks, ordered=ordered))
    payments(after, ran, locks.unique("{n}"), rule(locks, ordered=ordered))
    await before.start_worker()
    async with locks.lock("k"):
        handles = [await before.send(pay, n) for n in range(30)]
        await parked(locks, 30)
        await before.stop_workers()
    await after.start_worker()
    (backlog,) = await locks.backlog()
    words = ("requeue", f"{APP}:entry", "--from", backlog.queue)

    down = f"redis://:hunter2@127.0.0.1:{free_port()}"
    for broker in ("stream", "list"):  # one fails as it starts, and the other as it sends
        env = environment("taskiq", down, locks_url=server.url, broker=broker)
        status, said = await cli_process(*words, env=env)
        assert (status, said.count("\n")) == (69, 1) and "hunter2" not in said, said

    status, said = await cli_process(*words, env=environment("taskiq", server.url, queue="after"))
    assert status == 0 and "requeued 30" in said
    await asyncio.gather(*map(after.result, handles))
    assert (ran if ordered else sorted(ran)) == list(range(30))


def logged(caplog, start):
    return [text for text in caplog.messages if text.startswith(start)]


async def test_repeated_skips_are_summarised_and_events_are_not(app, locks, events, caplog):
    pay = payments(app, [], locks.unique("{n}"))
    handle = await app.send(pay, 1)
    for _ in range(200):
        await app.send(pay, 1)

    def counted():
        _, *summaries = logged(caplog, "skipped")
        return 1 + sum(int(text.split()[1]) for text in summaries)

    await until(lambda: counted() == 200)
    lines = logged(caplog, "skipped")
    assert len(lines) < 10 and all("'unique:pay:1'" in text for text in lines)
    assert len(events.named("skipped")) == 200
    await app.start_worker()
    await app.result(handle)


async def test_a_flood_of_blocked_jobs_logs_the_key_and_its_line(app, locks, events, caplog):
    caplog.set_level("INFO", "aiolocks")
    pay = payments(app, ran := [], rule(locks))
    await app.start_worker()
    async with locks.lock("k"):
        for n in range(150):
            await app.send(pay, n)
        await until(lambda: "'k' is busy, with 150 in line" in caplog.text)
    await until(lambda: len(ran) == 150)
    assert len(logged(caplog, "deferred")) < 10
    assert {event.position for event in events.named("deferred")} == set(range(1, 151))
