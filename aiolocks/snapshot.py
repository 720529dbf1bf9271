"""What `inspect`, `scan` and `backlog` return."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Holder:
    """One holder of a lock or a claim. `age` and `time_left` are in seconds."""

    token: str
    fence: int
    host: str
    pid: int
    job: str | None
    job_id: str | None
    age: float
    time_left: float

    def __str__(self) -> str:
        process = f"pid {self.pid} on {self.host}"
        return process if self.job_id is None else f"job {self.job_id!r} ({process})"


@dataclass(frozen=True, slots=True)
class RateWindow:
    """How much of a rate's `limit` has been `used` in the last `per` seconds."""

    per: float
    limit: int
    used: int


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A lock, a claim or a rate at one moment. Only a rate has `windows` or is paused."""

    key: str
    holders: tuple[Holder, ...]
    waiting: int
    windows: tuple[RateWindow, ...] = ()
    paused_for: float = 0.0

    @property
    def in_use(self) -> bool:
        """Whether it is held, or has charges or a pause."""
        return bool(self.holders or self.windows or self.paused_for)


@dataclass(frozen=True, slots=True)
class Backlog:
    """The jobs parked for one queue. `oldest` is the longest wait in a line, in seconds."""

    queue: str
    parked: int
    oldest: float
    served: bool
