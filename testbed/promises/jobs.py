"""The promises that each job ends, once, and those about unique, ordered and debounced jobs."""

from collections import defaultdict
from math import inf

from .history import CUTS_OFF, FORGETS, STOPS, Violation

ARRIVAL = 0.5  # a newer dispatch that reached a worker this long ago has been heard of

# What a call may end with when nothing is wrong, and what trouble adds to that.
USUAL_ERRORS = {None, "Failed", "TryAgain", "RetryAfter", "LockBusy", "LockLost", "JobSkipped"}
USUAL_ERRORS |= {"TimeoutError", "JobExecutionFailed"}
ERRORS_OF_TROUBLE = {"LockUnavailable", "SendTaskError", "LockError"}
ERRORS_OF_TROUBLE |= {"ConnectionError", "BusyLoadingError"}  # from the queue's own client


def every_call_ends(history):
    for record in history.by_what["restless"]:
        yield Violation("waiting is not polling", record["at"], "the processes never came to rest")
        return
    for log in history.logs.values():
        if not log.outcome and (log.was_queued or not log.is_job) and log.finished == inf:
            text = f"{log} neither ran to its end nor failed"
            yield Violation("nothing is lost", log.records[-1]["at"], text, (log,))


def errors_have_causes(history):
    for log in history.logs.values():
        for record in log.said("ended", "refused"):
            error, at = record.get("error"), record["at"]
            is_troubled = history.troubled.touch(log.asked, at)
            is_expected = error in USUAL_ERRORS or (is_troubled and error in ERRORS_OF_TROUBLE)
            if error == "JobExecutionFailed":  # as ARQ says when a job is out of tries
                is_expected = is_troubled or len(log.runs) >= history.kind(log).tries
            elif error is None:
                is_expected = any(run.ended == "done" for run in log.runs)
            if not is_expected:
                text = f"{log} ended with {error}: {record.get('text')}"
                yield Violation("errors have causes", at, text, (log,), record.get("key"))
    for record in history.by_what["error"]:
        yield Violation("errors have causes", record["at"], record["text"])


def trouble_is_logged(history):
    for record in history.by_what["ended"] + history.by_what["refused"]:
        warnings = (e for e in history.by_what["warned"] if e["process"] == record["process"])
        if record.get("error") != "LockUnavailable":
            continue
        # A server that answers, but too late for a lease, is not unreachable.
        is_slow = record["at"] in history.during(
            "slow", "freeze", process=record["process"], after=1
        )
        if not (is_slow or any(each["at"] <= record["at"] for each in warnings)):
            log = history.logs[record["id"]]
            text = f"Redis failed {log}, and its process had logged no trouble"
            yield Violation("trouble is never silent", record["at"], text, (log,))


def nothing_piles_up(history):
    for record in history.by_what["left"]:
        text = f"{record['key']} was left in {record['process'] or 'Redis'}"
        yield Violation("nothing piles up", record["at"], text, (), record["key"])


def finished_jobs_stay_so(history):
    """Unless the worker stopped, or Redis was out of its reach, before the end was on record."""
    for log in history.logs.values():
        first = next((run for run in log.runs if run.ended == "done" and not run.lost), None)
        again = first and next((run for run in log.runs if run.start > first.stop), None)
        if again and not log.said("lost"):
            doubts = history.during(*STOPS, *CUTS_OFF, "restart", process=first.process, after=1)
            doubts |= history.during(*FORGETS, after=again.start - first.start)
            if not doubts.touch(first.start, first.stop + 1):
                text = f"{log} had finished, and ran again"
                yield Violation("a finished job is not run again", again.start, text, (log,))


def _claims(history):
    """The dispatches that compete for each claim."""
    claims = defaultdict(list)
    for name, dispatches in history.groups(lambda rule: rule.what == "unique").items():
        for log, rule in dispatches:
            tick = rule.until == "tick" and (log.wall + log.call.delay) // rule.unique_for
            claims[name, tick].append((log, rule))
    return claims


def _claim_ends(log, rule):
    """The earliest and the latest that the docs allow."""
    lapses = log.asked + log.call.delay + rule.unique_for
    if rule.until in ("expired", "tick"):
        return lapses, lapses + log.accepted - log.asked + rule.unique_for * (rule.until == "tick")
    start = log.runs[0].start if log.runs and rule.until == "started" else inf
    return min(lapses, start, log.finished, *(run.stop for run in log.runs[-1:])), min(
        start, log.over
    )


def duplicates_are_dropped(history):
    for (name, _), dispatches in _claims(history).items():
        for first, rule in dispatches:
            until = _claim_ends(first, rule)[0] - history.lag
            for second, _ in dispatches:
                is_duplicate = first.came_before(second) and second.accepted < until
                is_sure = not history.troubled.touch(first.asked, second.accepted)
                if is_duplicate and is_sure and history.keeps_rule(first, rule):
                    text = f"{second} was sent while {first} had the claim {name}"
                    yield Violation(
                        "one job for a key", second.accepted, text, (second, first), name
                    )


