"""`watch`: a live view of the most contended keys."""

import asyncio
import shutil
import signal
import sys
import time
from argparse import Namespace
from contextlib import suppress
from typing import Any

from .. import clock
from ..errors import LockUnavailable
from ..leases import operator
from ..leases.scope import running_task
from ..locks import Locks, space_of
from ..snapshot import Snapshot
from .text import duration, safe, table, usage

REFRESH = 1.0
BAR = 12

# The alternate screen, with no cursor and no line wrapping, and the way back.
ENTER, LEAVE = "\x1b[?1049h\x1b[?25l\x1b[?7l", "\x1b[?7h\x1b[?25h\x1b[?1049l"
HOME, CLEAR_LINE, CLEAR_REST = "\x1b[H", "\x1b[2K", "\x1b[J"


def add_command(commands: Any) -> None:
    parser = commands.add_parser("watch", help="watch the most contended keys")
    parser.add_argument("pattern", nargs="?", default="*", help="a Redis glob pattern")
    parser.set_defaults(handler=watch)


async def watch(locks: Locks, args: Namespace) -> int:
    space, live = space_of(locks), sys.stdout.isatty()
    await (
        space.loop_state().store.find_out_if_cluster()
    )  # a wrong URL fails before the screen changes
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, running_task().cancel)
    before: dict[str, int] = {}
    print(ENTER * live, end="")
    try:
        with suppress(asyncio.CancelledError):
            while True:
                began = clock.monotonic()
                try:
                    found = [each async for each in operator.scan(space, args.pattern, True)]
                    lines = _frame(found, before)
                    before = {each.key: each.waiting for each in found}
                except LockUnavailable as error:
                    lines = [safe(error)]
                title = f"{args.namespace} at {space.servers.address}  {time.strftime('%X')}"
                _draw([safe(f"{title}  (Ctrl-C to leave)"), *lines], live)
                # Each look scans the whole database, so a large one is looked at less often.
                await clock.sleep(min(max(REFRESH, 4 * (clock.monotonic() - began)), 10))
    finally:
        print(LEAVE * live, end="", flush=True)
    return 0


def _frame(found: list[Snapshot], before: dict[str, int]) -> list[str]:
    found = sorted((e for e in found if e.waiting), key=lambda each: (-each.waiting, each.key))
    if not found:
        return ["Nobody is waiting for a lock, a rate or a debounce."]
    rows: list[tuple[object, ...]] = [("WAITING", "", "CHANGE", "KEY", "HELD FOR", "BY")]
    key_width = max(shutil.get_terminal_size().columns - 68, 20)
    for each in found[: shutil.get_terminal_size().lines]:
        bar = "#" * -(-BAR * each.waiting // found[0].waiting)
        change = each.waiting - before.get(each.key, each.waiting)
        key, held_for, by = safe(each.key), "-", usage(each) or "nobody"
        if each.holders:
            first, others = each.holders[0], len(each.holders) - 1
            held_for = duration(first.age)
            by = f"{first.job or first.pid} on {first.host}" + f" +{others}" * bool(others)
        key = key if len(key) <= key_width else f"...{key[3 - key_width :]}"
        rows.append((each.waiting, bar, f"{change:+}" if change else "", key, held_for, by))
    return [f"{sum(each.waiting for each in found)} waiting on {len(found)} keys", "", *table(rows)]


def _draw(lines: list[str], live: bool) -> None:
    if live:
        width, height = shutil.get_terminal_size()
        shown = [line[:width] for line in lines[:height]]
        print(HOME + "\n".join(CLEAR_LINE + line for line in shown), end=CLEAR_REST, flush=True)
    else:
        print(*lines, "", sep="\n", flush=True)
