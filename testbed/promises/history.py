"""A run's records, sorted into calls, runs of their bodies, processes and troubles.

A record is a dict with `what`, `at` and `process`. program.py writes most. Whoever runs it adds:

  up (version, slots), ready,           the life of a process; only a worker has slots
  stopping, down
  exited                                its child has ended, and Taskiq may start another
  ended (id, error, key)                a queue has recorded a job's end
  hidden (ids, seconds)                 a queue keeps these jobs from the workers, after a fault
  forgotten (ids)                       these were parked in a Redis that had no persistence
  trouble (kind, began)                 it is over at `at`, and hit `process` or else everybody
  restless                              the run was ended, as its processes never came to rest
  left (key)                            what stayed in Redis, or in `process`
  warned (text), error (text)           a trouble that the library logged, and what nobody handled
"""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from typing import NamedTuple

from .declarations import Call
from .spans import Spans

# The documented times are repeated here, so that a change to the library cannot loosen a check.
HAND_OVER = 1  # a dead holder's key passes on within `ttl` and this
TURN = 2  # how long a key is kept for a job that was called
SEND_GRACE = 5  # how long the claim or place of a send that never ended is kept
DEPLOY = 5  # parked jobs run by new limits within this

FORGETS = ("forgetting",)
CUTS_OFF = ("cut", "silence", "outage", "slow", "full", "damage", "forgetting")
STOPS = ("kill", "freeze")


class Timing(NamedTuple):
    lag: float  # the longest that a few round trips take, with nothing wrong
    # How long a key with room may stand still while one trouble follows another.
    standstill: float = inf


class Violation(NamedTuple):
    promise: str
    at: float
    text: str
    calls: tuple = ()  # the first is the one that was wronged, or did wrong
    key: str | None = None


class Trouble(NamedTuple):
    kind: str
    began: float
    until: float
    process: str | None
    record: dict


@dataclass
class Process:
    version: int
    slots: int
    up: float
    ready: float = inf
    stopping: float = inf
    down: float = inf


@dataclass(eq=False)
class Run:
    log: Log
    process: str
    version: int
    start: float
    fences: dict
    needs: list
    stop: float = inf
    ended: str = "killed"
    lost: bool = False


@dataclass(eq=False)
class Log:
    """All that happened to one call."""

    call: Call
    process: str
    version: int
    asked: float
    wall: float
    accepted: float = inf
    runs: list = field(default_factory=list)
    records: list = field(default_factory=list)
    outcome: dict | None = None  # the first record that says it will not run, or not again
    versions: set = field(default_factory=set)  # of the processes that have had it

    def __str__(self):
        return self.call.id

    @property
    def is_job(self):
        return self.call.way == "sent"

    @property
    def over(self):
        return self.outcome["at"] if self.outcome else inf

    @cached_property
    def was_queued(self):
        """A send that failed or was cut short may have queued its job all the same."""
        signs = self.said("deferred", "start", "skipped", "ended")
        seen = any(each["process"] != self.process for each in signs)
        return self.is_job and (self.accepted < inf or seen)

    @cached_property
    def finished(self):
        """When it ended, or its body did for good."""
        last = (run.stop for run in self.runs if run.ended in ("done", "fail") and not run.lost)
        return min(self.over, next(last, inf))

    def said(self, *whats):
        return [each for each in self.records if each["what"] in whats]

    def came_before(self, other):
        """Of two sends that overlap, either may count as the first."""
        return self.accepted < other.asked


