"""Reads a history and says which promises it breaks."""

from collections import defaultdict
from itertools import pairwise, product
from math import inf

from .liveness import Liveness

# How long a claim may outlive the last sign of its job: a send's grace, a lease and an outage.
CLAIM_SLACK = 10
# How long after its charge a body may start with no fault, on a busy machine.
START_SLACK = 0.25


class History:
    def __init__(self, records, timing):
        self.timing = timing
        self.by_what, self.last_seen = defaultdict(list), defaultdict(float)
        for record in sorted(records, key=lambda record: record["at"]):
            self.by_what[record["what"]].append(record)
            if record["what"] != "skipped" and "id" in record:
                self.last_seen[record["id"]] = record["at"]
        self.sent = {record["id"]: record for record in self.by_what["sending"]}
        self.holds = defaultdict(dict)  # key -> one record for each acquisition, the latest
        for record in self.by_what["held"]:
            self.holds[record["key"]][record["fence"], record["began"]] = record
        self.runs = [hold for holds in self.holds.values() for hold in holds.values()]
        self.runs.sort(key=lambda hold: hold["began"])
        self.accepted = {record["id"]: record["at"] for record in self.by_what["accepted"]}
        self.liveness = Liveness(self)

    def ids(self, *whats):
        return {record["id"] for what in whats for record in self.by_what[what]}

    def violations(self):
        checks = (self.overlaps, self.fences, self.lost_jobs, self.false_duplicates, self.disorder)
        checks += (self.full_windows, self.stale_runs, self.lost_dispatches)
        checks += (self.liveness.violations, self.stuck_workers)
        left = [f"left behind: {record['id']}" for record in self.by_what["left"]]
        return [problem for check in checks for problem in check()] + left

    def stuck_workers(self):
        for record in self.by_what["stuck"]:
            yield f"{record['process']} did not stop on SIGTERM"

    def overlaps(self):
        """Judged by the record that a job works on, whatever lock it believes that it has.

        A run has the key of its sender's definition and that of its worker's. Runs with no
        definition in common may overlap. Among the others the strictest limit wins.
        """
        insides = defaultdict(list)
        for hold in self.runs:
            job = self.sent[hold["id"]]
            keys = [] if hold["per"] else job["key"].split("+")
            for key, version in product(keys, {job["version"], hold["version"]}):
                inside = insides[job["kind"], key, version]
                inside[:] = [each for each in inside if each["until"] > hold["began"]] + [hold]
                if len(inside) > min(each["limit"] for each in inside):
                    name = f"{job['kind']}:v{version}:{key}"
                    yield f"too many holders of {name}: {[each['id'] for each in inside]}"

    def full_windows(self):
        """No more than `limit` runs can have been charged within `per` seconds."""
        rates = defaultdict(list)
        for run in (run for run in self.runs if run["per"]):
            job = self.sent[run["id"]]
            for version in {job["version"], run["version"]}:
                rates[f"{job['kind']}:v{version}:{job['key']}"].append(run)
        for name, runs in rates.items():
            inside = []
            for run in runs:
                inside.append(self._earliest_charge(run["began"]))
                inside = [charged for charged in inside if charged > run["began"] - run["per"]]
                if len(inside) > run["limit"]:
                    yield f"too many starts of {name}: {len(inside)}, up to {run['id']}"

    def _earliest_charge(self, began):
        """A fault may come between a charge and its body, and delay it by as long as it lasts."""
        earliest = began - START_SLACK
        for slow in self.by_what["slow"]:
            if slow["began"] <= began <= slow["at"] + slow["delay"] + START_SLACK:
                earliest -= slow["delay"]
        stops = self.by_what["frozen"] + self.by_what["outage"]
        for stop in sorted(stops, key=lambda stop: -stop["at"]):
            if earliest <= stop["at"] <= began + START_SLACK:
                earliest = min(earliest, stop["began"] - START_SLACK)
        return earliest

    def _is_older(self, first, second):
        """Of two sends that overlap, or one that was cut short, either may count as the newer."""
        return self.accepted.get(first, inf) < self.sent[second]["at"]

    def stale_runs(self):
        """Redis forgets a dispatch that has ended, so one that is delivered again may run."""
        ends = sorted(self.by_what["done"] + self.by_what["superseded"], key=lambda e: -e["at"])
        ended, newest = {each["id"]: each["at"] for each in ends}, {}
        for run in self.runs:
            job = self.sent[run["id"]]
            is_first_delivery = run["began"] <= ended.get(job["id"], inf)
            if job["debounced"] and is_first_delivery:
                before = newest.setdefault(line := (job["kind"], job["key"], job["version"]), job)
                if self._is_older(job["id"], before["id"]):
                    yield f"{job['id']} ran after {before['id']}, which is newer"
                newest[line] = max(before, job, key=lambda each: each["at"])

    def lost_dispatches(self):
        """Each superseded dispatch leads, from one successor to the next, to one that ran."""
        over, successors = self.ids("done", "failed"), {}
        for each in self.by_what["superseded"]:
            successors.setdefault(each["id"], each["holder"])
        for job_id in sorted(successors.keys() & self.accepted.keys() - over):
            mine, rival = self.sent[job_id], self.sent.get(successors[job_id])
            if not rival or (rival["kind"], rival["key"]) != (mine["kind"], mine["key"]):
                yield f"{job_id} was superseded by {successors[job_id]}, no dispatch of its key"
            elif self._is_older(rival["id"], job_id):
                yield f"{job_id} was superseded by {rival['id']}, which is older"
            else:
                passed, last = set(), job_id
                while last in successors and last not in over and last not in passed:
                    passed.add(last)
                    last = successors[last]
                if last not in over:
                    yield f"{job_id} was superseded, and no later dispatch ran"

    def fences(self):
        for key, holds in self.holds.items():
            leases = (hold for hold in holds.values() if not hold["per"])
            in_turn = sorted(leases, key=lambda hold: hold["began"])
            if len({hold["fence"] for hold in in_turn}) < len(in_turn):
                yield f"a fence of {key} was given twice"
            # Holders that share a key may start in another order than they were granted it.
            for first, second in pairwise(in_turn):
                if second["limit"] == 1 and second["fence"] < first["fence"]:
                    yield f"the fence of {key} fell from {first['id']} to {second['id']}"

    def lost_jobs(self):
        for job_id in sorted(self.ids("accepted") - self.ids("done", "failed", "superseded")):
            yield f"{job_id} was accepted, and neither ran nor failed"

    def false_duplicates(self):
        failed = self.ids("failed")
        for skip in self.by_what["skipped"]:
            mine, holder = self.sent[skip["id"]], self.sent.get(skip["holder"])
            same = holder and (holder["kind"], holder["key"]) == (mine["kind"], mine["key"])
            over = self.last_seen[skip["holder"]] + CLAIM_SLACK < mine["at"]
            if not same or holder["at"] > skip["at"] or (over and skip["holder"] not in failed):
                yield f"{skip['id']} was dropped for {skip['holder']}, which was not alive"

    def disorder(self):
        began, done, lines = {}, {}, defaultdict(list)
        for hold in self.by_what["held"]:
            began.setdefault(hold["id"], hold["began"])
        for record in self.by_what["done"]:
            done.setdefault(record["id"], record["at"])
        # A worker without the middleware knows nothing of places.
        bare = {hold["id"] for hold in self.runs if hold["bare"]}
        kept = self.ids("accepted") - self.ids("overtaken") - bare
        for job_id, record in self.sent.items():
            if record["ordered"] and job_id in kept and job_id in done and job_id in began:
                # A job has its place under the key that it was sent with.
                lines[record["kind"], record["key"], record["version"]].append(job_id)
        for line in lines.values():
            for first, second in pairwise(line):
                if began[second] < done[first]:
                    yield f"{second} began before {first} was done"
