"""`run`: a command under a lock, as flock does on one host."""

import asyncio
import math
import os
import signal
import subprocess
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ..errors import LockBusy, LockLost
from ..leases.scope import running_task
from ..locks import Locks
from .text import complain

LOST, BUSY, NOT_EXECUTABLE, NOT_FOUND = 70, 75, 126, 127
KILL_AFTER = 2.0
PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2")


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help=f"run a command under a lock; exit {BUSY} if it is busy",
        usage="%(prog)s [--wait SECONDS] [--ttl SECONDS] [--limit N] KEY -- COMMAND...",
    )
    parser.add_argument("key")
    for option, kind, default, name, text in (
        ("--wait", float, 0, "SECONDS", "how long to wait in line, or inf"),
        ("--ttl", float, 30, "SECONDS", "how long the lock outlives a crash"),
        ("--limit", int, 1, "N", "how many may run at once"),
    ):
        text += " (default: %(default)s)"
        parser.add_argument(option, type=kind, default=default, metavar=name, help=text)
    parser.set_defaults(handler=run)


def split_off_command(words: list[str]) -> tuple[list[str], list[str]]:
    """argparse would read the command's own options, and drop a `--` inside it."""
    if "--" in words and "run" in words[: (end := words.index("--"))]:
        return words[:end], words[end + 1 :]
    return words, []


async def run(locks: Locks, args: Namespace) -> int:
    if not args.command:
        raise ValueError("run needs a command: aiolocks run KEY -- COMMAND...")
    child, loop = _Child(), asyncio.get_running_loop()
    for name in PASSED_ON:
        if signal.getsignal(number := signal.Signals[name]) is not signal.SIG_IGN:  # as by nohup
            loop.add_signal_handler(number, child.pass_on, number, running_task())
    wait = None if args.wait == math.inf else args.wait
    try:
        async with locks.lock(args.key, wait=wait, ttl=args.ttl, limit=args.limit) as lease:
            return await child.run(args.command, {"AIOLOCKS_FENCE": str(lease.fence)})
    except (LockBusy, LockLost) as error:
        complain(str(error))
        return BUSY if isinstance(error, LockBusy) else LOST
    except OSError as error:
        complain(f"cannot run {args.command[0]!r}: {error.strerror}")
        return NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_EXECUTABLE
    except asyncio.CancelledError:
        return 128 + child.interrupted_by


class _Child:
    """The command has a process group of its own, so that stopping it stops what it started."""

    interrupted_by = 0
    _group: int | None = None

    def pass_on(self, number: int, waiting: asyncio.Task[Any]) -> None:
        if self._group is None:
            self.interrupted_by = number
            waiting.cancel()
        else:
            self._signal(number)

    async def run(self, command: list[str], env: dict[str, str]) -> int:
        # Suspended by Ctrl-Z, it would keep both the lock and the terminal.
        signal.signal(signal.SIGTSTP, signal.SIG_IGN)
        with _guarded_group() as self._group, _given_the_terminal(self._group):
            process = subprocess.Popen(
                command, env=os.environ | env, process_group=self._group, close_fds=False
            )
            ended = asyncio.get_running_loop().run_in_executor(None, process.wait)
            try:
                status = await asyncio.shield(ended)
            except asyncio.CancelledError:
                self._signal(signal.SIGTERM)
                await asyncio.wait([ended], timeout=KILL_AFTER)
                self._signal(signal.SIGKILL)
                process.kill()  # it may have left the group
                await ended
                raise
        return status if status >= 0 else 128 - status

    def _signal(self, number: int) -> None:
        if self._group is not None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._group, number)


@contextmanager
def _guarded_group() -> Iterator[int]:
    """A process group whose leader stops it if we die, which it learns by its input closing."""
    ignored = " ".join(name.removeprefix("SIG") for name in PASSED_ON)
    script = f"trap '' {ignored}; echo; read _; kill -TERM 0; sleep {KILL_AFTER:.0f}; kill -KILL 0"
    pipe = subprocess.PIPE
    with subprocess.Popen(
        ["/bin/sh", "-c", script], stdin=pipe, stdout=pipe, process_group=0
    ) as guard:
        try:
            assert guard.stdout is not None
            guard.stdout.readline()
            yield guard.pid
        finally:
            guard.kill()


@contextmanager
def _given_the_terminal(group: int) -> Iterator[None]:
    ours = False
    with suppress(OSError):
        if ours := os.tcgetpgrp(0) == os.getpgrp():
            os.tcsetpgrp(0, group)
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # or asking from the background stops us
            with suppress(OSError):
                os.tcsetpgrp(0, os.getpgrp())