class History:
    def __init__(self, application, records, timing):
        self.application, self.timing, self.lag = application, timing, timing.lag
        self.records = sorted(records, key=lambda record: record["at"])
        self.end = self.records[-1]["at"]
        self.logs, self.processes, self.troubles, self.runs = {}, {}, [], []
        self.by_what, self._running = defaultdict(list), {}
        for record in self.records:
            self.by_what[record["what"]].append(record)
            self._read(record)
        for run in self.runs:
            run.stop = min(run.stop, self.processes[run.process].down, self.end)
        for log in self.logs.values():
            if not (log.is_job or log.outcome) and (down := self.processes[log.process].down) < inf:
                log.outcome = {"what": "down", "at": down}
        for record in reversed(self.by_what["forgotten"]):
            for log in filter(None, map(self.logs.get, record["ids"])):
                log.outcome = log.outcome or record

    def _read(self, record):
        what, at, name = record["what"], record["at"], record["process"]
        if what == "up":
            self.processes[name] = Process(record["version"], record["slots"], at)
        elif what in ("ready", "stopping", "down"):
            setattr(self.processes[name], what, at)
        elif what == "exited":
            for run in (each for each in self.runs if each.process == name):
                run.stop = min(run.stop, at)
        elif what == "trouble":
            self.troubles.append(Trouble(record["kind"], record["began"], at, name, record))
        elif what == "ask":
            version = self.processes[name].version
            self.logs[record["id"]] = Log(Call(**record["call"]), name, version, at, record["wall"])
        if (log := self.logs.get(record.get("id"))) is None:
            return
        log.records.append(record)
        if name is not None:
            log.versions.add(version := self.processes[name].version)
        if what == "accepted":
            log.accepted = at
        elif what in ("ended", "skipped"):
            log.outcome = log.outcome or record
        elif what == "start":
            needs = self.application.needs(log.call, version, [log.version])
            self._running[name, record["run"]] = Run(
                log, name, version, at, record["fences"], needs
            )
            log.runs.append(self._running[name, record["run"]])
            self.runs.append(log.runs[-1])
        elif what == "stop":
            run = self._running[name, record["run"]]
            run.stop, run.ended, run.lost = at, record["ended"], record["lost"]

    def kind(self, log, version=None):
        return self.application.versions[log.version if version is None else version][log.call.kind]

    def rules_of(self, log, name):
        """Those that name the key. If there are several, the options of any one of them apply."""
        rules = [rule for version in sorted(log.versions) for rule in self.kind(log, version).rules]
        labels = {each.label for each in rules if name in each.names(log.call.kind, log.call)}
        return [each for each in rules if each.label in labels]

    def version_at(self, log, moment):
        """A job runs by the rules of the newest worker."""
        workers = [each for each in self.processes.values() if each.slots and each.up <= moment]
        return workers[-1].version if log.is_job and workers else log.version

    def groups(self, select):
        """The sent jobs by the name that a rule of theirs gave them, in the order of sending."""
        groups = defaultdict(list)
        for log in (each for each in self.logs.values() if each.is_job):
            for rule in filter(select, self.kind(log).rules):
                groups[rule.names(log.call.kind, log.call)[0]].append((log, rule))
        return groups

    def keeps_rule(self, log, rule):
        """Whether every process that had the job still had that rule, under the same key."""
        return all(
            any((each.label, each.keys) == (rule.label, rule.keys) for each in kind.rules)
            for kind in (self.kind(log, version) for version in log.versions)
        )

    @cached_property
    def uses(self):
        """For each key and window, the runs that had it, with what each needed."""
        uses = defaultdict(list)
        for run in self.runs:
            for need in run.needs:
                uses[need.name, need.per].append((run, need))
        return uses

    def during(self, *kinds, process=None, after=0.0):
        """The times of those troubles, or of all, that hit that process or any."""
        return Spans(
            (each.began - self.lag, each.until + after + self.lag)
            for each in self.troubles
            if (each.kind in kinds or not kinds)
            and (process is None or each.process in (None, process))
        )

    def set_back(self, began, until):
        """How far the server's clock was put back between those times. Windows last that longer."""
        steps = (each for each in self.troubles if each.kind == "clock step")
        return sum(each.record["back"] for each in steps if began - self.lag <= each.began <= until)

    @cached_property
    def troubled(self):
        """Each trouble, and the time that the docs allow for getting over it."""
        return Spans(
            (each.began - self.lag, each.until + self._aftermath(each) + self.lag)
            for each in self.troubles
        )

    def _aftermath(self, trouble):
        ttl, process = self.application.longest_ttl, self.processes.get(trouble.process)
        if trouble.kind in ("stall", "lost reply", "restart", "broker cut", "deploy"):
            return {"stall": 0, "deploy": DEPLOY}.get(trouble.kind, TURN + HAND_OVER)
        if process is not None and not process.slots and trouble.kind == "kill":
            logs = (log for log in self.logs.values() if log.process == trouble.process)
            was_sending = any(
                each.is_job and len(each.said("ask", "accepted")) < 2 for each in logs
            )
            return max(ttl, SEND_GRACE * was_sending) + HAND_OVER
        return max(ttl, SEND_GRACE) + HAND_OVER + TURN
