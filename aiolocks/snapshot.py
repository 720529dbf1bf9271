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
class Snapshot:
    """A lock or a claim at one moment."""

    key: str
    holders: tuple[Holder, ...]
    waiting: int


@dataclass(frozen=True, slots=True)
class Backlog:
    """The jobs parked for one queue. `oldest` is the longest wait in a line, in seconds."""

    queue: str
    parked: int
    oldest: float
    served: bool
