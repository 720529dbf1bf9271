"""Who waited when, and which keys had room, as follows from the declarations and the runs."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate
from math import inf

from .history import Log, Run
from .locks import pauses
from .spans import Spans

START_UP = 1  # a worker that is ready has found its parked jobs within this


@dataclass(eq=False)
class Wait:
    """From a call, or the end of a run that is to be repeated, to the next start or the end."""

    log: Log
    began: float
    until: float
    in_line: float  # since when it has certainly had its place
    names: set


class Room:
    def __init__(self, history):
        self.history, self.lag = history, history.lag
        self.needs = cache(self._needs)
        self.paused = defaultdict(Spans)
        for run, names in pauses(history):
            for name in names:
                self.paused[name] |= Spans([(run.stop, self._after(run.stop, run.log.call.pause))])
        self._usage = {window: self._steps(uses) for window, uses in history.uses.items()}
        self.waits = [wait for log in history.logs.values() for wait in self._waits_of(log)]
        self.lines = defaultdict(list)
        for wait in self.waits:
            for name in wait.names:
                self.lines[name].append(wait)
        self._count_unused_charges()

    def _count_unused_charges(self):
        """A process that is killed between a charge and its body gives nothing back."""
        uses = {window: list(each) for window, each in self.history.uses.items()}
        for kill in (each for each in self.history.troubles if each.kind == "kill"):
            for wait in (each for each in self.waits if each.began <= kill.began <= each.until):
                needs = self.needs_at(wait.log, kill.began)
                is_there = wait.log.is_job or wait.log.process == kill.process
                if is_there and (
                    wait.log.call.stall or all(self.fits(e, kill.began) for e in needs)
                ):
                    charge = Run(wait.log, kill.process, 0, kill.began, {}, needs)
                    for need in (each for each in needs if each.per):
                        uses.setdefault((need.name, need.per), []).append((charge, need))
        self._usage = {window: self._steps(each) for window, each in uses.items()}

    def _needs(self, log, version):
        return self.history.application.needs(log.call, version, sorted(log.versions))

    def needs_at(self, log, moment):
        return self.needs(log, self.history.version_at(log, moment))

    def _steps(self, uses):
        """The times at which a key's use changes, and what it is from each."""
        changes = [(run.start, need.cost) for run, need in uses]
        changes += [(self._frees(run, need), -need.cost) for run, need in uses]
        changes.sort()
        return [at for at, _ in changes], [0, *accumulate(change for _, change in changes)]

    def _frees(self, run, need):
        return self._after(run.start, need.per) if need.per else run.stop + self.lag

    def _after(self, moment, seconds):
        """By the server's clock."""
        until = moment + seconds + self.lag
        return until + self.history.set_back(
            moment, inf if self.history.set_back(moment, until) else 0
        )

    def _waits_of(self, log):
        if log.is_job and not log.was_queued:
            return
        names = {need.name for version in log.versions for need in self.needs(log, version)}
        # That a job was lost is a violation of its own, and it waits no longer.
        end = log.finished if log.finished < inf else log.records[-1]["at"]
        starts = [*(run.start for run in log.runs), end]
        for began, until in zip([log.asked, *(run.stop for run in log.runs)], starts, strict=True):
            if began < (until := min(until, end)):
                # A job that stalls has had its turn, even if it is handed back before its body.
                since = max([began, *(e["began"] for e in log.said("trouble") if e["at"] < until)])
                blocks = [
                    e["at"] for e in log.said("deferred") if e["position"] and e["at"] > since
                ]
                in_line = min([*blocks, until]) if log.is_job else began + log.call.stall + self.lag
                yield Wait(log, began, until, in_line, names)

    def used(self, need, moment):
        times, totals = self._usage.get((need.name, need.per), ((), [0]))
        return totals[bisect_right(times, moment)]

    def fits(self, need, moment, beside=0, limit=inf):
        """Whether it does `beside` that much more, and under that `limit` too."""
        used, limit = self.used(need, moment), min(limit, need.limit)
        if used + beside + need.cost > limit or moment in self.paused[need.name]:
            return False
        if need.per or not used:
            return True
        holders = self.history.uses[need.name, 0]
        limits = [e.limit for run, e in holders if run.start <= moment < self._frees(run, e)]
        return used + beside < min(limits, default=inf)

    def changes(self, names, began, until):
        """The times in between at which something happens to those keys."""
        for name in names:
            times = self._changes[name]
            yield from times[bisect_right(times, began) : bisect_left(times, until)]

    @cached_property
    def _changes(self):
        changes = defaultdict(list)
        for (name, _), (times, _) in self._usage.items():
            changes[name] += times
        for name, line in self.lines.items():
            changes[name] += [each for wait in line for each in (wait.began, wait.until)]
            changes[name] = sorted(changes[name] + self.paused[name].edges)
        return changes

    def others(self, wait, name, moment):
        line = self.lines[name]
        return [e for e in line if e.log is not wait.log and e.began <= moment < e.until + self.lag]

    def is_for_older(self, wait, need, moment):
        """Whether the room that a key has may belong to those who came earlier.

        They go first if they can. A key may also keep room for one that is blocked elsewhere.
        """
        kept, limit = 0, inf
        for older in self.others(wait, need.name, moment):
            if older.log.asked > wait.in_line:
                continue
            needs = self.needs_at(older.log, moment)
            here = [each for each in needs if each.name == need.name]
            if not all(self.fits(each, moment) for each in here):
                return True
            if all(self.fits(each, moment) for each in needs):
                return True
            for each in (each for each in here if each.per == need.per):
                kept, limit = max(kept, each.cost), min(limit, inf if each.per else each.limit)
        return not self.fits(need, moment, kept, limit)

    def absences(self, log):
        """When a job is not due, or is out of the workers' reach, or has to let others go first."""
        history, spans = self.history, [(log.asked, min(log.accepted, log.over) + log.call.delay)]
        signs = [each["at"] for each in log.said("deferred", "start", "skipped", "ended")] + [inf]
        if log.accepted == inf:
            spans = [(log.asked, signs[0])]
        spans.append((log.asked, min(self._queue_reaches[log], signs[0])))
        spells = [e for e in history.by_what["hidden"] if log.call.id in e["ids"]]
        spells = [(each["at"], each["seconds"]) for each in spells]
        spells += [
            (e["at"], e["delay"]) for e in log.said("deferred") if e["reason"] == "unavailable"
        ]
        for at, seconds in spells:
            spans.append((at, min(at + seconds, signs[bisect_right(signs, at + self.lag)])))
        spans += [
            (r.stop, self._after(r.stop, log.call.pause))
            for r in log.runs
            if r.ended == "retry after"
        ]
        # On Taskiq a retry has the delay of its dispatch. A try may also end before its body.
        ends = [run.stop for run in log.runs] + [e["at"] + log.call.stall for e in log.said("lost")]
        spans += [(end, end + log.call.delay) for end in ends if log.call.delay]
        return Spans(spans + self._gives_way[log])

    @cached_property
    def _queue_reaches(self):
        """For each job, when the workers had taken those that were due before it."""
        jobs = [log for log in self.history.logs.values() if log.was_queued]
        jobs.sort(key=lambda log: log.asked + log.call.delay)
        signs = (log.said("deferred", "start", "skipped", "ended") for log in jobs)
        taken = accumulate((each[0]["at"] if each else 0 for each in signs), max, initial=0)
        return dict(zip(jobs, taken, strict=False))

    @cached_property
    def _gives_way(self):
        history, spans = self.history, defaultdict(list)
        for line in history.groups(lambda rule: rule.order_timeout).values():
            for log, rule in line:
                for other, _ in line:
                    is_behind = log.came_before(other) and not log.call.delay
                    if (
                        other is not log
                        and not is_behind
                        and (other.was_queued or not other.outcome)
                    ):
                        spans[log].append((other.asked, self._leaves_line(other, rule)))
        for dispatches in history.groups(lambda rule: rule.what == "debounce").values():
            for log, rule in dispatches:
                for other, _ in dispatches:
                    if other is not log and not other.came_before(log):
                        spans[log].append((other.asked, inf))
                    heard = min([other.accepted, *(each["at"] for each in other.records[1:2])])
                    spans[log].append(
                        (other.asked, self._after(heard, other.call.delay + rule.quiet))
                    )
        return spans

    def _leaves_line(self, log, rule):
        """A job that ends unseen by the library is waited for until its `order_timeout`."""
        if not log.was_queued:
            return log.asked
        is_unseen = log.outcome and log.outcome.get("error") in ("JobExecutionFailed", "LockError")
        return log.over + (rule.order_timeout if is_unseen else 0)

    @cached_property
    def no_slot(self):
        """When no worker is up, or one is full: a broker may have handed the job to that one."""
        workers = {name: each for name, each in self.history.processes.items() if each.slots}
        up = [(each.ready + START_UP, min(each.stopping, each.down)) for each in workers.values()]
        full = [span for name, each in workers.items() for span in self._full(name, each.slots)]
        return Spans([*full, *Spans(each for each in up if each[0] < each[1]).gaps(-inf, inf)])

    def _full(self, worker, slots):
        """A job that is blocked or skipped also takes a slot, for a moment."""
        history = self.history
        busy = [(r.start, r.stop) for r in history.runs if r.process == worker and r.log.is_job]
        pickups = history.by_what["deferred"] + history.by_what["skipped"]
        busy += [
            (each["at"] - self.lag, each["at"]) for each in pickups if each["process"] == worker
        ]
        steps = sorted([(at, 1) for at, _ in busy] + [(at + self.lag, -1) for _, at in busy])
        totals = accumulate(change for _, change in steps)
        for (began, _), (until, _), total in zip(steps, steps[1:], totals, strict=False):
            if total >= slots:
                yield began, until
