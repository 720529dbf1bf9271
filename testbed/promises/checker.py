"""Every check, and a short account of a violation for a person to follow."""

from . import jobs, liveness, locks
from .room import Room

MOST_LINES = 40


def violations(history):
    room = Room(history)
    found = [each for check in locks.CHECKS + jobs.CHECKS for each in check(history)]
    found += [each for check in liveness.CHECKS for each in check(history, room)]
    return sorted(found, key=lambda each: each.at)


def account(history, violation, most=MOST_LINES):
    """The rules involved, and what happened to their keys around that time."""
    application, logs = history.application, list(violation.calls)
    names = {need.name for log in logs for need in application.needs(log.call, log.version)}
    for log in history.logs.values():
        own = {need.name for need in application.needs(log.call, log.version)}
        if log not in logs and (own & names or not violation.calls):
            logs.append(log)
    kinds = {log.call.kind for log in logs}
    lines = [f"  ttl {application.ttl:g}"]
    for number, version in enumerate(application.versions):
        before = application.versions[number - 1].values() if number else ()
        changed = [each for each in version.values() if each.name in kinds and each not in before]
        lines += [f"  {f'from version {number}: ' * bool(number)}{each}" for each in changed]

    ids, main = {log.call.id for log in logs}, {log.call.id for log in violation.calls[:3]}
    events = [each for each in history.records if each["what"] in ("trouble", "stopping", "left")]
    events += [each for each in history.by_what["kept"] if each["key"] in names]
    events += [each for each in history.by_what["up"] if each["at"] > 0]
    events += [each for each in history.records if each.get("id") in ids and each not in events]

    def distance(record):
        is_main = record.get("id") in main or record["what"] == "trouble"
        return abs(record["at"] - violation.at) / (1000 if is_main else 1)

    shown = {id(each) for each in sorted(events, key=distance)[:most]}
    with_fences = violation.promise == "fences rise"
    lines += [_line(each, with_fences) for each in history.records if id(each) in shown]
    if len(events) > most:
        lines.append(f"  and {len(events) - most} more records")
    return "\n".join(lines)


def _line(record, with_fences):
    details = {k: v for k, v in record.items() if v not in (None, "", False, {}) and k != "wall"}
    at, what = details.pop("at", 0), details.pop("what")
    who, job = details.pop("process", "everybody"), details.pop("id", "")
    if what == "ask":
        call = details.pop("call")
        details = {k: v for k, v in call.items() if (v or k in "ab") and k != "id"}
    for dull in ("run",) if with_fences else ("run", "fences", "fence"):
        details.pop(dull, None)
    text = " ".join(
        f"{name}={value:g}" if type(value) is float else f"{name}={value}"
        for name, value in details.items()
    )
    return f"  {at:12.3f}  {who:<11} {job:<5} {what} {text}".rstrip()
