"""`queues`, `skip`, `drop` and `requeue`: seeing parked jobs, and mending their lines."""

import json
import pkgutil
import sys
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..leases import operator
from ..locks import Locks, space_of
from ..store.replies import InLine
from .text import complain, duration, out_of_line, safe, table

JOBS_NAMED = 20


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("queues", help="count the parked jobs of each queue")
    parser.add_argument("--json", action="store_true", help="print an array of objects")
    parser.set_defaults(handler=list_queues)

    parser = commands.add_parser("skip", help="pass over the absent job at the head of a line")
    parser.add_argument("key")
    parser.add_argument("--all", action="store_true", help="and every other that has not come")
    parser.set_defaults(handler=skip)

    parser = commands.add_parser("drop", help="cancel the jobs in a line")
    parser.add_argument("key")
    parser.add_argument("--job", metavar="ID", help="only this one")
    parser.set_defaults(handler=drop)

    parser = commands.add_parser("requeue", help="give parked Taskiq messages back to a broker")
    parser.add_argument("broker", metavar="MODULE:BROKER")
    text = "the name that they are parked under (default: the broker's own)"
    parser.add_argument("--from", dest="queue", metavar="QUEUE", help=text)
    parser.set_defaults(handler=requeue)


async def list_queues(locks: Locks, args: Namespace) -> int:
    found = await locks.backlog()
    if args.json:
        print(json.dumps([asdict(each) for each in found]))
    elif found:
        rows = [(e.queue, e.parked, duration(e.oldest), "yes" if e.served else "NO") for e in found]
        print(*table([("QUEUE", "PARKED", "OLDEST", "SERVED"), *rows]), sep="\n")
    else:
        complain(f"no job is parked in the namespace {args.namespace!r}")
    return 0


async def skip(locks: Locks, args: Namespace) -> int:
    outside = await operator.count_out_of_line(space := space_of(locks), args.key)
    jobs = await operator.skip(space, args.key, args.all)
    nothing = f"no absent job holds up the line for {args.key!r}"
    return _report("passed over", jobs, "Each still runs if it turns up.", nothing, outside)


async def drop(locks: Locks, args: Namespace) -> int:
    outside = await operator.count_out_of_line(space := space_of(locks), args.key)
    jobs = await operator.drop(space, args.key, args.job)
    which = "job" if args.job is None else f"job {args.job!r}"
    nothing = f"no {which} is in the line for {args.key!r}"
    return _report("dropped", jobs, "A worker ends each as skipped.", nothing, outside)


async def requeue(locks: Locks, args: Namespace) -> int:
    sys.path.insert(0, str(Path.cwd()))  # as `taskiq worker` does
    try:
        from ..integrations.taskiq import requeue as taskiq

        broker = pkgutil.resolve_name(args.broker)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot import {args.broker!r}: {error}") from None
    broker, space = broker() if callable(broker) else broker, space_of(locks)
    own_queue = taskiq.queue_of(broker, space)
    if (queue := args.queue or own_queue) is None:
        raise ValueError("this broker's queue has no name: give --from (see `aiolocks queues`)")
    sent, running = await taskiq.requeue(space, broker, queue)
    if not (sent or running):
        complain(f"nothing is parked under {queue!r} (see `aiolocks queues`)")
        return 1
    print(
        safe(f"requeued {sent} from {queue}")
        + f", and left {running} that a worker has" * bool(running)
    )
    return 0


def _report(verb: str, jobs: list[InLine], consequence: str, nothing: str, outside: int) -> int:
    for each in jobs[:JOBS_NAMED]:
        print(safe(f"{verb} {each.job}, job {each.job_id}"))
    if jobs:
        print(f"{len(jobs)} {verb}. {consequence}")
    else:
        complain(f"{nothing} (see `aiolocks show`)")
    if outside:
        complain(out_of_line(outside))
    return 0 if jobs else 1
