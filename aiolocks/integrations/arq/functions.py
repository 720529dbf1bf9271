"""ARQ's lists of functions, as jobs with rules."""

import pickle
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from arq.cron import CronJob
from arq.worker import Function, func

from ...jobs.job import Job
from ...leases.space import LockSpace

# ARQ ignores keys of a payload that it does not know, so the stamp never shows among the arguments.
STAMP = "aiolocks"


def entry(function: Any) -> Function | CronJob:
    """A copy, since tracing libraries wrap the coroutine of the original in place."""
    return replace(function if isinstance(function, CronJob) else func(function))


def jobs_among(
    space: LockSpace, entries: Iterable[Function | CronJob], serializer: object = None
) -> dict[str, Job]:
    """Those that have rules."""
    pickled = serializer in (None, pickle.dumps)
    jobs = (Job(space, each.name, each.coroutine, 1, keeps_classes=pickled) for each in entries)
    return {job.name: job for job in jobs if job.rules}
