"""Jobs on stock workers."""

import asyncio
import random
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from testbed.apps import FRAMEWORKS, environment, stock_workers
from testbed.processes import until
from testbed.proxy import Proxy

from . import worker
from .rows import Row, column, in_turns
from .worker import NO_LOCK, OURS, RETRY_LATER, WAIT_IN_SLOT

FRAMEWORK = FRAMEWORKS[0]
NAME = {"arq": "ARQ", "taskiq": "Taskiq"}[FRAMEWORK]
PEER_SECONDS = 12  # the slow ways are judged on this much of their run


@asynccontextmanager
async def station(server, way, count=2, url=None, **options):
    """Fresh workers, frozen so that a queue can be filled before they start on it."""
    server.client.flushall()
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        options["middleware"] = way == OURS
        extra = {"BENCH_WAY": way, "BENCH_LOG": str(log)}
        env = environment(FRAMEWORK, url or server.url, **options) | extra
        app = worker.build(environment(FRAMEWORK, server.url, **options) | extra)
        app.log, app.stock = log, await stock_workers(count, worker.__name__, env)
        try:
            for n in range(10):
                await app.send(app.jobs["plain"], f"warm-up:{n}", "warm-up", 0, 0)
            await until(lambda: log.read_text().count("warm-up") == 10)
            await asyncio.sleep(0.3)
            for each in app.stock:
                each.freeze()
            yield app
        finally:
            for each in app.stock:
                each.kill()
            await app.close()


async def drain(app, count, seconds=300, trickle=False, backlog=0):
    """Lets the workers run until `count` hot jobs are done, and reads what they recorded."""
    app.log.write_text("")
    for each in app.stock:
        each.thaw()

    async def other_keys():
        for n in range(10**6):
            await app.send(app.jobs["plain"], f"other:{n}", "other", 0.005, time.monotonic())
            sent.append(time.monotonic())
            await asyncio.sleep(0.1)

    sent = []
    others = asyncio.create_task(other_keys() if trickle else asyncio.sleep(0))
    with suppress(TimeoutError):
        await until(lambda: app.log.read_bytes().count(b"hot") >= count, seconds, every=0.1)
    others.cancel()
    await asyncio.wait([others])
    for each in app.stock:
        each.freeze()
    rows, by_pid = defaultdict(list), defaultdict(list)
    for kind, *fields in map(str.split, app.log.read_text().splitlines()):
        asked, began, ended, pid, cpu = map(float, fields)
        rows[kind].append((asked, began, ended))
        by_pid[pid].append(cpu)
    hot, stopped = rows["hot"], time.monotonic()
    last = max(row[2] for row in hot) if len(hot) >= count else stopped
    cpu = sum(times[-1] - times[0] for times in by_pid.values())
    # One that has not started yet has waited at least until now.
    waits = [began - asked for asked, began, _ in rows["other"]]
    waits += [stopped - asked for asked in sent[len(waits) :]]
    return {
        "rate": len(hot) / (last - min(row[1] for row in hot)),
        "cpu": cpu * 1000 / len(hot),
        "pickups": (len(rows["pick-up"]) - len(sent) - backlog) / len(hot),
        "others": statistics.median(waits or [0]),
    }


async def hot_run(
    server, way, durations, *, job="plain", keys=1, backlog=0, trickle=False, **options
):
    async with station(server, way, **options) as app:
        if job == "alone":
            await app.send(app.jobs["alone"], durations)
        for n, seconds in enumerate(durations if job != "alone" else ()):
            await app.send(app.jobs[job], f"key:{n % keys}", "hot", seconds, 0)
        for n in range(backlog):
            await app.send(app.jobs["plain"], f"backlog:{n}", "backlog", 1, 0)
        return await drain(
            app, len(durations), 300 if way == OURS else PEER_SECONDS, trickle, backlog
        )


