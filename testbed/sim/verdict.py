"""Judges a plan: plays it, plays it again under other names, and checks what happened."""

import json
from dataclasses import replace
from hashlib import sha256
from typing import NamedTuple

from ..promises import known
from ..promises.checker import violations
from ..promises.history import History, Violation
from ..promises.liveness import PROMPTLY
from .plan import Plan
from .run import play


class Finding(NamedTuple):
    violation: Violation
    known: str | None  # the name of the known failure that it is
    plan: Plan
    history: History


class Verdict(NamedTuple):
    history: History
    digest: str
    findings: list[Finding]

    @property
    def new(self):
        return [each for each in self.findings if each.known is None]


def judge(plan, rename=True):
    history = play(plan)
    findings, digest = _findings(plan, history, violations(history)), _digest(history)
    if rename:
        mirrored = play(mirror := replace(plan, mirrored=True))
        findings += _findings(mirror, mirrored, violations(mirrored))
        findings += _findings(plan, history, _differences(history, mirrored))
        digest += _digest(mirrored)
    return Verdict(history, digest, findings)


def _findings(plan, history, found):
    return [Finding(each, known.explain(history, each), plan, history) for each in found]


def _digest(history):
    # The text of an error can name an address in memory, or differ between versions of Python.
    records = [{k: v for k, v in each.items() if k != "text"} for each in history.records]
    return sha256(json.dumps(records).encode()).hexdigest()[:16]


def _differences(history, mirrored):
    """The first call that runs at another time when the keys have other names."""
    for log in sorted(history.logs.values(), key=lambda each: min(_starts(each) or [each.over])):
        mine, other = _starts(log), _starts(mirrored.logs.get(log.call.id))
        if len(mine) != len(other) or any(
            abs(a - b) > PROMPTLY for a, b in zip(mine, other, strict=True)
        ):
            text = f"{log} starts at {mine}, and at {other} when the keys are renamed"
            return [Violation("names decide nothing", min(mine + other), text, (log,))]
    return []


def _starts(log):
    return [round(run.start, 3) for run in log.runs] if log else []
