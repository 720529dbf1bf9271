"""Dropping a job, which is never done in silence."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from ..errors import JobSkipped
from ..events import Skipped
from ..leases.space import LockSpace
from ..snapshot import Holder

Reason = Literal["duplicate", "busy"]


def skip(
    space: LockSpace,
    job: str,
    job_id: str | None,
    key: str,
    reason: Reason,
    holder: Holder | str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> JobSkipped:
    """Fire the event, and return the error that says the same."""
    holder_job_id = None if isinstance(holder, str) else holder.job_id
    held_by = str(holder)
    space.listeners.emit(
        Skipped(key, job, job_id, reason, held_by, holder_job_id, tuple(args), dict(kwargs))
    )
    return JobSkipped(f"skipped {job} ({reason}): {key!r} is held by {held_by}", key, held_by)
