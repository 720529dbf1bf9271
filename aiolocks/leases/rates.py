"""A rate as one of the things that an acquisition can ask for."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from .. import options
from ..errors import LockBusy
from ..store.layout import MAX_RATE, RATE_NAME_PREFIX, encode_key
from ..store.replies import Busy
from ..store.store import Answer, Entry, JobRef, Store, ms
from .hold import Hold
from .request import Request
from .space import LockSpace


class Window(NamedTuple):
    per: int  # in milliseconds
    limit: int
    cost: int

    @classmethod
    def of(cls, per: float, limit: int, cost: int) -> Window:
        if cost > limit:
            raise ValueError(f"a cost of {cost} can never fit under a limit of {limit}")
        return cls(ms(per), limit, cost)


def amount(name: str, value: int) -> int:
    return options.count(name, value, MAX_RATE)


def rate_name(key: str) -> str:
    encode_key(key)
    return RATE_NAME_PREFIX + key


@dataclass(slots=True, eq=False)
class RateRequest(Request):
    windows: Sequence[Window] = ()

    @classmethod
    def of(
        cls, space: LockSpace, name: str, window: Window, joins_line: bool, job: JobRef | None
    ) -> RateRequest:
        shard = space.layout.rate_shard(name)
        return cls(name, shard, space.ttl, 1, joins_line, None, job, False, windows=[window])

    @property
    def is_lease(self) -> bool:
        return False

    def rank(self) -> tuple[object, ...]:
        """After the locks, and the narrowest first, so that room is never kept on a wide rate by
        jobs that a narrow one blocks."""
        return 2, min(each.limit / each.cost / each.per for each in self.windows), self.key

    def merged_with(self, other: Request) -> Request:
        assert isinstance(other, RateRequest)
        windows = {each.per: each for each in self.windows}
        for per, limit, cost in other.windows:
            _, own_limit, own_cost = windows.get(per, (per, limit, cost))
            windows[per] = Window.of(per / 1000, min(limit, own_limit), max(cost, own_cost))
        return replace(self, windows=list(windows.values()))

    def enter(
        self, store: Store, token: str, presence: float, ticket: str, chained: bool
    ) -> Answer[Entry]:
        terms = (self.ttl, self.windows, presence, ticket, self.job, chained)
        return store.enter_rate(self.shard, self.key, token, *terms)

    def leave(
        self, store: Store, token: str, back_in: float | None, time_left: float
    ) -> Answer[bool]:
        return store.give_back(self.shard, self.key, token, self.windows, self.waiter_id, None)

    def keep_room(self, store: Store, token: str, seconds: float) -> None:
        store.give_back(self.shard, self.key, token, self.windows, self.waiter_id, seconds)

    def refusal(self, busy: Busy, waited: float) -> LockBusy:
        after = f" after {waited:.3g} s" if waited else ""
        message = f"{self.key!r} is at its limit{after}: try again in {busy.retry_after:.3g} s"
        return LockBusy(message, self.key, retry_after=busy.retry_after)


def spend(holds: Sequence[Hold], late: bool) -> None:
    """The body starts, so what it was charged is never given back.

    If it may be `late`, its windows start from now, or two bodies could start too close together.
    """
    for hold in holds:
        if isinstance(request := hold.request, RateRequest) and not hold.ended:
            hold.disown()
            if late:
                store = hold.space.loop_state().store
                store.start_charge(request.shard, request.key, hold.token, request.windows)


async def pause_all(space: LockSpace, requests: Iterable[Request], seconds: float) -> bool:
    """Pause the rates among these. False if there are none, or Redis would not."""
    store = space.loop_state().store
    rates = [each for each in requests if isinstance(each, RateRequest)]
    answers = [store.pause(each.shard, each.key, seconds) for each in rates]
    return bool(answers) and all([await answer is True for answer in answers])
