"""The promises about waiting: that it is not for nothing, and ends when it should."""

from itertools import pairwise
from math import inf

from .history import CUTS_OFF, STOPS, Violation
from .jobs import debounced_keys
from .spans import Spans

PROMPTLY = 1  # a waiter whose rules all have room starts within this
FAILS_WITHIN = 5.5  # when Redis cannot be reached
LONGEST_BACKOFF = 300
# A caller with several keys starves if later ones fill a key this often for each that it has.
ROUNDS = 4


def no_idle_room(history, room):
    # These stop everybody. Other troubles excuse a delay, but not any number of them in a row.
    halted = history.during("outage", "full", "damage", "bare")
    for wait in room.waits:
        if wait.until - wait.began <= PROMPTLY:
            continue
        log, away = wait.log, halted
        if log.is_job:
            away = away | room.absences(log) | room.no_slot
        for began, until in away.gaps(wait.began, wait.until):
            if violation := _idle_within(history, room, wait, began, until):
                yield violation
                break


def _idle_within(history, room, wait, began, until):
    if until - began <= PROMPTLY:
        return None
    edges = (each for each in history.troubled.edges if began < each < until)
    times = sorted({began, until, *edges, *room.changes(wait.names, began, until)})
    stretch = []
    for first, last in [*pairwise(times), (until, inf)]:
        needs = room.needs_at(wait.log, first)
        if last < inf and all(room.fits(need, (first + last) / 2) for need in needs):
            stretch.append((first, last))
            continue
        if stretch and stretch[-1][1] - stretch[0][0] > PROMPTLY:
            idle = calm = 0
            for first, last in stretch:
                moment = (first + last) / 2
                needs = room.needs_at(wait.log, moment)
                if not any(room.is_for_older(wait, need, moment) for need in needs):
                    idle += last - first
                    calm = 0 if moment in history.troubled else calm + last - first
                if calm > PROMPTLY + 2 * history.lag or idle > history.timing.standstill:
                    text = f"{wait.log} waited from {last - (calm or idle):.3f} to {last:.3f}"
                    text += ", with room under all of its rules"
                    return Violation("no idle room", last - (calm or idle), text, (wait.log,))
        stretch = []
    return None


def nobody_starves(history, room):
    """With one key it is first come, first served. With several, later callers may pass a while."""
    for wait in room.waits:
        log, excuses = wait.log, history.troubled
        if wait.until - wait.in_line <= PROMPTLY:
            continue
        if log.is_job:
            excuses = excuses | room.absences(log) | room.no_slot
        passers, needs = {}, room.needs_at(log, wait.until)
        for need in needs:
            others = [each for each in needs if each.name != need.name]
            for run, _ in history.uses.get((need.name, need.per), ()):
                is_later = run.log.asked > wait.in_line and run is run.log.runs[0]
                if (
                    is_later
                    and run.start < wait.until - PROMPTLY - 2 * history.lag
                    and not excuses.touch(run.start - 3, run.start + PROMPTLY)
                    and all(room.fits(each, run.start) for each in others)
                    # A pause takes back the turn of one that was on its way.
                    and run.start + history.lag not in room.paused[need.name]
                ):
                    passers.setdefault(need.name, []).append(run)
            runs = passers.get(need.name, [])
            if len(runs) > (ROUNDS * len(needs) * need.limit if others else 0):
                text = f"{len(runs)} who came later passed {log} on {need.name}"
                logs = (log, *(run.log for run in runs[:3]))
                yield Violation("nobody starves", runs[0].start, text, logs, need.name)
                break


def max_delay_holds(history, room):
    """For a job with no other rule, under a stream of dispatches that never goes quiet."""
    for name, dispatches in debounced_keys(history):
        runs = [run for run, _ in history.uses.get((name, 0), ())]
        if any(len(history.kind(log).rules) > 1 or log.call.delay for log, _ in dispatches):
            continue
        excuses = history.troubled | room.no_slot | Spans((r.start, r.stop) for r in runs)
        for log, rule in dispatches:
            due = log.accepted + rule.max_delay
            late = due + 2 * PROMPTLY + 2 * history.lag
            is_waiting = any(each.asked < due and each.over > late for each, _ in dispatches)
            is_waiting |= any(due < each.asked < late < each.over for each, _ in dispatches)
            is_simple = not any(e.call.mishap or r.max_wait is not None for e, r in dispatches)
            if is_waiting and is_simple and not excuses.touch(log.asked, late):
                text = f"nothing ran on {name} within max_delay of {log}"
                yield Violation("max_delay holds", due, text, (log,), name)
                break


