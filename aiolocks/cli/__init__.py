"""The `aiolocks` command."""

import argparse
import asyncio
import io
import logging
import os
import re
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from ..errors import LockUnavailable
from ..locks import Locks
from . import doctor, keys, lines, run, watch
from .text import complain

USAGE_ERROR, UNAVAILABLE = 2, 69


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # A URL in the wrong place is quoted back, password and all.
        complain(f"{re.sub(r'://.*@', '://***@', message)} (see `{self.prog} --help`)")
        sys.exit(USAGE_ERROR)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="aiolocks", description="See who holds what, and mend a key or its line.")
    commands = parser.add_subparsers(metavar="COMMAND", required=True, dest="name")
    keys.add_commands(commands)
    lines.add_commands(commands)
    run.add_command(commands)
    watch.add_command(commands)
    doctor.add_command(commands)
    for each in (parser, *commands.choices.values()):  # before the command or after it
        for option, text in (
            ("--url", "the Redis URL, or that of any node of a cluster (default: $AIOLOCKS_URL)"),
            ("--namespace", "as given to Locks (default: aiolocks)"),
        ):
            each.add_argument(option, default=argparse.SUPPRESS, help=text)
    return parser


async def _run(locks: Locks, args: argparse.Namespace) -> int:
    async with locks:
        status: int = await args.handler(locks, args)
        return status


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    words, command = run.split_off_command(words)
    parser = _parser()
    given = argparse.Namespace(url=os.environ.get("AIOLOCKS_URL"), namespace="aiolocks")
    args, unknown = parser.parse_known_args(words, given)
    if unknown and args.name == "run" and not command:
        parser.error("run needs `--` before its command: aiolocks run KEY -- COMMAND...")
    elif unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    args.command = command
    if not args.url:
        parser.error("say which Redis with --url or AIOLOCKS_URL")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.getLogger("aiolocks").addHandler(logging.NullHandler())  # the commands speak for it
    try:
        status = asyncio.run(_run(Locks(args.url, namespace=args.namespace), args))
        sys.stdout.flush()
        return status
    except (LockUnavailable, ValueError) as error:
        complain(str(error))
        return UNAVAILABLE if isinstance(error, LockUnavailable) else USAGE_ERROR
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return 128 + signal.SIGPIPE
