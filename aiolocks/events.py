"""What listeners receive. Times are in seconds; `job` and `job_id` are None outside jobs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

EventName = Literal["acquired", "released", "deferred", "skipped", "lost", "overtaken"]

SkipReason = Literal["duplicate", "busy", "dropped", "superseded"]
DeferReason = Literal["busy", "rate_limited", "debounced", "unavailable"]


@dataclass(frozen=True, slots=True)
class Event:
    name: EventName = field(init=False, repr=False)
    key: str
    job: str | None
    job_id: str | None


@dataclass(frozen=True, slots=True)
class Acquired(Event):
    """A lock was won. For a job, `waited` includes the time that it was parked."""

    name: Literal["acquired"] = field(default="acquired", init=False, repr=False)
    fence: int
    waited: float


@dataclass(frozen=True, slots=True)
class Released(Event):
    """A lock was given back by its holder."""

    name: Literal["released"] = field(default="released", init=False, repr=False)
    fence: int
    held: float


@dataclass(frozen=True, slots=True)
class Deferred(Event):
    """A job was blocked. It comes back when it is called, or after `delay` at the latest."""

    name: Literal["deferred"] = field(default="deferred", init=False, repr=False)
    delay: float
    waited: float
    holder_job_id: str | None
    reason: DeferReason = "busy"
    position: int = 0  # in the line, if it stands in one


@dataclass(frozen=True, slots=True)
class Skipped(Event):
    """A job was dropped. Its arguments may be secret, so they stay out of the repr."""

    name: Literal["skipped"] = field(default="skipped", init=False, repr=False)
    reason: SkipReason
    holder: str
    holder_job_id: str | None
    args: tuple[Any, ...] = field(repr=False, compare=False)
    kwargs: Mapping[str, Any] = field(repr=False, compare=False)

    @property
    def why(self) -> str:
        if self.reason == "superseded":
            return f"{self.holder} is a later dispatch for {self.key!r}"
        if self.reason == "dropped":
            return f"an operator dropped it from the line for {self.key!r}"
        return f"{self.key!r} is held by {self.holder}"


@dataclass(frozen=True, slots=True)
class Lost(Event):
    """A holder found that its lock was gone, or gave it up at `max_hold`."""

    name: Literal["lost"] = field(default="lost", init=False, repr=False)
    fence: int
    held: float
    reason: Literal["taken", "expired", "max_hold"]


@dataclass(frozen=True, slots=True)
class Overtaken(Event):
    """An ordered job was passed over. It still runs if it turns up."""

    name: Literal["overtaken"] = field(default="overtaken", init=False, repr=False)
