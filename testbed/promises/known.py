"""Faults that the library is known to have. A violation that none of them explains fails the run.

Each says which promises it breaks and in which circumstances, as narrowly as it can, and names a
seed that shows it. A test plays that seed, so a fault that is fixed has to leave this list.
"""

from collections.abc import Callable
from typing import NamedTuple

from .history import CUTS_OFF
from .liveness import PROMPTLY
from .locks import pauses


class Known(NamedTuple):
    name: str
    promises: tuple[str, ...]
    seed: int
    applies: Callable


KNOWN = []


def explain(history, violation):
    """The name of the known failure that this is, or None."""
    fitting = (each for each in KNOWN if violation.promise in each.promises)
    return next((each.name for each in fitting if each.applies(history, violation)), None)


def known(*promises, seed):
    def register(applies):
        KNOWN.append(Known(applies.__name__.replace("_", " "), promises, seed, applies))

    return register


def _hit(history, violation, *kinds, after):
    """Whether such a trouble came at most `after` seconds before it."""
    return violation.at in history.during(*kinds, after=after)


def _lived_through(history, violation, *kinds):
    began = min((log.asked for log in violation.calls), default=0)
    return history.during(*kinds).touch(began, violation.at)


def _was_in_use(history, violation, began, until):
    """Whether a call for its keys was under way at some time in between."""
    logs = history.logs.values()
    if violation.calls:
        logs = [violation.calls[0], *_rivals(history, violation.calls[0])]
    elif violation.key:  # one that was left in Redis, which may be of a whole shard
        logs = [e for e in logs if violation.key.endswith(tuple(_all_names(history, e)))] or logs
    ttl = history.application.longest_ttl
    return any(log.asked <= until and began <= log.over + ttl for log in logs)


def _all_names(history, log):
    rules = (rule for version in log.versions for rule in history.kind(log, version).rules)
    return [name for rule in rules for name in rule.names(log.call.kind, log.call)]


def _needs(history, log):
    return [
        e
        for v in sorted(log.versions)
        for e in history.application.needs(log.call, v, log.versions)
    ]


def _names(history, log):
    return {need.name for need in _needs(history, log)}


def _rivals(history, log):
    """The other calls that need one of its keys."""
    names, others = _names(history, log), (e for e in history.logs.values() if e is not log)
    return [each for each in others if names & _names(history, each)]


# The first that fits explains a violation, so those with the plainest causes come first.

# When Redis forgets


@known("a live holder keeps its lock", "one holder", seed=59)
def a_holder_loses_its_lock_when_redis_forgets(history, violation):
    return _hit(history, violation, "forgetting", after=history.application.longest_ttl + 5)


@known("nothing is lost", seed=377)
def a_failover_loses_parked_messages(history, violation):
    """A worker that is killed just after it has parked one never reports that."""
    (log,) = violation.calls
    may_be_parked = log.said("deferred") or history.during("kill").touch(log.asked, history.end)
    return may_be_parked and history.during("forgetting").touch(log.asked, history.end)


@known("the last dispatch runs", "no older dispatch runs", seed=248)
def debounce_forgets_which_dispatch_is_the_last(history, violation):
    return _lived_through(history, violation, "forgetting")


@known("no idle room", "nobody starves", "order holds", "a wait ends", seed=36)
def jobs_lose_their_places_when_redis_forgets(history, violation):
    return violation.calls[0].is_job and _lived_through(history, violation, "forgetting")


@known("no idle room", "nobody starves", seed=3094)
def a_place_that_a_failover_brings_back_stalls_its_line(history, violation):
    """Its job has finished, so it never answers its call, and no other job is called."""
    log, forgotten = violation.calls[0], history.during("forgetting")
    ends = (each.finished for each in _rivals(history, log) if each.said("deferred"))
    return log.is_job and any(end < log.asked and end in forgotten for end in ends)


