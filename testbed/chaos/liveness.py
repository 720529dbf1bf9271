"""A key that has room and a waiting job, with a worker up, moves within a bound."""

from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import NamedTuple

TICK = 0.1  # the history is looked at this often

# The documented times are repeated here, so that a change to the library cannot loosen the check.
HAND_OVER = 1  # a dead holder's key passes on within `ttl` and this
TURN = 2  # how long the key is kept for a job that was called
POLL = 1  # a worker that missed its wake-up looks for itself
SEND_GRACE = 5  # how long the place of a send that never ended is kept
SLACK = 2  # for a lost or delayed reply, and a busy machine

# Jobs with several keys wait for each other across keys, so their kind is followed as a whole.
ALL_KEYS = "*"


class Timing(NamedTuple):
    ttl: float
    redelivery: float  # how long the framework hides the jobs of a killed worker
    order_timeout: float

    @property
    def bound(self):
        return self.ttl + HAND_OVER + TURN + POLL + SLACK


@dataclass
class Standstill:
    """A time in which a record had room and an unfinished job, and no job started."""

    name: str
    began: float
    lasted: float = 0
    unexcused: float = 0
    allowance: float = 0  # added to the bound, for a job that is missing from an ordered line
    waiting: str = ""


def ticks(began, until):
    return range(int(began / TICK), int(until / TICK) + 1)


def frees_room(run):
    return run["began"] + run["per"] if run["per"] else run["until"]


