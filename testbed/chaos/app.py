"""The jobs and producers of a chaos run. Each appends what it sees to one history file."""

import asyncio
import atexit
import itertools
import json
import logging
import os
import pickle
import random
import sys
import time
from functools import partial

from aiolocks.store import script

from ..apps import from_environment
from ..promises.declarations import Application, Call, Kind, Rule
from ..promises.program import Program, describe
from ..stacks import dump_on_signal

TTL = 1.5
# What a deploy changes: a part of every key, and a limit.
DEFINITIONS = list(itertools.product(range(3), (3, 2, 4)))


def kinds(spelling, limit):
    one, two, whole = f"v{spelling}:{{a}}", f"v{spelling}:{{b}}", f"v{spelling}:all"
    rules = {
        "unique": [Rule("unique", (one,)), Rule("lock", (one,), label=1)],
        "overlapping": [Rule("lock", (one,))],
        "limited": [Rule("lock", (whole,), limit=limit)],
        "ordered": [Rule("lock", (one,), order_timeout=30)],
        "rated": [Rule("rate", (whole,), limit=14, per=2)],
        "debounced": [Rule("debounce", (one,), quiet=0.3, max_delay=1)],
        "paired": [Rule("lock", (one, two))],
    }
    return {name: Kind(name, tuple(each), tries=8) for name, each in rules.items()}


APPLICATION = Application(TTL, tuple(kinds(*each) for each in DEFINITIONS))


def build(env):
    if "CHAOS_SABOTAGE" in env:  # a lock that admits one too many, for the checker to catch
        broken = script.source().replace(
            b"local taken = #holders + #turns", b"local taken = math.max(#holders + #turns - 1, 0)"
        )
        script.source = lambda: broken
    app, history = from_environment(env), os.open(env["CHAOS_HISTORY"], os.O_WRONLY | os.O_APPEND)

    def record(what, process=env.get("CHAOS_PROCESS"), **fields):
        line = json.dumps({"what": what, "at": time.monotonic(), "process": process, **fields})
        os.write(history, f"{line}\n".encode())

    def note_warning(entry):
        if entry.levelno >= logging.WARNING and entry.module == "trouble":
            record("warned", text=entry.getMessage())
        return True

    logging.getLogger("aiolocks").addFilter(note_warning)

    @app.job()
    async def nudge():
        pass

    version = int(env["CHAOS_VERSION"])
    app.program = Program(app, APPLICATION, version, record, lambda _: app.attempt - 1)
    app.nudge, app.record = nudge, record
    _on_each_result(app, partial(_record_end, record))
    return app


def _record_end(record, job_id, error):
    record("ended", id=job_id, **(describe(error) if error else {}))


def _on_each_result(app, call):
    if app.name == "arq":

        def serialize(data):
            if "r" in data:
                call(data["id"], None if data["s"] else data["r"])
            return pickle.dumps(data)

        app.settings["job_serializer"] = serialize
        return
    backend, set_result = app.broker.result_backend, app.broker.result_backend.set_result

    async def set_and_tell(task_id, result):
        await set_result(task_id, result)
        call(task_id, result.error)

    backend.set_result = set_and_tell


async def produce(app, seed):
    chance = random.Random(seed)
    for n in itertools.count():
        kind = chance.choice(list(app.program.jobs))
        a, b = chance.sample(range(5 if kind == "paired" else 3), 2)
        seconds = 2 if chance.random() < 0.005 else chance.expovariate(30)
        mishap = {"mishap": "retry", "mishaps": int(chance.random() < 0.05)}
        await app.program.make(Call(f"{seed}-{n}", kind, a=a, b=b, seconds=seconds, **mishap))
        await asyncio.sleep(chance.expovariate(20))


if __name__ == "__main__":
    asyncio.run(produce(build(os.environ), sys.argv[1]))
elif "CHAOS_HISTORY" in os.environ:
    dump_on_signal()
    worker = build(os.environ)
    atexit.register(worker.record, "exited")
    entry = worker.entry()
