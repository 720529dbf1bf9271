"""Makes a failing plan smaller, for as long as it still fails in the same way."""

from dataclasses import MISSING, fields, replace

from ..promises.declarations import Call
from .verdict import judge

# In calls played, since a flood that will not shrink would take minutes. A try costs at least ten.
BUDGET = 8000


def shrink(finding):
    """Returns the same finding in the smallest plan that was found to have it."""
    rename, spent = finding.violation.promise == "names decide nothing", 0

    def is_alike(other):
        return (other.violation.promise, other.known) == (finding.violation.promise, finding.known)

    best, before = finding, None
    while best.plan != before:
        before = best.plan
        for step in (_fewer_troubles, _fewer_calls, _fewer_rules, _plainer):
            position = 0
            while position < len(candidates := list(step(best.plan))) and spent < BUDGET:
                spent += max(len(candidates[position].arrivals), 10)
                findings = judge(candidates[position], rename).findings
                if found := next(filter(is_alike, findings), None):
                    best = found
                else:
                    position += 1
    return best


def _without(items, start, size=1):
    return items[:start] + items[start + size :]


def _fewer_troubles(plan):
    for index in range(len(plan.troubles)):
        yield replace(plan, troubles=_without(plan.troubles, index))


def _fewer_calls(plan):
    size = len(plan.arrivals) // 2
    while size:
        for start in reversed(range(0, len(plan.arrivals), size)):
            yield replace(plan, arrivals=_without(plan.arrivals, start, size))
        size //= 2


def _changing(plan, name, label, change):
    """The plan with that rule changed, or dropped if `change` returns None, in every version."""

    def changed(kind):
        rules = (change(rule) if rule.label == label else rule for rule in kind.rules)
        return replace(kind, rules=tuple(filter(None, rules)))

    versions = tuple(kinds | {name: changed(kinds[name])} for kinds in plan.application.versions)
    return replace(plan, application=replace(plan.application, versions=versions))


def _called_kinds(plan):
    called = {each.call.kind for each in plan.arrivals}
    return [kind for kind in plan.application.versions[0].values() if kind.name in called]


def _fewer_rules(plan):
    for kind in _called_kinds(plan):
        for rule in kind.rules if kind.rules[1:] else ():
            yield _changing(plan, kind.name, rule.label, lambda _: None)


def _plainer(plan):
    optional = ("limit_varies", "has_cost", "on_busy", "backoff", "max_wait", "max_hold", "ttl")
    for kind in (each for each in _called_kinds(plan) if each.form != "lease"):
        for rule in kind.rules:
            for option in (each for each in fields(rule) if each.name in optional):
                if option.default not in (MISSING, getattr(rule, option.name)):
                    plain = {option.name: option.default}
                    yield _changing(plan, kind.name, rule.label, lambda r, p=plain: replace(r, **p))
    for index, arrival in enumerate(plan.arrivals):
        if (call := Call(*arrival.call[:7])) != arrival.call:
            arrivals = (
                *plan.arrivals[:index],
                arrival._replace(call=call),
                *plan.arrivals[index + 1 :],
            )
            yield replace(plan, arrivals=arrivals)
