"""Simulates a range of seeds. Exits with 1 if one broke a promise in a way that is not known."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, nullcontext
from hashlib import sha256

from ..promises.checker import account
from ..promises.known import KNOWN
from .plan import FRAMEWORKS, draw, framework_of
from .planted import FAULTS, planted
from .shrink import shrink
from .verdict import judge

MOST_ACCOUNTS = 3  # for each process, since shrinking takes as long as some hundred seeds


def report(seed, told):
    """`told` has the promises that have had an account, or is None to give one of everything."""
    plan = draw(seed)
    verdict, lines, seen = judge(plan), [], set()
    for finding in verdict.findings:
        violation, name = finding.violation, finding.known
        if (violation.promise, name) in seen or (name and told is not None):
            continue
        seen.add((violation.promise, name))
        known = " with its keys renamed" * finding.plan.mirrored + f" (known: {name})" * bool(name)
        lines.append(f'seed {seed} on {plan.framework} breaks "{violation.promise}"{known}')
        if told is None or (violation.promise not in told and len(told) < MOST_ACCOUNTS):
            violation, _, _, history = shrink(finding)
            lines += [f"  at {violation.at:.3f}: {violation.text}", account(history, violation), ""]
            if told is not None:
                told.add(violation.promise)
        else:
            lines.append(f"  {violation.text}. For more: make sim SEED={seed} SEEDS=1")
    return {
        "seed": seed,
        "digest": verdict.digest,
        "failed": bool(verdict.new),
        "known": sorted({each.known for each in verdict.findings if each.known}),
        "lines": lines,
        "calls": len(verdict.history.logs),
        "troubles": len(verdict.history.troubles),
        "seconds": verdict.history.end,
    }


def in_processes(seeds, pythons):
    """The frameworks cannot share an environment, so each has processes of its own."""
    shares = len(FRAMEWORKS) * max((os.cpu_count() or 1) // len(FRAMEWORKS), 1)
    with ExitStack() as stack:
        running = []
        for share, first in enumerate(seeds[:shares]):
            python = pythons[FRAMEWORKS.index(framework_of(first))]
            command = [python, "-m", __package__, *sys.argv[1:], "--share", f"{share}/{shares}"]
            output = stack.enter_context(tempfile.TemporaryFile("w+"))
            running.append((child := subprocess.Popen(command, stdout=output), output))
            stack.callback(child.kill)
        for child, output in running:
            if child.wait():
                sys.exit("the simulator itself has failed")
            output.seek(0)
            yield from map(json.loads, output)


def summarise(reports, took):
    shown = defaultdict(list)
    for each in reports:
        print(*each["lines"], sep="\n", end="\n" * bool(each["lines"]))
        for name in each["known"]:
            shown[name].append(each["seed"])
    if len(reports) > 1:
        print("Known failures, with how many seeds show each and the first few:")
        for name in (each.name for each in KNOWN):
            print(f"  {len(shown[name]):5}  {name}:", *shown[name][:4])
    calls, troubles, seconds = (
        sum(e[n] for e in reports) for n in ("calls", "troubles", "seconds")
    )
    days = seconds / 86_400
    print(f"{calls:,} calls and {troubles:,} troubles in {days:,.1f} days, played in {took:.0f} s")
    digest = sha256(" ".join(each["digest"] for each in reports).encode()).hexdigest()[:16]
    failed = sum(each["failed"] for each in reports)
    print(f"seeds {reports[0]['seed']} to {reports[-1]['seed']}: {failed} failed, digest {digest}")
    return failed


def main():
    parser = argparse.ArgumentParser(f"python -m {__package__}", description=__doc__)
    parser.add_argument(
        "pythons",
        nargs=len(FRAMEWORKS),
        metavar="PYTHON",
        help=f"that have {' and '.join(FRAMEWORKS)}",
    )
    parser.add_argument("--seed", type=int, default=0, help="the first")
    parser.add_argument("--seeds", type=int, default=1000, help="how many")
    parser.add_argument("--plant", choices=FAULTS, metavar="FAULT", help="one from planted.py")
    parser.add_argument("--share", help=argparse.SUPPRESS)
    args, began = parser.parse_args(), time.monotonic()
    if args.seeds < 1 or args.seed < 0:
        parser.error("there has to be a seed, and none is negative")
    seeds = range(args.seed, args.seed + args.seeds)
    if not args.share:
        reports = sorted(in_processes(seeds, args.pythons), key=lambda each: each["seed"])
        sys.exit(bool(summarise(reports, time.monotonic() - began)))
    (share, shares), told = map(int, args.share.split("/")), set() if args.seeds > 1 else None
    with planted(args.plant) if args.plant else nullcontext():
        for seed in seeds[share::shares]:
            print(json.dumps(report(seed, told)))


main()
