"""The jobs and producers of a chaos run. Each appends what it sees to one history file."""

import asyncio
import itertools
import json
import os
import random
import sys
import time
from typing import NamedTuple

from aiolocks import current_lease
from aiolocks.store import script

from ..apps import from_environment
from ..stacks import dump_on_signal

LIMITS, KEY_VERSIONS, ORDER_TIMEOUT = (3, 2, 4), 3, 30


class Definition(NamedTuple):
    """What a deploy changes."""

    version: int = 0  # part of every key
    limit: int = LIMITS[0]


class Kind(NamedTuple):
    rules: list
    limit: int = 1
    ordered: bool = False
    keys: int = 3  # how many records its jobs work on


def kinds(locks, definition):
    """A new kind of job is one more entry here, and a rule in the checker if it promises more."""
    overlap, key = locks.without_overlapping, f"v{definition.version}:{{key}}"
    return {
        "unique": Kind([locks.unique(key), overlap(key)]),
        "overlapping": Kind([overlap(key)]),
        "limited": Kind([overlap(key, limit=definition.limit)], definition.limit, keys=1),
        "ordered": Kind([overlap(key, ordered=True, order_timeout=ORDER_TIMEOUT)], ordered=True),
    }


def lock_name(kind, version, key):
    return f"{kind}:v{version}:{key}"


def build(env):
    if "CHAOS_SABOTAGE" in env:  # a lock that admits one too many, for the checker to catch
        broken = script.source().replace(
            b"local taken = #holders + #turns", b"local taken = math.max(#holders + #turns - 1, 0)"
        )
        script.source = lambda: broken
    app, history = from_environment(env), os.open(env["CHAOS_HISTORY"], os.O_WRONLY | os.O_APPEND)
    locks, definition = app.locks, Definition(*json.loads(env.get("CHAOS_DEFINITION", "[]")))
    worker = {**definition._asdict(), "bare": "CHAOS_BARE" in env}

    def record(what, **fields):
        line = json.dumps({"what": what, "at": time.monotonic(), **fields})
        os.write(history, f"{line}\n".encode())

    @locks.on("*")
    def on_event(event):
        if event.name in ("skipped", "overtaken", "lost"):
            record(event.name, id=event.job_id, holder=getattr(event, "holder_job_id", None))
        elif event.name == "deferred":
            record("deferred", id=event.job_id, reason=event.reason, delay=event.delay)

    def define(name, kind):
        async def job(key: str, seconds: float, fails_once: bool):
            lease, began = current_lease(), time.monotonic()
            held = {"id": app.job_id, "key": lease.key, "fence": lease.fence}
            held |= worker | {"limit": kind.limit}
            while True:
                # The time is read first, so the lease was good then if it is good afterwards.
                now = time.monotonic()
                if not lease.lost:
                    record("held", began=began, until=now, **held)
                if now > began + seconds:
                    break
                await asyncio.sleep(min(seconds, 0.1))
            if fails_once and app.attempt == 1:
                raise app.retry()
            record("done", id=app.job_id)

        job.__name__ = name
        return app.job(*kind.rules, tries=8)(job)

    @app.job()
    async def nudge():
        pass

    app.kinds = kinds(locks, definition)
    app.jobs = {name: define(name, kind) for name, kind in app.kinds.items()}
    app.nudge, app.record, app.definition = nudge, record, definition
    return app


async def produce(app, name, seed):
    chance = random.Random(seed)
    for n in itertools.count():
        kind, job_id = chance.choice(list(app.jobs)), f"{seed}-{n}"
        # Dispatch order is only defined for one sender, so ordered keys are not shared.
        ordered, version = app.kinds[kind].ordered, app.definition.version
        key = f"{name if ordered else ''}{chance.randrange(app.kinds[kind].keys)}"
        seconds = 2 if chance.random() < 0.005 else chance.expovariate(30)
        app.record("sending", id=job_id, kind=kind, key=key, ordered=ordered, version=version)
        try:
            handle = await app.send_as(job_id, app.jobs[kind], key, seconds, chance.random() < 0.05)
        except Exception as error:
            app.record("refused", id=job_id, error=repr(error))
        else:
            if app.id_of(handle) == job_id:
                app.record("accepted", id=job_id)
        await asyncio.sleep(chance.expovariate(20))


if __name__ == "__main__":
    asyncio.run(produce(build(os.environ), *sys.argv[1:]))
elif "CHAOS_HISTORY" in os.environ:
    dump_on_signal()
    entry = build(os.environ).entry()
