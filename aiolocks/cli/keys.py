"""`list`, `show` and `release`."""

import json
from argparse import Namespace
from dataclasses import asdict
from typing import Any

from ..leases import operator
from ..locks import Locks, space_of
from ..snapshot import Holder, Snapshot
from .standstill import explain
from .text import (
    HEADINGS,
    command,
    complain,
    duration,
    holder_rows,
    out_of_line,
    safe,
    table,
    usage,
)

LINE_SHOWN = 50

_WAITER_FIELDS = ("state", "process", "job", "job_id", "queue", "waited", "ordered")


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("list", help="list locks, claims and rates")
    parser.add_argument("pattern", nargs="?", default="*", help="a Redis glob pattern")
    parser.add_argument("--json", action="store_true", help="print an array of objects")
    parser.set_defaults(handler=list_keys)

    parser = commands.add_parser("show", help="show one key's holders and its line")
    parser.add_argument("key")
    parser.add_argument("--json", action="store_true", help="print an object")
    parser.set_defaults(handler=show)

    parser = commands.add_parser(
        "release", help="free one lock, claim or rate; exit 1 if it was free"
    )
    parser.add_argument("key", help="the exact name, never a pattern")
    parser.add_argument("--token", help="free only this holder")
    parser.set_defaults(handler=release)


async def list_keys(locks: Locks, args: Namespace) -> int:
    found = sorted([each async for each in locks.scan(args.pattern)], key=lambda each: each.key)
    if args.json:
        print(json.dumps([_as_object(each) for each in found]))
    elif found:
        print("\n".join(table([HEADINGS, *(row for each in found for row in holder_rows(each))])))
    else:
        where = f"in the namespace {args.namespace!r}"
        complain(f"no lock, claim or rate matches {args.pattern!r} {where}")
    return 0


async def show(locks: Locks, args: Namespace) -> int:
    snapshot = await locks.inspect(args.key)
    where = await operator.find_line(space := space_of(locks), args.key)
    fronts = await operator.fronts(space, [where], LINE_SHOWN)
    standstill, line = next(iter(await explain(space, fronts)), None), fronts[where][:LINE_SHOWN]
    outside = await operator.count_out_of_line(space, args.key)
    if args.json:
        waiters = [{name: getattr(each, name) for name in _WAITER_FIELDS} for each in line]
        details = {"line": waiters, "standstill": standstill and standstill._asdict()}
        print(json.dumps(_as_object(snapshot) | details | {"out_of_line": outside}))
        return 0
    if not (snapshot.in_use or snapshot.waiting):
        print(safe(f"{args.key}: no lock, claim, rate or line has this name (see `aiolocks list`)"))
        return 0
    state = usage(snapshot) or f"{len(snapshot.holders)} holding"
    print(f"{safe(args.key)}: {state}, {snapshot.waiting} waiting")
    if snapshot.holders:
        rows = [
            (each.token, each.fence, *row[1:-1])
            for each, row in zip(snapshot.holders, holder_rows(snapshot), strict=True)
        ]
        print("", *table([("TOKEN", "FENCE", *HEADINGS[1:-1]), *rows]), sep="\n")
    if line:
        rows = [(place, *each[:5], duration(each.waited)) for place, each in enumerate(line, 1)]
        headings = ("PLACE", "STATE", "LAST SEEN IN", "JOB", "JOB ID", "QUEUE", "WAITED")
        print("", *table([headings, *rows]), sep="\n")
    if line and (more := snapshot.waiting - outside - len(line)) > 0:
        print(f"and {more} more")
    if outside:
        print("", out_of_line(outside), sep="\n")
    if standstill is not None:
        print("", safe(f"It stands still: {standstill.text}"), standstill.remedy, sep="\n")
        print(f"  {standstill.command}")
    return 0


async def release(locks: Locks, args: Namespace) -> int:
    removed = await operator.force_release(space := space_of(locks), args.key, args.token)
    for holder in removed.holders:
        print(safe(f"released {args.key}, held by {holder} for {duration(holder.age)}"))
    if state := usage(removed):
        print(safe(f"reset {args.key}, which was at {state}"))
    if not removed.in_use:
        by = " by that token" if args.token else ""
        hint = " (see `aiolocks list`)"
        if not args.token and await operator.to_skip(space, args.key, every=False):
            hint = f", but {removed.waiting} wait for it. To pass over the first: "
            hint += command(space, "skip", args.key)
        elif not args.token and (outside := await operator.count_out_of_line(space, args.key)):
            hint = f". {out_of_line(outside)}"
        complain(f"{args.key!r} is not held{by}{hint}")
    return 0 if removed.in_use else 1


def _as_object(snapshot: Snapshot) -> dict[str, object]:
    # dataclasses.asdict copies deeply, and would double the time for a long list.
    holders = [
        {name: getattr(each, name) for name in Holder.__slots__} for each in snapshot.holders
    ]
    found: dict[str, object] = {
        "key": snapshot.key,
        "holders": holders,
        "waiting": snapshot.waiting,
    }
    if snapshot.windows or snapshot.paused_for:
        found |= {"windows": list(map(asdict, snapshot.windows)), "paused_for": snapshot.paused_for}
    return found