@known(
    "no idle room",
    "nothing piles up",
    "nothing is lost",
    "a wait ends",
    "only a busy key refuses",
    "waiting is not polling",
    seed=206,
)
def a_clock_that_steps_back_prolongs_leases_and_calls(history, violation):
    steps = (each for each in history.troubles if each.kind == "clock step")
    lasts = history.set_back(0, history.end) + max(history.application.longest_ttl, 5) + 10
    return any(
        each.began <= violation.at + PROMPTLY
        and (violation.at < each.began + lasts or not violation.calls)
        and _was_in_use(history, violation, each.began, each.began + history.lag)
        for each in steps
    )


@known("nothing piles up", seed=47)
def a_failover_brings_back_what_had_been_cleared(history, violation):
    is_in_redis = violation.text.endswith("Redis")
    spans = history.during("forgetting")
    return is_in_redis and any(_was_in_use(history, violation, *span) for span in spans)


# Queues and brokers


@known("a finished job is not run again", seed=173)
def a_lost_acknowledgement_runs_a_job_again(history, violation):
    return _lived_through(history, violation, "broker cut")


@known("a finished job is not run again", "order holds", seed=1)
def a_task_that_was_both_parked_and_kept_runs_twice(history, violation):
    log = violation.calls[0]
    doubts = (
        ("kill", "freeze", "restart", "deploy", *CUTS_OFF) if log.said("deferred") else ("kill",)
    )
    return len(log.runs) > 1 and history.during(*doubts).touch(log.asked, log.runs[0].start)


@known("no older dispatch runs", seed=3907)
def a_dispatch_that_is_delivered_again_runs_after_a_newer_one(history, violation):
    log = violation.calls[0]
    return log.finished < violation.at or log.runs[0].start < violation.at


@known("no idle room", "nobody starves", seed=3122)
def a_job_whose_worker_dies_between_two_lines_stands_in_neither(history, violation):
    log = violation.calls[0]
    signs = [each["at"] for each in log.said("deferred") if each["at"] < violation.at]
    return (
        len(_names(history, log)) > 1
        and signs
        and history.during("kill").touch(signs[-1], violation.at)
    )


@known("no idle room", "nobody starves", seed=4579)
def a_parked_task_whose_retry_cannot_be_sent_stays_hidden(history, violation):
    log, cuts = violation.calls[0], history.during("broker cut")
    ends = [run.stop for run in log.runs if run.ended != "done"]
    ends += [each["at"] for each in log.said("trouble")]  # its lease may be lost in a stall
    return log.said("deferred") and any(each in cuts for each in ends)


@known(
    "errors have causes",
    "one holder",
    "a finished job is not run again",
    "nothing piles up",
    seed=344,
)
def arq_starts_a_running_job_again_for_the_age_of_its_marker(history, violation):
    """ARQ then fails to delete the job from its table twice."""
    logs = violation.calls or history.logs.values()
    return any(each.get("error") == "KeyError" for log in logs for each in log.said("ended"))


# Rules in combination


@known("only a busy key refuses", seed=76)
def max_wait_counts_the_time_of_other_rules(history, violation):
    log = violation.calls[0]
    rules = [each for each in history.kind(log).rules if each.what != "unique"]
    limits = [each.max_wait for each in rules if each.max_wait is not None]
    return rules[1:] and limits and log.over - log.asked > min(limits) - history.lag


@known("a rate is exact", "a pause holds", seed=16)
def a_body_that_is_called_again_is_not_charged(history, violation):
    runs = (run for log in violation.calls for run in log.runs)
    return any(run.ended == "flaky" and run.start <= violation.at for run in runs)


@known("a rate is exact", seed=169)
def a_body_that_starts_late_is_not_charged_again(history, violation):
    late = history.during(
        "stall", "freeze", "slow", "cut", "silence", "outage", "lost reply", after=1
    )
    return any(run.start in late for log in violation.calls for run in log.runs)


@known("only missing jobs are overtaken", seed=39)
def an_ordered_job_is_overtaken_while_another_rule_blocks_it(history, violation):
    return "though it waited for" in violation.text and not violation.text.endswith(violation.key)


@known("backoff is the longest", seed=32)
def a_job_stays_away_until_its_rate_has_room(history, violation):
    return violation.key.startswith("rate:")


