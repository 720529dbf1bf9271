"""Runs each case in a fresh process of each environment, and prints Markdown table rows."""

import argparse
import asyncio
import json
import os
import subprocess
import sys
from dataclasses import asdict
from importlib import import_module

from testbed.processes import ROOT, exit_on_sigterm
from testbed.servers import Server

from .rows import Row

CASES = [
    *("locks.throughput", "locks.contention", "jobs.hot_key", "jobs.free_lock", "dispatch.unique"),
    *("jobs.parked_memory", "locks.footprint", "locks.scale"),
    *("locks.wide", "jobs.wide", "dispatch.wide"),
]
NEWEST_ONLY = ("locks.footprint", "locks.scale", "locks.wide")


async def run_case(name, server):
    module, function = name.split(".")
    async for row in getattr(import_module(f"benchmarks.{module}"), function)(server):
        print(json.dumps(asdict(row)), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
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
    rows = []
    print("| Work | aiolocks | Peer | Times better (range) | Target |\n|---|---|---|---|---|")
    for case in args.only or CASES:
        for python in [args.arq_python, sys.executable][case in NEWEST_ONLY :]:
            command = [python, "-m", "benchmarks", "--case", case]
            with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as child:
                for line in child.stdout:
                    rows.append(Row(**json.loads(line)))
                    print(rows[-1], flush=True)
            if child.returncode:
                sys.exit(f"{case} failed")
    if not args.only:
        import_module("benchmarks.chart").draw(rows, ROOT / "docs/benchmarks.svg")


main()
