"""What a caller asks of one key."""

from dataclasses import dataclass, replace

from ..errors import LockBusy
from ..store.replies import Busy
from ..store.store import Answer, Entry, JobRef, Store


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
    implied: bool = False  # a rule took it for its own ends, so any that the user named go first
    alias: str = ""  # the key as the user wrote it, without the job's name

    @property
    def is_lease(self) -> bool:
        """Whether the caller's code runs under it."""
        return not self.silent

    @property
    def ordered(self) -> bool:
        return self.job is not None and "order_timeout" in self.job

    def rank(self) -> tuple[object, ...]:
        """The order in which keys are taken. An ordered job has to show up in its line first."""
        return 0 if self.ordered else 1, 0, self.key

    def merged_with(self, other: Request) -> Request:
        """For a key that is asked for twice."""
        return replace(
            self,
            limit=min(self.limit, other.limit),
            job=self.job if self.ordered else other.job,
            former=self.former and other.former,
            silent=self.silent and other.silent,
        )

    def enter(
        self, store: Store, token: str, presence: float, ticket: str, chained: bool
    ) -> Answer[Entry]:
        return store.enter(
            self.shard, self.key, token, self.ttl, self.limit, presence, ticket, self.job, chained
        )

    def leave(
        self, store: Store, token: str, back_in: float | None, time_left: float
    ) -> Answer[bool]:
        waiter_id = self.waiter_id if self.job else ""
        return store.release(self.shard, self.key, token, waiter_id, back_in, time_left)

    def keep_room(self, store: Store, token: str, seconds: float) -> None:
        store.keep_room(self.shard, self.key, token, self.waiter_id, seconds)

    def refusal(self, busy: Busy, waited: float) -> LockBusy:
        after = f" after {waited:.3g} s" if waited else ""
        message = f"the lock {self.key!r} is held by {busy.held_by}{after}"
        return LockBusy(message, self.key, busy.held_by)

    @property
    def waiter_id(self) -> str:
        """Empty if the token serves as one, which is enough for a single key."""
        return self.job.get("id", "") if self.job else ""