@known("superseded until it starts", seed=691)
def a_blocked_dispatch_is_not_superseded_after_max_delay(history, violation):
    log = violation.calls[0]
    first = min(each.asked for each in [log, *_rivals(history, log)])
    return violation.at >= first + history.kind(log).rule("debounce").max_delay


@known("nothing piles up", seed=418)
def a_send_that_was_cut_short_stays_in_its_debounce_key(history, violation):
    name = violation.key.removeprefix("debounce:")
    dispatches = history.groups(lambda rule: rule.what == "debounce").get(name, ())
    return any(not log.was_queued for log, _ in dispatches)


@known("no idle room", "only a busy key refuses", seed=675)
def retry_after_pauses_the_rates_of_other_tenants(history, violation):
    names = _names(history, violation.calls[0])
    return any(
        names & {need.name for need in run.needs if need.per} - paused
        and run.stop - 1 <= violation.at <= run.stop + run.log.call.pause + history.lag
        for run, paused in pauses(history)
    )


@known("no idle room", "nobody starves", seed=1063)
def parked_jobs_keep_the_rate_that_they_were_parked_under(history, violation):
    deployed = [each.began for each in history.troubles if each.kind == "deploy"]
    first, last = history.application.versions[0], history.application.versions[-1]
    changed = {name for name in first if first[name] != last[name]}
    logs = [violation.calls[0], *_rivals(history, violation.calls[0])]
    return deployed and any(
        log.call.kind in changed and each["key"].startswith("rate:") and each["at"] < violation.at
        for log in logs
        for each in log.said("deferred")
        if history.processes[each["process"]].version == 0
    )


@known("nobody starves", seed=167)
def a_waiter_with_a_lower_limit_on_a_rate_is_passed(history, violation):
    def limits(log):
        return [e.limit for e in _needs(history, log) if e.name == violation.key and e.per]

    own = limits(violation.calls[0])
    return own and any(min(own) < each for log in history.logs.values() for each in limits(log))


@known("a wait ends", seed=3380)
def several_short_leases_on_a_slow_link_are_tried_without_end(history, violation):
    log = violation.calls[0]
    return len(_names(history, log)) > 1 and _lived_through(history, violation, "slow")


@known("no idle room", "order holds", seed=3577)
def a_parked_job_is_called_by_the_limit_of_the_last_to_arrive(history, violation):
    log = violation.calls[0]
    keys = {each["key"] for each in log.said("deferred")}
    siblings = (each for each in history.logs.values() if each.call.kind == log.call.kind)
    limits = {
        (e.name, e.per, e.limit)
        for each in siblings
        for e in _needs(history, each)
        if e.name in keys
    }
    return len(limits) > len({each[:2] for each in limits})


def _kept(history, violation):
    """Where room was being kept on its keys, or on those of a caller that may be ahead of it."""
    log = violation.calls[0]
    names = _names(history, log).union(*(_names(history, e) for e in _rivals(history, log)))
    kept = (each for each in history.by_what["kept"] if each["key"] in names)
    return [
        e for e in kept if e["at"] - PROMPTLY < violation.at < e["at"] + e["seconds"] + history.lag
    ]


@known("no idle room", "nobody starves", "only a busy key refuses", seed=666)
def room_is_kept_on_whichever_keys_sort_first(history, violation):
    return bool(_kept(history, violation))


@known("names decide nothing", seed=15)
def keys_are_taken_in_the_order_of_their_names(history, violation):
    earlier = (log for log in history.logs.values() if log.asked <= violation.at)
    return any(
        len({e.name for e in _needs(history, log) if e.rule.what != "unique"}) > 1
        for log in earlier
    )


@known("names decide nothing", seed=261)
def a_key_that_two_rules_name_has_the_options_of_the_first(history, violation):
    earlier = (log for log in history.logs.values() if log.asked <= violation.at)
    return any(
        len({rule.label for rule in history.rules_of(log, name)}) > 1
        for log in earlier
        for name in _names(history, log)
    )
