"""What a caller asks of one key."""

from dataclasses import dataclass

from ..store.store import JobRef


@dataclass(slots=True, eq=False)
class Request:
    key: str
    shard: str
    ttl: float
    limit: int = 1
    joins_line: bool = True  # False: try once
    max_hold: float | None = None
    job: JobRef | None = None
    renewed: bool = True  # False: the lease starts with its whole ttl, and then runs out
    silent: bool = False  # a lock of our own making, which fires no events

    @property
    def waiter_id(self) -> str:
        """Empty if the token serves as one."""
        return self.job.get("id", "") if self.job else ""
