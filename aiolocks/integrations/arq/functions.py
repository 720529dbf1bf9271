"""ARQ's lists of functions, as jobs with rules."""

from collections.abc import Iterable
from typing import Any

from arq.cron import CronJob
from arq.worker import Function, func

from ...jobs.rules import Job, rules_of
from ...leases.space import LockSpace

# ARQ ignores keys of a payload that it does not know, so the stamp never shows among the arguments.
STAMP = "aiolocks"


def entry(function: Any) -> Function | CronJob:
    return function if isinstance(function, CronJob) else func(function)


def jobs_among(space: LockSpace, entries: Iterable[Function | CronJob]) -> dict[str, Job]:
    return {
        each.name: Job(space, each.name, each.coroutine, rules, hidden=1)
        for each in entries
        if (rules := rules_of(each.coroutine)) is not None
    }