async def hot_key(server):
    run, jobs = partial(hot_run, server), [0.005] * 1000
    ways = {way: partial(run, way, jobs, trickle=True) for way in (OURS, RETRY_LATER, WAIT_IN_SLOT)}
    ways["alone"] = partial(run, OURS, jobs[:300], job="alone")
    if FRAMEWORK == "taskiq":
        ways["backlog"] = partial(run, OURS, jobs, backlog=500)
    runs = await in_turns(ways, 3, warm_up=False)
    work, rate = f"{NAME}, 1,000 jobs of 5 ms on one key", lambda way: column(runs[way], "rate")
    yield Row(work, "/s", rate(OURS), "the body alone", rate("alone"), 0.8)
    if FRAMEWORK == "taskiq":
        yield Row(
            f"{work}, with 500 others", "/s", rate("backlog"), "the body alone", rate("alone"), 0.8
        )
    for peer, faster in ((RETRY_LATER, 6), (WAIT_IN_SLOT, 3)):
        yield Row(work, "/s", rate(OURS), peer, rate(peer), faster if FRAMEWORK == "arq" else None)
        cpu = (column(runs[OURS], "cpu"), peer, column(runs[peer], "cpu"))
        yield Row(
            f"{work}: worker CPU", "ms a job", *cpu, 3 if FRAMEWORK == "taskiq" else None, True
        )
    yield Row(f"{work}: pick-ups", "a job", column(runs[OURS], "pickups"), "", None, 2.1, True)
    yield Row(
        f"{work}: other keys' median wait", "s", column(runs[OURS], "others"), "", None, 0.5, True
    )


# ARQ's stock polling reads 200 jobs a second, which would hide any cost.
UNTHROTTLED = {"arq": {"poll_delay": 0.001}, "taskiq": {}}[FRAMEWORK]


async def free_lock(server):
    async def run(app, count, seconds):
        for n in range(count):
            await app.send(app.jobs["plain"], f"key:{n}", "hot", seconds, 0)
        return (await drain(app, count))["rate"]

    settings = [("", {}, 1500, (0, 0.005))]
    if FRAMEWORK == "arq":
        settings = [("", {}, 300, (0,)), (", `poll_delay=0.001`", UNTHROTTLED, 1500, (0, 0.005))]
    for remark, options, count, durations in settings:
        async with (
            station(server, NO_LOCK, 1, queue="theirs", **options) as theirs,
            station(server, OURS, 1, queue="ours", **options) as ours,
        ):
            await theirs.start()  # the second station emptied the server
            for seconds in durations:
                apps = {"ours": ours, "theirs": theirs}
                rates = await in_turns({n: partial(run, apps[n], count, seconds) for n in apps})
                work = f"{NAME}, a job of {seconds * 1000:g} ms whose lock is free{remark}"
                yield Row(work, "/s", rates["ours"], NO_LOCK, rates["theirs"], 0.85)


async def parked_memory(server):
    async with station(server, OURS) as app:
        for n in range(2001):
            await app.send(app.jobs["plain"], "key", "hot", 0 if n else 60, 0)
        for each in app.stock:
            each.thaw()
        await until(
            lambda: sum(map(server.client.hlen, server.client.keys("*:waiters:*"))) >= 1990, 60, 0.5
        )
        names = server.client.keys("aiolocks:*")
        size = sum(server.client.memory_usage(name, samples=0) or 0 for name in names)
        if FRAMEWORK == "taskiq":  # the label that we add to it counts as ours
            bare = app.jobs["plain"].kicker()._prepare_message("key", "hot", 0, 0)
            size -= 2000 * len(app.broker.formatter.dumps(bare).message)
    work = f"{NAME}, Redis memory for a parked job, beyond its message"
    yield Row(work, "bytes", [size / 2000], target=1000, lower_is_better=True)


async def wide(server):
    chance, run = random.Random(5), partial(hot_run, server, OURS)
    even, uneven = [0.005] * 500, [min(chance.lognormvariate(-5, 1.5), 0.5) for _ in range(250)]
    with Proxy(server.port) as proxy:
        proxy.delay = 0.001
        cases = {
            "10,000 jobs on one key": (even * 20, 1, {}),
            "ordered jobs on one key": (even, 1, {"job": "ordered"}),
            "`limit=4`, jobs of 20 ms": ([0.02] * 600, 4, {"job": "limited"}),
            "jobs of 200 ms on one key": ([0.2] * 20, 1, {}),
            "uneven jobs on one key": (uneven, 1, {}),
            "one key, 1 ms of added latency": (even, 1, {"url": proxy.url}),
        }
        for work, (durations, lanes, options) in cases.items():
            alone = await run(durations[:300], job="alone")
            ours = await run(durations, **options)
            peer = "the body alone" + f", {lanes} at once" * (lanes > 1)
            yield Row(f"{NAME}, {work}", "/s", [ours["rate"]], peer, [alone["rate"] * lanes])
    ours, theirs = [
        await hot_run(server, way, even * 4, keys=50, **UNTHROTTLED) for way in (OURS, WAIT_IN_SLOT)
    ]
    yield Row(f"{NAME}, 50 hot keys", "/s", [ours["rate"]], WAIT_IN_SLOT, [theirs["rate"]])
