"""What the script says, as records. Times are in seconds from here on."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

from ..snapshot import Holder, RateWindow

WaiterState = Literal["sending", "queued", "present", "parked", "called", "running"]
MessageState = Literal["first", "copy", "finished"]

# The owner of a claim, if it is not the token of a running pick-up: its sender, its queue before
# any worker has seen the job, or its queue after that.
SENDING, QUEUED, RETURNED = "sending", "queued", "returned"


class Busy(NamedTuple):
    """Where a waiter stands."""

    ticket: str
    as_of: int  # a number drawn with this reply: a grant with a lower fence came before it
    position: int
    due_in: float  # until the line needs a sweep
    wanted_ahead: int  # holds are brief, so this many of the first in line will not wait long
    holder: Holder | None
    retry_after: float | None  # for a rate

    @property
    def held_by(self) -> str:
        if self.retry_after is not None:
            return "those who have used up its rate"
        return str(self.holder or "nobody, but kept for a job that is ahead in line")


class Rival(NamedTuple):
    """The dispatch that has a claim."""

    holder: Holder
    owner: str
    queue: str


class Inspection(NamedTuple):
    holders: tuple[Holder, ...]
    waiting: int


class RateInspection(NamedTuple):
    waiting: int
    paused_for: float
    windows: tuple[RateWindow, ...]


class InLine(NamedTuple):
    state: WaiterState
    process: str | None
    job: str | None
    job_id: str | None
    queue: str | None
    waited: float
    id: str
    ticket: str
    ordered: bool
    turn: Literal["open", "missed"] | None  # of an absent job that there is room for
    retry_in: float
    overtaken_in: float | None  # if its order_timeout is running

    @property
    def is_parked(self) -> bool:
        # An ordered job can be called before it has ever reached a worker.
        return self.state in ("parked", "called") and self.process is not None


class Page(NamedTuple):
    total: int
    ids: list[str]


class Restored(NamedTuple):
    ttl: float
    holder: Holder


class Call(NamedTuple):
    """`body` is the parked message, or the wake data of a job that stayed in its own queue."""

    queue: str
    shard: str
    id: str
    key: str
    waiter_id: str
    job_id: str
    body: bytes


class Recipient(Protocol):
    """Takes the notices that notices.lua lists."""

    def granted(self, token: str, fence: int) -> None: ...
    def turn_came(self, token: str) -> None: ...
    def taken(self, token: str) -> None: ...
    def line_due(self, shard: str, seconds: float) -> None: ...
    def call_due(self, queue: str, shard: str) -> None: ...
    def called(self, call: Call) -> None: ...
    def overtaken(self, key: str, job: str, job_id: str) -> None: ...


def deliver(notice: list[Any], bodies: Sequence[bytes], to: Recipient) -> None:
    match notice:
        case ["grant", token, fence]:
            to.granted(token, int(fence))
        case ["turn", token]:
            to.turn_came(token)
        case ["call", queue, shard, message_id, key, waiter_id, job_id, index]:
            to.called(Call(queue, shard, message_id, key, waiter_id, job_id, bodies[index]))
        case ["ring", queue, shard]:
            to.call_due(queue, shard)
        case ["alarm", shard, milliseconds]:
            to.line_due(shard, milliseconds / 1000)
        case ["lost", token]:
            to.taken(token)
        case ["overtaken", key, job, job_id]:
            to.overtaken(key, job, job_id)


def entry(reply: Any) -> int | Busy | Literal["dropped"] | None:
    if type(reply) is str:
        return "dropped" if reply == "dropped" else int(reply)
    if not reply:
        return None
    ticket, as_of, position, due, wanted, first, ready = reply
    blocker = holder(first) if first else None
    return Busy(ticket, int(as_of), position, due / 1000, wanted, blocker, seconds(ready))


def holder(row: list[Any]) -> Holder:
    token, fence, process, job, job_id, age, time_left = row
    pid, _, host = process.partition("@")
    return Holder(
        token, int(fence), host, int(pid), job or None, job_id or None, age / 1000, time_left / 1000
    )


def rival(reply: Any) -> Rival | None:
    return None if reply is True else Rival(holder(reply[0]), reply[1], reply[2] or "")


def seconds(reply: Any) -> float | None:
    return None if reply is False else float(reply) / 1000


def inspection(reply: Any) -> Inspection:
    return Inspection(tuple(map(holder, reply[0])), reply[1])


def rate_inspection(reply: Any) -> RateInspection:
    windows = sorted((per / 1000, limit, used) for per, limit, used in reply[2])
    return RateInspection(reply[0], reply[1] / 1000, tuple(RateWindow(*w) for w in windows))


def line(reply: Any) -> list[InLine]:
    return [_in_line(row) for row in sorted(reply or (), key=lambda row: int(row[0]))]


def _in_line(row: list[Any]) -> InLine:
    ticket, state, process, job, job_id, queue, waited, waiter_id, ordered, turn, retry, left = row
    who = (process or None, job or None, job_id or None, queue or None)
    times = (retry / 1000, seconds(left))
    return InLine(state, *who, waited / 1000, waiter_id, ticket, ordered, turn or None, *times)


def restored(reply: Any) -> Restored | None:
    return Restored(reply[0] / 1000, holder(reply[1])) if reply else None


def page(reply: Any) -> Page:
    return Page(reply[0], reply[1:])


def debounce(reply: Any) -> float | str:
    return str(reply[0]) if type(reply) is list else reply / 1000
