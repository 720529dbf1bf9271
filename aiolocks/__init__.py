"""Asyncio-native Redis locks, for plain code and for ARQ and Taskiq jobs."""

from .errors import (
    JobSkipped,
    LockBusy,
    LockError,
    LockLost,
    LockReentry,
    LockUnavailable,
    RetryAfter,
)
from .events import Acquired, Deferred, Event, Lost, Overtaken, Released, Skipped
from .jobs.backoff import Backoff
from .leases.lease import Lease, current_lease
from .locks import Locks
from .snapshot import Backlog, Holder, RateWindow, Snapshot

__all__ = [
    "Acquired",
    "Backlog",
    "Backoff",
    "Deferred",
    "Event",
    "Holder",
    "JobSkipped",
    "Lease",
    "LockBusy",
    "LockError",
    "LockLost",
    "LockReentry",
    "LockUnavailable",
    "Locks",
    "Lost",
    "Overtaken",
    "RateWindow",
    "Released",
    "RetryAfter",
    "Skipped",
    "Snapshot",
    "current_lease",
]
