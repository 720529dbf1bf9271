"""The jobs and producers of a chaos run. Each appends what it sees to one history file."""

import asyncio
import itertools
import json
import os
import random
import sys
import time

from aiolocks import current_lease
from aiolocks.store import script

from ..apps import from_environment

LIMIT, ORDER_TIMEOUT = 3, 30


def build(env):
    if "CHAOS_SABOTAGE" in env:  # a lock that admits one too many, for the checker to catch
        broken = script.source().replace(
            b"local taken = #holders + #turns", b"local taken = math.max(#holders + #turns - 1, 0)"
        )
        script.source = lambda: broken
    app, history = from_environment(env), os.open(env["CHAOS_HISTORY"], os.O_WRONLY | os.O_APPEND)
    locks = app.locks

    def record(what, **fields):
        line = json.dumps({"what": what, "at": time.monotonic(), **fields})
        os.write(history, f"{line}\n".encode())

    @locks.on("*")
    def on_event(event):
        if event.name in ("skipped", "overtaken", "lost"):
            record(event.name, id=event.job_id, holder=getattr(event, "holder_job_id", None))

    def define(kind, *rules, limit=1):
        async def job(key: str, seconds: float, fails_once: bool):
            lease, began = current_lease(), time.monotonic()
            held = {"id": app.job_id, "key": lease.key, "fence": lease.fence, "limit": limit}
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

        job.__name__ = kind
        return app.job(*rules, tries=8)(job)

    @app.job()
    async def nudge():
        pass

    overlap = locks.without_overlapping
    app.jobs = {
        "unique": define("unique", locks.unique("{key}"), overlap("{key}")),
        "overlapping": define("overlapping", overlap("{key}")),
        "limited": define("limited", overlap(limit=LIMIT), limit=LIMIT),
        "ordered": define("ordered", overlap("{key}", ordered=True, order_timeout=ORDER_TIMEOUT)),
    }
    app.nudge, app.record = nudge, record
    return app


async def produce(app, name, seed):
    chance = random.Random(seed)
    for n in itertools.count():
        kind, job_id = chance.choice(list(app.jobs)), f"{seed}-{n}"
        # Dispatch order is only defined for one sender, so ordered keys are not shared.
        key = f"{name if kind == 'ordered' else ''}{chance.randrange(3)}"
        seconds = 2 if chance.random() < 0.005 else chance.expovariate(30)
        app.record("sending", id=job_id, kind=kind, key=key)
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
    entry = build(os.environ).entry()
