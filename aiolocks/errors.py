"""The errors that aiolocks raises."""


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
    """The lock did not come free in the time allowed."""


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
