"""The promises about leases and rates."""

from itertools import pairwise
from math import inf

from .history import CUTS_OFF, FORGETS, STOPS, Violation

CLEAN_UP = 1  # a call that is cancelled has ended within this, also with Redis out of reach


def one_holder(history):
    """No more hold a key than the strictest of them allows."""
    for (name, per), uses in history.uses.items():
        inside = []
        for run, need in uses if not per else ():
            inside = [each for each in inside if each[0] > run.start]
            if (until := _sure_until(history, run, need)) > run.start:
                inside.append((until, need.limit, run.log))
                if len(inside) > (limit := min(each[1] for each in inside)):
                    text = f"{len(inside)} hold {name} at once, and its limit is {limit}"
                    logs = [each[2] for each in reversed(inside)]
                    yield Violation("one holder", run.start, text, logs, name)


def _sure_until(history, run, need):
    """A body that cannot be stopped goes on without its lease, which the docs allow."""
    is_unrenewed = history.kind(run.log).form == "lease"
    if need.rule.what == "unique":
        doubts = history.during(*CUTS_OFF, "freeze", process=run.process, after=1)
    elif run.lost or run.ended == "killed":
        doubts = history.during("freeze", *FORGETS * is_unrenewed, process=run.process)
    elif is_unrenewed:
        doubts = history.during(*FORGETS)
    else:
        return run.stop
    return min([run.stop - history.lag, *(began for began, until in doubts if until > run.start)])


def fences_rise(history):
    if history.set_back(0, history.end) and history.during(*FORGETS).edges:
        return  # with its counter lost, a fence is only as good as the server's clock
    for (name, _), uses in history.uses.items():
        held = [(run, need) for run, need in uses if name in run.fences and not run.lost]
        owners = {}
        for run, _ in held:  # a wrapper may call the body again under one lease
            if (owner := owners.setdefault(run.fences[name], run.log)) is not run.log:
                text = f"a fence of {name} was given twice"
                yield Violation("fences rise", run.start, text, (run.log, owner), name)
        # Holders that share a key may start in another order than they were granted it.
        for (first, one), (second, other) in pairwise(held):
            is_exclusive = one.limit == other.limit == 1 and first.ended != "killed"
            if is_exclusive and second.fences[name] < first.fences[name]:
                text = f"the fence of {name} fell"
                yield Violation("fences rise", second.start, text, (second.log, first.log), name)


def holders_keep_their_locks(history):
    """Only `max_hold`, or trouble for half of the `ttl`, may cost a holder its lock."""
    runs = {held: run for run in reversed(history.runs) for held in run.fences.items()}
    for record in history.by_what["lost"]:
        at, name = record["at"], record["key"]
        if (run := runs.get((name, record["fence"]))) is None:
            continue
        rules = history.rules_of(run.log, name)
        ttl = min(rule.ttl or history.application.ttl for rule in rules)
        if record["reason"] == "max_hold":
            longest = min(rule.max_hold or inf for rule in rules)
            is_excused = at > run.start + longest - history.lag
            # It counts from the grant, which a trouble or a stall may have left well behind.
            is_excused |= longest < inf and history.troubled.touch(run.start - longest, run.start)
        elif history.kind(run.log).form == "lease":
            is_excused = history.during(*CUTS_OFF, *STOPS).touch(run.start - ttl, at)
        else:
            away = history.during(*set(CUTS_OFF) - {*FORGETS}, "freeze", process=run.process)
            is_excused = away.length(at - 1.5 * ttl, at) >= ttl / 2
            is_excused |= history.during("slow", "damage", after=ttl).touch(at, at)
        if not is_excused:
            text = f"{run.log} lost {name} ({record['reason']})"
            yield Violation("a live holder keeps its lock", at, text, (run.log,), name)


