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
RATE, PER, QUIET, MAX_DELAY = 14, 2, 0.3, 1


class Definition(NamedTuple):
    """What a deploy changes."""

    version: int = 0  # part of every key
    limit: int = LIMITS[0]


class Kind(NamedTuple):
    rules: list
    limit: int = 1
    ordered: bool = False
    keys: int = 3  # how many records its jobs work on
    keys_per_job: int = 1  # a job's key names them all, as in "2+0"
    per: float = 0  # if it is a rate, whose `limit` is on the starts in this many seconds
    debounced: bool = False


def kinds(locks, definition):
    """A new kind of job is one more entry here, and a rule in the checker if it promises more."""
    overlap, key = locks.without_overlapping, f"v{definition.version}:{{key}}"

    def both(key):
        return [f"v{definition.version}:{each}" for each in key.split("+")]

    return {
        "unique": Kind([locks.unique(key), overlap(key)]),
        "overlapping": Kind([overlap(key)]),
        "limited": Kind([overlap(key, limit=definition.limit)], definition.limit, keys=1),
        "ordered": Kind([overlap(key, ordered=True, order_timeout=ORDER_TIMEOUT)], ordered=True),
        "rated": Kind([locks.rate_limited(key, limit=RATE, per=PER)], RATE, keys=1, per=PER),
        "debounced": Kind([locks.debounced(key, quiet=QUIET, max_delay=MAX_DELAY)], debounced=True),
        "paired": Kind([overlap(both)], keys=5, keys_per_job=2),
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
        if event.name == "skipped" and event.reason == "superseded":
            record("superseded", id=event.job_id, holder=event.holder_job_id)
        elif event.name in ("skipped", "overtaken", "lost"):
            record(event.name, id=event.job_id, holder=getattr(event, "holder_job_id", None))
        elif event.name == "deferred":
            record("deferred", id=event.job_id, reason=event.reason, delay=event.delay)

    def leases_of(name, kind, key):
        if kind.keys_per_job > 1:
            return [current_lease(lock_name(name, definition.version, k)) for k in key.split("+")]
        return [] if kind.per else [current_lease()]

    def define(name, kind):
        async def job(key: str, seconds: float, fails_once: bool):
            leases, began = leases_of(name, kind, key), time.monotonic()
            lock, fence = (leases[0].key, leases[0].fence) if leases else (name, None)
            held = {"id": app.job_id, "key": lock, "fence": fence}
            held |= worker | {"limit": kind.limit, "per": kind.per}
            while True:
                # The time is read first, so the lease was good then if it is good afterwards.
                now = time.monotonic()
                if not any(lease.lost for lease in leases):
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
        keys = chance.sample(range(app.kinds[kind].keys), app.kinds[kind].keys_per_job)
        key = "+".join(f"{name if ordered else ''}{each}" for each in keys)
        seconds = 2 if chance.random() < 0.005 else chance.expovariate(30)
        sent = {"ordered": ordered, "debounced": app.kinds[kind].debounced, "version": version}
        app.record("sending", id=job_id, kind=kind, key=key, **sent)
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
