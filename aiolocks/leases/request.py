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
    silent: bool = False  # a lock of our own making, which fires no events and stops nobody
    former: bool = False  # the key that a job was sent under, before its definition changed
    alias: str = ""  # the key as the user wrote it, without the job's name

    @property
    def name(self) -> str:
        return self.key

    @property
    def is_lease(self) -> bool:
        """Whether the caller's code runs under it."""
        return not self.silent

    @property
    def ordered(self) -> bool:
        return self.job is not None and "order_timeout" in self.job

    def rank(self) -> tuple[object, ...]:
        """The order in which keys are taken. An ordered job has to show up in its line first."""
        return not self.ordered, self.key

    @property
    def waiter_id(self) -> str:
        """Empty if the token serves as one, which is enough for a single key."""
        return self.job.get("id", "") if self.job else ""
