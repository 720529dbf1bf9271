"""Jobs on stock workers."""

import time
from contextlib import AsyncExitStack
from functools import partial

from testbed.proxy import Proxy

from .rows import SLICE, Row, column, in_turns, sized
from .stations import FRAMEWORK, NAME, docket_station, station
from .worker import NO_LOCK, OURS, RETRY_LATER, WAIT_IN_SLOT

ALONE = "the body alone"
# ARQ's stock polling starts under 300 jobs a second, which would hide any cost.
UNTHROTTLED = {"arq": {"poll_delay": 0.001}, "taskiq": {}}[FRAMEWORK]


async def on_free_keys(workers, job, count, seconds=0):
    for n in range(count):
        await workers.send(job, f"key:{n}", "hot", seconds)
    return (await workers.drain(count))["rate"]


async def on_one_key(workers, count, trips=0, at_most=None):
    for _ in range(count):
        await workers.send("plain", "key", "hot", 0.005, trips)
    return await workers.drain(count, at_most)


async def alone(workers, count, trips):
    await workers.send("alone", count, 0.005, trips)
    return await workers.drain(count)


async def free_lock(server):
    async with (
        station(server, NO_LOCK, 1, queue="theirs", **UNTHROTTLED) as theirs,
        station(server, OURS, 1, queue="ours", **UNTHROTTLED) as ours,
    ):
        for seconds in (0, 0.005):
            run = partial(on_free_keys, job="plain", count=sized(800), seconds=seconds)
            both = {OURS: partial(run, ours), NO_LOCK: partial(run, theirs)}
            rates = await in_turns(both, 3, warm_up=not seconds)
            work = f"{NAME}, a job of {seconds * 1000:g} ms whose lock is free"
            yield Row(work, "/s", rates[OURS], NO_LOCK, rates[NO_LOCK], 0.85)


async def against_the_body(server, url, count, remark, target):
    async with AsyncExitStack() as stack:
        ours = await stack.enter_async_context(station(server, OURS, url=url))
        for trips, body in ((0, "5 ms"), (2, "5 ms and two round trips")):
            ways = {
                OURS: partial(on_one_key, ours, count, trips),
                ALONE: partial(alone, ours, sized(100), trips),
            }
            if trips and FRAMEWORK == "taskiq":  # the environment that has Docket
                docket = await stack.enter_async_context(docket_station(server, url))
                ways["Docket"] = partial(on_one_key, docket, count, trips)
            runs = await in_turns(ways, 3, warm_up=False)
            rates, work = column(runs.pop(OURS), "rate"), f"{NAME}, one key, jobs of {body}{remark}"
            for peer, theirs in runs.items():
                wanted = target if peer == ALONE else None
                yield Row(work, "/s", rates, peer, column(theirs, "rate"), wanted)


async def hot_key(server):
    async for row in against_the_body(server, server.url, sized(300), "", 0.85):
        yield row


async def hot_key_far(server):
    with Proxy(server.port) as proxy:
        proxy.delay, remark = 0.001, ", 1 ms of added latency"
        async for row in against_the_body(server, proxy.url, sized(150), remark, 0.7):
            yield row


async def by_hand(server):
    runs, count = {}, sized(500)
    for way in (OURS, RETRY_LATER, WAIT_IN_SLOT):
        server.client.flushall()
        async with station(server, way) as workers:
            at_most = None if way == OURS else max(15 * SLICE, 2)
            runs[way] = await on_one_key(workers, count, at_most=at_most)
    ours, work = runs.pop(OURS), f"{NAME}, {count} jobs of 5 ms on one key"
    for peer, theirs in runs.items():
        yield Row(work, "/s", [ours["rate"]], peer, [theirs["rate"]])
        cpu = ([ours["cpu"]], peer, [theirs["cpu"]])
        yield Row(f"{work}: worker CPU", "ms a job", *cpu, lower_is_better=True)


async def behind_a_flood(server, way, count):
    """Seconds to send the flood, and from the workers' start to that of the job behind it."""
    server.client.flushall()
    async with station(server, way) as workers:
        await workers.send("plain", "key", "holder", 600)
        await workers.send("plain", "another", "marker", 0.2)  # ends after the holder has begun
        await workers.work_until("marker", 1)
        began = time.monotonic()
        for _ in range(count):
            await workers.send("plain", "key", "flood", 0)
        await workers.send("plain", "another", "behind", 0)
        sent = time.monotonic()
        await workers.work_until("behind", 1)
        if way == OURS and "flood" in workers.log.read_text():
            raise RuntimeError("the flood was not blocked")
        return sent - began, workers.take_records("behind")[0][0] - sent


async def flood(server):
    count, target = sized(5000), {"arq": 3, "taskiq": 1.2}[FRAMEWORK]
    ours, theirs = [await behind_a_flood(server, way, count) for way in (OURS, NO_LOCK)]
    work, peer = f"{NAME}, a job behind {count:,} blocked ones", "as many empty ones"
    yield Row(f"{work}: its wait", "s", [ours[1]], peer, [theirs[1]], target, True)
    yield Row(f"{work}: sending them", "s", [ours[0]], peer, [theirs[0]], None, True)
