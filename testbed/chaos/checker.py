"""Reads a history and says which promises it breaks."""

from collections import defaultdict
from itertools import pairwise

# How long a claim may outlive the last sign of its job: a send's grace, a lease and an outage.
CLAIM_SLACK = 10


class History:
    def __init__(self, records):
        self.by_what, self.last_seen = defaultdict(list), defaultdict(float)
        for record in sorted(records, key=lambda record: record["at"]):
            self.by_what[record["what"]].append(record)
            if record["what"] != "skipped":
                self.last_seen[record["id"]] = record["at"]
        self.sent = {record["id"]: record for record in self.by_what["sending"]}
        self.holds = defaultdict(dict)  # key -> one record for each acquisition, the latest
        for record in self.by_what["held"]:
            self.holds[record["key"]][record["fence"], record["began"]] = record

    def ids(self, *whats):
        return {record["id"] for what in whats for record in self.by_what[what]}

    def violations(self):
        checks = (self.overlaps, self.fences, self.lost_jobs, self.false_duplicates, self.disorder)
        left = [f"left behind: {record['id']}" for record in self.by_what["left"]]
        return [problem for check in checks for problem in check()] + left

    def overlaps(self):
        for key, holds in self.holds.items():
            inside = []
            for hold in sorted(holds.values(), key=lambda hold: hold["began"]):
                inside = [each for each in inside if each["until"] > hold["began"]] + [hold]
                if len(inside) > hold["limit"]:
                    yield f"too many holders of {key}: {[each['id'] for each in inside]}"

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
        kept = self.ids("accepted") - self.ids("overtaken")
        for job_id, record in self.sent.items():
            if (
                record["kind"] == "ordered"
                and job_id in kept
                and job_id in done
                and job_id in began
            ):
                lines[record["key"]].append(job_id)
        for line in lines.values():
            for first, second in pairwise(line):
                if began[second] < done[first]:
                    yield f"{second} began before {first} was done"
