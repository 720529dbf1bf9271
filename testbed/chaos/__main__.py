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
from ..proxy import Proxy
from ..servers import Server
from .checker import History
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
    history = History(asyncio.run(run.run(args.seconds, args.gap)), run.timing)

violations = history.violations()
outcomes = ("accepted", "done", "failed", "skipped", "superseded", "refused", "lost", "overtaken")
counts = {what: len(history.ids(what)) for what in outcomes}
if not counts["done"]:
    violations.append("no job ran, so nothing was checked")
print(f"{run.faults.total()} faults: {dict(run.faults)}")
print(f"jobs: {counts}, in {sum(map(len, history.holds.values()))} holds")
print(f"runs: {dict(Counter(history.sent[run['id']]['kind'] for run in history.runs))}")
print(f"failures: {dict(Counter(each['error'][:40] for each in history.by_what['failed']))}")
stills = history.liveness.standstills
longest = max((still.unexcused - still.allowance for still in stills), default=0)
excused = sum(still.lasted - still.unexcused for still in stills)
print(
    f"longest standstill: {longest:.1f} s, of {run.timing.bound:g} s allowed; "
    f"faults excuse {excused:.0f} s of {sum(still.lasted for still in stills):.0f} s on all keys"
)
print(f"{len(violations)} violations", *violations[:20], sep="\n  ")
if violations and not args.sabotage:
    print(f"the history and the workers' output are in {path.parent}")
else:
    shutil.rmtree(path.parent)
sys.exit(bool(violations))