def holders_are_stopped(history):
    """At `max_hold`, and when a lease is lost."""
    losses = {(each["key"], each["fence"]): each for each in history.by_what["lost"]}
    for run in history.runs:
        if history.kind(run.log).form == "lease":
            continue
        # A server that forgets, with its clock behind, may give an earlier call's fence again.
        own = (each for each in map(losses.get, run.fences.items()) if each)
        own = (each for each in own if each["id"] in (None, run.log.call.id))
        deadlines = [each["at"] for each in own if each["at"] > run.log.asked]
        for name in run.fences:
            rules = history.rules_of(run.log, name)
            if all(each.max_hold for each in rules):
                deadlines.append(run.start + max(each.max_hold for each in rules))
        due = min(deadlines, default=run.stop) + history.lag
        if due < run.stop and not history.during(*STOPS, process=run.process).touch(due, run.stop):
            text = f"{run.log} went on for {run.stop - due:.3f} s after its lease had ended"
            yield Violation("a holder is stopped", due, text, (run.log,))


def losses_are_raised(history):
    for log in history.logs.values():
        if log.runs and log.runs[-1].lost and history.kind(log).form != "lease":
            is_quiet = log.outcome and log.outcome["what"] == "ended" and "error" not in log.outcome
            if is_quiet and all(run.lost or run.ended != "done" for run in log.runs):
                text = f"{log} lost its lease, and ended with no error"
                yield Violation("a holder is stopped", log.over, text, (log,))


def cancellations_arrive(history):
    for log in (each for each in history.logs.values() if each.call.cancel_after is not None):
        due = log.asked + log.call.cancel_after
        if history.during(*STOPS, process=log.process).touch(log.asked, log.over):
            continue
        is_quiet = log.outcome and "error" not in log.outcome
        is_ignored = is_quiet or any(run.stop > due + history.lag for run in log.runs)
        if log.over > due + (history.lag if is_ignored else CLEAN_UP):
            text = f"{log} was cancelled, and {'went on' if is_ignored else 'was slow to end'}"
            yield Violation("a cancellation arrives", due, text, (log,))


def nobody_waits_for_itself(history):
    for record in history.by_what["reentered"]:
        log = history.logs[record["id"]]
        text = f"{log} asked for {record['key']}, which it held, and got no LockReentry"
        yield Violation("no self-deadlock", record["at"], text, (log,), record["key"])


def rates_are_exact(history):
    """The costs that start in any window, apart from the charges that Redis has lost."""
    forgetting = history.during(*FORGETS, "clock step")
    for (name, per), uses in history.uses.items():
        inside = []
        for run, need in uses if per else ():
            inside = [each for each in inside if each[0].start > run.start - per + history.lag]
            inside = [each for each in inside if not forgetting.touch(each[0].start, run.start)]
            inside.append((run, need))
            # Runs that start together may have been charged in either order.
            limit = max(e[1].limit for e in inside if e[0].start >= run.start - history.lag)
            if (used := sum(each[1].cost for each in inside)) > limit:
                text = f"{used} started on {name} within {per:g} s, and its limit is {limit}"
                logs = [each[0].log for each in reversed(inside)]
                yield Violation("a rate is exact", run.start, text, logs, name)


def pauses(history):
    """Each RetryAfter, with the rates that it pauses: those that depend on arguments, or all."""
    for run in history.runs:
        if run.ended == "retry after":
            rates = [need for need in run.needs if need.per]
            own = [need for need in rates if any("{" in key for key in need.rule.keys)]
            yield run, {need.name for need in own or rates}


def pauses_hold(history):
    for paused, names in pauses(history):
        began, until = paused.stop + history.lag, paused.stop + paused.log.call.pause - history.lag
        for run in history.runs:
            if began < run.start < until and not history.troubled.touch(paused.stop, run.start):
                for name in sorted(names.intersection(need.name for need in run.needs)):
                    text = f"{run.log} started while {paused.log} had paused {name}"
                    yield Violation("a pause holds", run.start, text, (run.log, paused.log), name)


CHECKS = (one_holder, fences_rise, holders_keep_their_locks, holders_are_stopped)
CHECKS += (losses_are_raised, cancellations_arrive, nobody_waits_for_itself)
CHECKS += (rates_are_exact, pauses_hold)
