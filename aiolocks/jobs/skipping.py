"""Dropping a job, which is never done in silence."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import JobSkipped
from ..events import Skipped
from ..leases.space import LockSpace
from .rule import Drop


def skip(
    space: LockSpace,
    drop: Drop,
    job: str,
    job_id: str | None,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> JobSkipped:
    """Fire the event, and return the error that says the same."""
    holder_job_id = drop.rival_job_id if isinstance(drop.holder, str) else drop.holder.job_id
    holder = (str(drop.holder), holder_job_id)
    event = Skipped(drop.key, job, job_id, drop.reason, *holder, tuple(args), dict(kwargs))
    space.listeners.emit(event)
    return JobSkipped(f"skipped {job} ({drop.reason}): {event.why}", drop.key, *holder)
