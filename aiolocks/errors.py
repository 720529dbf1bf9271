"""The errors that aiolocks raises."""

from datetime import timedelta


class LockError(Exception):
    """The base of them all. `holder` says in words who had the key, where that is known."""

    def __init__(self, message: str, key: str | None = None, holder: str | None = None) -> None:
        # Everything is in `args`, which is all that pickle and Taskiq's JSON results keep.
        super().__init__(message, key, holder)
        self.key = key
        self.holder = holder

    def __str__(self) -> str:
        return str(self.args[0])


class LockBusy(LockError):
    """The lock or rate did not come free in the time allowed.

    For a rate, `retry_after` is the number of seconds after which there should be room.
    """

    def __init__(
        self,
        message: str,
        key: str | None = None,
        holder: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message, key, holder)
        self.args += () if retry_after is None else (retry_after,)
        self.retry_after = retry_after


class LockLost(LockError):
    """The lease ended while its holder still relied on it."""


class LockReentry(LockError):
    """A task asked for a lock that it holds, and would have waited for itself."""


class LockUnavailable(LockError):
    """Redis cannot be reached or refuses the work, so nothing was run or sent."""


class JobSkipped(LockError):
    """The job was dropped. `holder_job_id` names the job that it gave way to, if there is one."""

    def __init__(
        self,
        message: str,
        key: str | None = None,
        holder: str | None = None,
        holder_job_id: str | None = None,
    ) -> None:
        super().__init__(message, key, holder)
        self.args += (holder_job_id,)
        self.holder_job_id = holder_job_id


class RetryAfter(Exception):
    """Raise it in a job to pause its rates for that long, and run it again with no try spent."""

    def __init__(self, seconds: float | timedelta) -> None:
        if isinstance(seconds, timedelta):
            seconds = seconds.total_seconds()
        if isinstance(seconds, bool) or not isinstance(seconds, int | float):
            raise TypeError(f"RetryAfter takes seconds or a timedelta, not {seconds!r}")
        if not seconds < float("inf"):
            raise ValueError(f"RetryAfter takes a finite time, not {seconds!r}")
        self.seconds = max(float(seconds), 0.0)  # a date in a header may have just passed
        super().__init__(self.seconds)
