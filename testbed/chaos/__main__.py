"""A seeded chaos run on one framework. Exits with 1 if a promise was broken."""

import argparse
import asyncio
import random
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from ..apps import FRAMEWORKS
from ..processes import exit_on_sigterm
from ..promises.checker import account, violations
from ..promises.known import explain
from ..proxy import Proxy
from ..servers import Server
from .driver import Run

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("framework", choices=FRAMEWORKS)
parser.add_argument("--seconds", type=float, default=60)
parser.add_argument("--gap", type=float, default=2, help="mean seconds between faults")
parser.add_argument("--seed", type=int, default=random.randrange(10**6))
parser.add_argument("--sabotage", action="store_true", help="break the lock, to try the checker")
args = parser.parse_args()

exit_on_sigterm()
print(f"{args.framework}: {args.seconds:g} s of chaos with seed {args.seed}", flush=True)
path = Path(tempfile.mkdtemp(prefix="aiolocks-chaos-"), "history.jsonl")
path.touch()
durable = ("appendonly yes", "appendfsync no")
with Server(*durable) as queue, Server(*durable) as server, Proxy(server.port) as proxy:
    run = Run(args.framework, queue, server, proxy, path, args.seed, args.sabotage)
    history = asyncio.run(run.run(args.seconds, args.gap))

findings = [(each, explain(history, each)) for each in violations(history)]
new = [each for each, name in findings if name is None]
logs = history.logs.values()
ends = (log.outcome for log in logs if log.outcome)
outcomes = Counter(each.get("reason") or each.get("error") or "done" for each in ends)
events = {what: len(history.by_what[what]) for what in ("accepted", "refused", "lost", "overtaken")}
print(f"{run.faults.total()} faults: {dict(run.faults)}")
print(f"jobs: {events}, with the outcomes {dict(outcomes)}")
print(f"runs: {dict(Counter(each.log.call.kind for each in history.runs))}")
print(f"known failures: {dict(Counter(name for _, name in findings if name))}")
print(f"{len(new)} violations", *(f"{e.promise}: {e.text}" for e in new[:20]), sep="\n  ")
if new and not args.sabotage:
    print(account(history, new[0]))
    print(f"the history and the workers' output are in {path.parent}")
else:
    shutil.rmtree(path.parent)
sys.exit(bool(new) if outcomes["done"] else "no job ran, so nothing was checked")