class Liveness:
    def __init__(self, history):
        self.history, self.by_what, self.timing = history, history.by_what, history.timing
        self.end = max(each["at"] for records in self.by_what.values() for each in records)
        self.runs = defaultdict(list)
        for run in history.runs:
            self.runs[run["id"]].append(run)
        self.accepted = history.accepted
        ends = sorted(self.by_what["done"] + self.by_what["superseded"], key=lambda e: -e["at"])
        self.done = {each["id"]: each["at"] for each in ends}
        deferrals = reversed(self.by_what["deferred"])
        self.arrived = {each["id"]: each["at"] for each in deferrals if each["reason"] == "busy"}
        # When these failed is not known, so they never count as waiting.
        self.failed = history.ids("failed") - self.done.keys()

    def violations(self):
        for still in self.standstills:
            if still.unexcused > (allowed := self.timing.bound + still.allowance):
                yield (
                    f"{still.name} stood still for {still.lasted:.1f} s from {still.began:.1f} "
                    f"while {still.waiting} waited: {still.unexcused:.1f} s have no excuse, "
                    f"and {allowed:g} s are allowed"
                )

    @cached_property
    def standstills(self):
        records = defaultdict(list)
        for job in self.history.sent.values():
            records[job["kind"], ALL_KEYS if "+" in job["key"] else job["key"]].append(job)
        return [still for each, jobs in records.items() for still in self._follow(*each, jobs)]

    def _follow(self, kind, key, jobs):
        runs = [run for job in jobs for run in self.runs[job["id"]]]
        limit = min((run["limit"] for run in runs), default=1)
        starts = {int(run["began"] / TICK) for run in runs}
        holders = Counter(tick for run in runs for tick in ticks(run["began"], frees_room(run)))
        damage = [e for e in self.by_what["damaged"] if e["kind"] == kind]
        damage = [e for e in damage if key in (e["key"], ALL_KEYS)]
        excused = self._nothing_can_move | self._during(damage)
        waiting, allowances, still = self._waiting(jobs), self._allowances(jobs), None
        timed_out = defaultdict(list)  # for each line, the ticks spent on missing jobs
        for tick in sorted(waiting):
            if tick - 1 not in waiting:
                still = None
            if tick in starts or holders[tick] >= limit:
                still = None
                continue
            if still is None:
                yield (still := Standstill(f"{kind}:{key}", tick * TICK))
            still.lasted += TICK
            # An ordered line has to wait for its first job.
            next_up = waiting[tick][:1] if jobs[0]["ordered"] else waiting[tick]
            ready = next((job_id for job_id in next_up if tick not in self._away[job_id]), None)
            if ready and tick not in excused:
                still.unexcused += TICK
                still.waiting = ready
                allowance = allowances.get(ready, 0)
                if allowance == self.timing.order_timeout and ready not in self._behind_a_retry:
                    # The timeouts of all missing jobs before one that has arrived run together.
                    spent = timed_out[self.history.sent[ready]["version"]]
                    arrived = self.arrived.get(ready, inf)
                    allowance -= TICK * sum(arrived <= each < still.began for each in spent)
                    spent.append(tick * TICK)
                still.allowance = max(still.allowance, allowance)

    def _waiting(self, jobs):
        """For each tick, the jobs that are unfinished and not running, in the order of sending."""
        waiting = defaultdict(list)
        for job_id in (job["id"] for job in jobs):
            # A send that was cut short may have queued its job all the same.
            if (job_id in self.accepted or job_id in self.done) and job_id not in self.failed:
                since = self.accepted.get(job_id, self.history.sent[job_id]["at"])
                running = {
                    t for run in self.runs[job_id] for t in ticks(run["began"], run["until"])
                }
                for tick in ticks(since, self.done.get(job_id, self.end)):
                    if tick not in running:
                        waiting[tick].append(job_id)
        return waiting

    def _allowances(self, jobs):
        """How long each ordered job may wait for missing ones that are right before it."""
        allowances, owed = {}, defaultdict(float)
        for job in (job for job in jobs if job["ordered"]):
            job_id, line = job["id"], job["version"]
            allowances[job_id] = owed[line]
            if job_id in self.failed or any(run["bare"] for run in self.runs[job_id]):
                owed[line] = self.timing.order_timeout
            elif job_id in self.accepted or job_id in self.done:
                owed[line] = 0
            else:
                owed[line] = max(owed[line], SEND_GRACE)
        return allowances

    @cached_property
    def _behind_a_retry(self):
        """A job that went missing after a worker had seen it has a whole timeout from its turn."""
        behind, lines = set(), {}
        for job in (job for job in self.history.sent.values() if job["ordered"]):
            job_id, line = job["id"], (job["key"], job["version"])
            if lines.get(line):
                behind.add(job_id)
            if job_id in self.failed:
                lines[line] = lines.get(line) or any(not run["bare"] for run in self.runs[job_id])
            elif job_id in self.done:
                lines[line] = False
        return behind

    @cached_property
    def _away(self):
        """For each job, the ticks in which a fault keeps it from the workers."""
        signs, away = defaultdict(list), defaultdict(set)
        for each in self.by_what["deferred"] + self.history.runs:
            signs[each["id"]].append(each.get("began", each["at"]))

        def until_next_sign(job_id, at, seconds):
            times = [*sorted(signs[job_id]), inf]
            away[job_id].update(ticks(at, min(at + seconds, times[bisect_right(times, at)])))

        for each in self.by_what["in_hand"]:
            for job_id in each["ids"]:
                until_next_sign(job_id, each["at"], each["seconds"])
        for each in self.by_what["deferred"]:
            if each["reason"] == "unavailable":  # it is in no line, so nobody can call it
                until_next_sign(each["id"], each["at"], each["delay"])
        return away

    @cached_property
    def _nothing_can_move(self):
        served, later = set(), {}
        for each in reversed(self.by_what["worker"]):
            name = each["process"]
            if each["state"] == "up":
                frozen = self._during(e for e in self.by_what["frozen"] if e["process"] == name)
                served |= set(ticks(each["at"], later.get(name, self.end))) - frozen
            later[name] = each["at"]
        first = min((job["at"] for job in self.history.sent.values()), default=self.end)
        unserved = set(ticks(first, self.end)) - served
        return unserved | self._during(self.by_what["outage"] + self.by_what["full"])

    def _during(self, spells):
        return {tick for spell in spells for tick in ticks(spell["began"], spell["at"])}