def backoff_bounds_absence(history, room):
    for log in history.logs.values():
        for record in (each for each in log.said("deferred") if each["position"]):
            rules = history.rules_of(log, record["key"])
            cap = max((each.backoff or LONGEST_BACKOFF for each in rules), default=LONGEST_BACKOFF)
            if record["delay"] > cap + 0.001:
                text = f"{log} was sent away for {record['delay']:g} s, and its backoff is {cap:g}"
                yield Violation("backoff is the longest", record["at"], text, (log,), record["key"])
                break


def waits_end(history, room):
    """A block's `wait` bounds all of its acquisition, and the sum of its `max_wait`s a job's."""
    for wait in room.waits:
        log, kind = wait.log, history.kind(wait.log)
        rules = [rule for rule in kind.rules if rule.what != "unique"]
        limits = [0 if rule.on_busy == "skip" else rule.max_wait for rule in rules]
        if not limits or None in limits or not wait.names or len(log.versions) > 1:
            continue
        due = wait.began + sum(limits) + 1.5 * PROMPTLY + 2 * history.lag
        if log.is_job:
            excuses = history.troubled | room.no_slot | room.absences(log)
            is_excused = excuses.touch(wait.in_line, wait.until)
            due += wait.in_line - wait.began
        else:
            cut_off = history.during(*set(CUTS_OFF) - {"slow"}, process=log.process)
            slow = [
                t for t in history.troubles if t.kind == "slow" and t.process in (None, log.process)
            ]
            delays = [
                t.record["delay"] for t in slow if t.began < wait.until and t.until > wait.began
            ]
            due += 6 * max(delays, default=0)  # to connect, ask, ask again and leave
            due += FAILS_WITHIN * cut_off.touch(wait.began, wait.until)
            is_excused = history.during(*STOPS, "stall", process=log.process).touch(wait.began, due)
        if wait.until > due and not is_excused:
            text = f"{log} waited for {wait.until - wait.began:.3f} s, and may for {sum(limits):g}"
            yield Violation("a wait ends", due, text, (log,))


def only_busy_keys_refuse(history, room):
    """A caller gives up only when a rule's own keys have blocked it for as long as it allows."""
    for wait in room.waits:
        log, outcome = wait.log, wait.log.outcome or {}
        gave_up = outcome.get("error") == "LockBusy" or outcome.get("reason") == "busy"
        if not gave_up or wait.until != log.over or history.troubled.touch(log.asked, log.over):
            continue
        if any(run.ended == "retry after" for run in log.runs):
            continue  # which `max_wait` bounds too
        name = outcome["key"]
        rules = history.rules_of(log, name)
        names = sorted({name}.union(*(rule.names(log.call.kind, log.call) for rule in rules)))
        needs = [e for v in log.versions for e in room.needs(log, v) if e.name in names]
        rules = rules or history.kind(log).rules
        limits = [0 if rule.on_busy == "skip" else rule.max_wait for rule in rules]
        allowed = min(inf if each is None else each for each in limits)
        began = wait.began - history.lag
        blocked = 0
        for first, last in pairwise(
            sorted({began, log.over, *room.changes(names, began, log.over)})
        ):
            moment = (first + last) / 2
            is_full = not all(room.fits(need, moment) for need in needs)
            is_contended = any(room.others(wait, each, moment) for each in names)
            if is_full or is_contended or name.startswith("debounce:"):
                blocked += last - first
        if not blocked or blocked < allowed - 2 * history.lag:
            text = f"{log} gave up on {name}, which had blocked it for {blocked:.3f} s"
            yield Violation("only a busy key refuses", log.over, text, (log,), name)


CHECKS = (no_idle_room, nobody_starves, max_delay_holds, backoff_bounds_absence)
CHECKS += (waits_end, only_busy_keys_refuse)
