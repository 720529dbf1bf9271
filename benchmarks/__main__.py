"""Runs each case in a fresh process of each environment, and prints Markdown table rows."""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import time
from dataclasses import asdict
from importlib import import_module

from testbed.processes import ROOT, exit_on_sigterm
from testbed.servers import Server

from . import page
from .rows import COLUMNS, SCALE, Row, header, line

CASES = [
    *("locks.throughput", "locks.contention", "locks.network", "locks.long_line"),
    *("locks.footprint", "rates.throughput", "rates.waiting"),
    *("jobs.free_lock", "jobs.hot_key", "jobs.hot_key_far", "jobs.by_hand", "jobs.flood"),
    *("dispatch.unique", "wide.locks", "wide.rules", "wide.commands"),
]
IN_BOTH_ENVIRONMENTS = ("locks.throughput", "jobs.", "dispatch.", "wide.rules")
CASE_TIMEOUT = 240


async def run_case(name, server):
    module, function = name.split(".")
    async with asyncio.timeout(CASE_TIMEOUT):
        async for row in getattr(import_module(f"benchmarks.{module}"), function)(server):
            print(json.dumps(asdict(row)), flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="BENCH_SCALE=0.05 tries the cases with small sizes and one round.",
    )
    parser.add_argument("only", nargs="*", help=f"any of: {', '.join(CASES)}")
    parser.add_argument("--arq-python", help="the interpreter of the ARQ environment")
    parser.add_argument("--case", choices=CASES, help="run one case here, and print JSON")
    args = parser.parse_args()
    exit_on_sigterm()
    if args.case:
        with Server() as server:
            asyncio.run(run_case(args.case, server))
        os._exit(0)  # the peers' clients were never closed, and would say so at length
    if unknown := set(args.only) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    if not args.arq_python:
        parser.error("give --arq-python, or --case")
    results, failed = [], []
    print(header([*COLUMNS, "Target"]), flush=True)
    for case in args.only or CASES:
        began = time.monotonic()
        for python in [args.arq_python] * case.startswith(IN_BOTH_ENVIRONMENTS) + [sys.executable]:
            command = [python, "-m", "benchmarks", "--case", case]
            with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as child:
                for text in child.stdout:
                    results.append((case, row := Row(**json.loads(text))))
                    print(line([*row.cells, row.verdict]), flush=True)
            if child.returncode and case not in failed:
                failed.append(case)
        print(f"{case} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    if not args.only and SCALE == 1:
        page.write(results, failed, ROOT / "docs/benchmarks.md")
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


main()