def only_duplicates_are_dropped(history):
    for (name, _), dispatches in _claims(history).items():
        rivals = {log.call.id: (log, rule) for log, rule in dispatches}
        for log, _ in dispatches:
            for record in (each for each in log.said("skipped") if each["reason"] == "duplicate"):
                rival, rule = rivals.get(record["rival"], (None, None))
                if (other := history.logs.get(record["rival"])) and other.versions != {log.version}:
                    continue  # a job that was sent before a deploy has the new key too
                if rival is None or rival is log or not rival.was_queued:
                    ended = rival.asked if rival else -inf
                else:
                    ended = _claim_ends(rival, rule)[1] + history.lag
                if ended < log.asked and (
                    not rival or not history.troubled.touch(ended, log.asked)
                ):
                    text = f"{log} was dropped for {record['rival']}, which had no claim"
                    logs = (log, rival) if rival else (log,)
                    yield Violation("only duplicates are dropped", record["at"], text, logs, name)


def ordered_lines(history):
    """A job that is sent with a delay takes its place when it arrives, so it has no known one."""
    for name, line in history.groups(lambda rule: rule.order_timeout).items():
        placed = [(log, rule) for log, rule in line if not log.call.delay]
        yield name, [(log, rule) for log, rule in placed if history.keeps_rule(log, rule)]


def order_holds(history):
    for name, line in ordered_lines(history):
        for first, _ in line:
            if first.said("overtaken") or not first.runs:
                continue
            until = min(first.finished, first.runs[-1].stop)
            for second in (log for log, _ in line if first.came_before(log) and log.runs):
                if second.runs[0].start < until and not first.runs[-1].lost:
                    text = f"{second} started on {name} before {first} had ended"
                    yield Violation(
                        "order holds", second.runs[0].start, text, (first, second), name
                    )
                    break


def only_missing_jobs_are_overtaken(history):
    for name, line in ordered_lines(history):
        for log, rule in line:
            for record in log.said("overtaken") if log.accepted < inf else ():
                at, waits = (
                    record["at"],
                    [e for e in log.said("deferred") if e["at"] < record["at"]],
                )
                is_elsewhere = waits and waits[-1]["key"] != name and waits[-1]["position"]
                is_early = at < log.asked + rule.order_timeout - history.lag
                if (is_elsewhere or is_early) and not history.troubled.touch(log.asked, at):
                    why = f"it waited for {waits[-1]['key']}" if waits else "it had only been sent"
                    text = f"{log} was overtaken on {name}, though {why}"
                    yield Violation("only missing jobs are overtaken", at, text, (log,), name)


def debounced_keys(history):
    for name, dispatches in history.groups(lambda rule: rule.what == "debounce").items():
        yield name, [(log, rule) for log, rule in dispatches if history.keeps_rule(log, rule)]


def only_the_last_dispatch_runs(history):
    for name, dispatches in debounced_keys(history):
        for log, rule in dispatches:
            for run in log.runs:
                served = [e.asked for e, _ in dispatches if e.runs and e.runs[0].start < run.start]
                unserved = [e.asked for e, _ in dispatches if e.asked > max(served, default=-inf)]
                is_early = run.start < min([log.asked, *unserved]) + rule.max_delay - history.lag
                is_first = run is log.runs[0] and not history.troubled.touch(log.asked, run.start)
                if is_first and is_early and run.start < log.asked + rule.quiet - history.lag:
                    text = f"{log} started before {name} had been quiet for {rule.quiet:g} s"
                    yield Violation("debounce waits for quiet", run.start, text, (log,), name)
                for newer in (each for each, _ in dispatches if log.came_before(each)):
                    if newer.runs and newer.runs[0].start < run.start:
                        promise, text = "no older dispatch runs", f"{log} ran after {newer}"
                    elif is_first and _is_heard_of(history, newer, run.start, is_early):
                        promise, text = "superseded until it starts", f"{log} ran despite {newer}"
                    else:
                        continue
                    yield Violation(promise, run.start, f"{text} on {name}", (log, newer), name)
                    break


def _is_heard_of(history, newer, moment, is_before_max_delay):
    """After `max_delay`, a dispatch may run although a newer one is still on its way."""
    if is_before_max_delay:
        return newer.accepted < moment - history.lag
    return any(each["at"] < moment - ARRIVAL for each in newer.said("deferred"))


def the_last_dispatch_runs(history):
    for name, dispatches in history.groups(lambda rule: rule.what == "debounce").items():
        logs = {log.call.id: log for log, _ in dispatches}
        for log in logs.values():
            if (
                log.outcome
                and log.outcome.get("reason") == "superseded"
                and log.finished == log.over
            ):
                rival = logs.get(log.outcome["rival"])
                if rival is None or rival is log or rival.came_before(log) or not rival.was_queued:
                    text = f"{log} was superseded by {log.outcome['rival']}, no later job of {name}"
                    pair = (log, rival) if rival else (log,)
                    yield Violation("the last dispatch runs", log.over, text, pair, name)


CHECKS = (every_call_ends, errors_have_causes, trouble_is_logged)
CHECKS += (nothing_piles_up, finished_jobs_stay_so)
CHECKS += (duplicates_are_dropped, only_duplicates_are_dropped)
CHECKS += (order_holds, only_missing_jobs_are_overtaken)
CHECKS += (only_the_last_dispatch_runs, the_last_dispatch_runs)
