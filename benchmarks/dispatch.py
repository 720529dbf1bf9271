"""Sending jobs."""

import asyncio
import itertools
import logging
import time
from contextlib import suppress
from functools import partial

from aiolocks import Locks
from testbed.apps import app_class

from .rows import SLICE, Row, in_turns
from .stations import FRAMEWORK, NAME

serials = itertools.count()


async def sends_a_second(server, send, argument, at_once=100):
    server.client.flushall()
    count, began = 0, time.perf_counter()
    while (took := time.perf_counter() - began) < SLICE:
        sends = [send(argument()) for _ in range(at_once)]
        await (asyncio.gather(*sends) if at_once > 1 else sends[0])
        count += at_once
    return count / took


def sender(server, rule=None, **options):
    locks = Locks(server.url)
    app = app_class(FRAMEWORK)(server.url, locks, middleware=rule is not None, **options)

    async def job(value: int):
        pass

    # On ARQ, `send` goes through a Dispatcher, which is faster than ARQ's own call.
    send = app.send_around if FRAMEWORK == "arq" and rule is None else app.send
    return partial(send, app.job(*[rule(locks)] if rule else [])(job))


async def compare(server, work, ours, peer, theirs, argument, target=None, rounds=5, **options):
    both = {"ours": ours, "theirs": theirs}
    rates = await in_turns(
        {
            name: partial(sends_a_second, server, send, argument, **options)
            for name, send in both.items()
        },
        rounds,
    )
    return Row(f"{NAME}, {work}", "/s", rates["ours"], peer, rates["theirs"], target)


async def unique(server):
    logging.basicConfig(filename="/dev/null")  # both sides log each duplicate
    ours, peer, theirs = sender(server, Locks.unique), "plain `enqueue_job`", sender(server)
    targets = (0.75, 1.3)
    if FRAMEWORK == "taskiq":
        from taskiq_deduplication import DuplicateTaskError, RedisDeduplicationMiddleware

        middleware = RedisDeduplicationMiddleware(f"{server.url}?max_connections=2000")
        peer, targets, send = (
            "taskiq-deduplication",
            (1.1, 2),
            sender(server, middlewares=[middleware]),
        )
        await middleware.startup()

        async def theirs(value):
            with suppress(DuplicateTaskError):
                await send(value)

    for how, argument, at_once, target in (
        ("one at a time", serials.__next__, 1, targets[0]),
        ("100 at once", serials.__next__, 100, targets[1]),
        ("100 duplicates at once", int, 100, None),
    ):
        work = f"unique dispatch, {how}"
        yield await compare(server, work, ours, peer, theirs, argument, target, at_once=at_once)
