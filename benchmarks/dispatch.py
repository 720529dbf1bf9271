"""Sending jobs."""

import asyncio
import itertools
import logging
import time
import uuid
from contextlib import suppress
from functools import partial

import pydantic

from aiolocks import Locks
from testbed.apps import app_class

from .jobs import FRAMEWORK, NAME
from .rows import Row, in_turns

serials = itertools.count()


class Order(pydantic.BaseModel):
    customer: uuid.UUID
    lines: list[dict[str, int]]


async def sends_a_second(server, send, argument, at_once=100):
    server.client.flushall()
    count, began = 0, time.perf_counter()
    while (took := time.perf_counter() - began) < 0.5:
        await asyncio.gather(*(send(argument()) for _ in range(at_once)))
        count += at_once
    return count / took


def sender(server, rule=None, hint=int, **options):
    locks = Locks(server.url)
    app = app_class(FRAMEWORK)(server.url, locks, middleware=rule is not None, **options)

    async def job(value: hint):
        pass

    send = partial(app.send, app.job(*[rule(locks)] if rule else [])(job))
    send.app = app
    return send


async def compare(server, work, ours, peer, theirs, argument, target=None, **options):
    both = {"ours": ours, "theirs": theirs}
    rates = await in_turns(
        {
            name: partial(sends_a_second, server, send, argument, **options)
            for name, send in both.items()
        }
    )
    return Row(f"{NAME}, {work}", "/s", rates["ours"], peer, rates["theirs"], target)


async def unique(server):
    logging.basicConfig(filename="/dev/null")  # both sides log each duplicate
    ours, peer, theirs = sender(server, Locks.unique), "plain `enqueue_job`", sender(server)
    targets = (0.85, None)
    if FRAMEWORK == "taskiq":
        from taskiq_deduplication import DuplicateTaskError, RedisDeduplicationMiddleware

        middleware = RedisDeduplicationMiddleware(f"{server.url}?max_connections=2000")
        peer, targets, send = (
            "taskiq-deduplication",
            (2, 2),
            sender(server, middlewares=[middleware]),
        )
        await middleware.startup()

        async def theirs(value):
            with suppress(DuplicateTaskError):
                await send(value)

    kinds = (("new", serials.__next__), ("duplicate", int))
    for (kind, argument), target in zip(kinds, targets, strict=True):
        work = f"unique dispatch, {kind}, 100 at a time"
        yield await compare(server, work, ours, peer, theirs, argument, target)
    work = "unique dispatch, new, one at a time"
    yield await compare(server, work, ours, peer, theirs, serials.__next__, at_once=1)


async def wide(server):
    plain, new = sender(server), serials.__next__
    ordered = sender(server, partial(Locks.without_overlapping, ordered=True))
    yield await compare(server, "ordered dispatch", ordered, "no lock", plain, new)
    for lines in (10, 100):
        order = lambda n=lines: Order(customer=uuid.uuid4(), lines=[{"sku": 1, "n": 2}] * n)  # noqa: E731
        for how, key in (("a field of", "{value.customer}"), ("all of", None)):
            ours = sender(server, partial(Locks.unique, key=key), Order)
            work = f"unique key from {how} a model of {lines} lines"
            yield await compare(server, work, ours, "no lock", plain, order)
    send = sender(server, Locks.unique)
    for size in (10, 100):

        async def one_by_one(_, size=size):
            for _ in range(size):
                await send(new())

        async def held(_):
            async with send.app.locks.hold_dispatches():
                await one_by_one(_)

        work = f"`hold_dispatches` blocks of {size} jobs"
        yield await compare(server, work, held, "not held", one_by_one, int, at_once=1)
