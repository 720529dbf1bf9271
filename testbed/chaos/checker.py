"""Reads a history and says which promises it breaks."""

from collections import defaultdict
from itertools import pairwise

from .liveness import Liveness

# How long a claim may outlive the last sign of its job: a send's grace, a lease and an outage.
CLAIM_SLACK = 10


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
        self.liveness = Liveness(self)

    def ids(self, *whats):
        return {record["id"] for what in whats for record in self.by_what[what]}

    def violations(self):
        checks = (self.overlaps, self.fences, self.lost_jobs, self.false_duplicates, self.disorder)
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
            for version in {job["version"], hold["version"]}:
                inside = insides[job["kind"], job["key"], version]
                inside[:] = [each for each in inside if each["until"] > hold["began"]] + [hold]
                if len(inside) > min(each["limit"] for each in inside):
                    name = f"{job['kind']}:v{version}:{job['key']}"
                    yield f"too many holders of {name}: {[each['id'] for each in inside]}"

    def fences(self):
        for key, holds in self.holds.items():
            in_turn = sorted(holds.values(), key=lambda hold: hold["began"])
            if len({hold["fence"] for hold in in_turn}) < len(in_turn):
                yield f"a fence of {key} was given twice"
            # Holders that share a key may start in another order than they were granted it.
            for first, second in pairwise(in_turn):
                if second["limit"] == 1 and second["fence"] < first["fence"]:
                    yield f"the fence of {key} fell from {first['id']} to {second['id']}"

    def lost_jobs(self):
        for job_id in sorted(self.ids("accepted") - self.ids("done", "failed")):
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
