"""The one way to leases, for blocks, jobs, direct calls and the command line.

Keys are taken one at a time, and every caller takes them in the same order. When one is busy the
others are given back, and the caller stands in that one line, always with its first ticket. On one
server the requests travel together as a chain, which Redis follows up to the first busy key.

That alone could starve it, if its keys were never free together. So once it has been sent from
line to line, room is kept for it on the keys before the busy one. The common order keeps that from
deadlocking, and the room lapses in case the caller never comes back.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf

from .. import clock
from ..store.failures import Failure
from ..store.layout import RATE_NAME_PREFIX
from ..store.store import Answer
from .hold import Hold
from .loop_state import briefly
from .request import Request
from .space import LockSpace
from .waiter import Waiter

KEEP_ROOM_AFTER = 2  # moves; by then a key that it gave back has gone on to block it
KEEP_ROOM_FOR = 2.0  # doubled each time that it proves too short


def no_limit(request: Request) -> float:
    return inf


def at_most(wait: float | None) -> Callable[[Request], float]:
    return no_limit if wait is None else lambda request: wait


@dataclass(slots=True)
class Standing:
    """How far a caller has got. A job carries it from one pick-up to the next."""

    ticket: str = ""
    line: str = ""  # the key that last blocked it
    moves: int = 0  # from one line to another


class Acquisition:
    """`attempt` and `wait` in turn, and then `begin` with the leases or `leave` without them."""

    __slots__ = ("_chain", "_holds", "_requests", "_space", "_standing", "waiter")

    def __init__(
        self, space: LockSpace, requests: Sequence[Request], standing: Standing | None = None
    ) -> None:
        self._space = space
        self._requests = requests if len(requests) < 2 else sorted(requests, key=Request.rank)
        self._standing = standing or Standing()
        self._holds: dict[Request, Hold] = {}
        self._chain: list[Waiter] = []  # that have asked and not yet been heard, the next one last
        self.waiter: Waiter | None = None  # in the line that blocks it

    @property
    def blocked(self) -> Waiter:
        assert self.waiter is not None
        return self.waiter

    async def attempt(self) -> bool:
        """Take every key, or end up holding none and standing in one line."""
        holds = self._holds
        if self.waiter is not None and not self._take(await self.waiter.enter()):
            return False
        if len(self._requests) - len(holds) > 1 and not self._space.servers.cluster:
            self._ask_as_a_chain()
        for request in self._requests:
            if request not in holds:
                self.waiter = (
                    self._chain.pop()
                    if self._chain
                    else Waiter(self._space, request, self._standing.ticket)
                )
                if not self._take(await self.waiter.enter()):
                    self._step_back(self.blocked)
                    return False
        if len(holds) > 1 and any(hold.lost for hold in holds.values()):  # Redis was that slow
            self._give_back(back_in=0)
            return await self.attempt()
        return True

    async def wait(self, until: float) -> bool:
        """Wait for the key that blocks it. If that comes, `attempt` goes on with the others."""
        return self._take(await self.blocked.wait(until))

    def begin(self, waited: float) -> list[Hold]:
        holds, self._holds = list(self._holds.values()), {}
        for hold in holds:
            hold.begin(waited)
        return holds

    def step_aside(self) -> None:
        """The waiter has been parked, so its place is no longer ours to give up."""
        self.blocked.forget()
        self.waiter = None

    def leave(self, back_in: float | None = None) -> list[Answer[bool]]:
        answers = self._give_back(back_in)
        if self.waiter is not None:
            answers += self.waiter.leave(back_in)
        if self._standing.moves >= KEEP_ROOM_AFTER and back_in is None:
            answers += leave_lines(self._space, self._requests)
        return answers

    async def win(self, max_wait: Callable[[Request], float]) -> list[Hold]:
        """The whole way in place: the leases, or an error and nothing left behind."""
        began = clock.monotonic()
        try:
            while not await self.attempt():
                request = self.blocked.request
                wait = max_wait(request) if request.joins_line else 0
                if not (request.joins_line and await self.wait(began + wait)):
                    raise self.blocked.refusal(wait)
        except GeneratorExit:  # there may be no event loop left to send anything on
            for waiter in filter(None, (self.waiter, *self._chain)):
                waiter.forget()
            for hold in self._holds.values():
                hold.disown()
            raise
        except BaseException:
            if answers := self.leave():
                await briefly(asyncio.gather(*answers))
            raise
        return self.begin(clock.monotonic() - began)

    def _ask_as_a_chain(self) -> None:
        for request in self._requests:
            if request not in self._holds:
                self._chain.insert(0, waiter := Waiter(self._space, request, self._standing.ticket))
                waiter.ask_ahead(chained=len(self._chain) > 1)

    def _take(self, hold: Hold | Failure | None) -> bool:
        if hold is None:
            return False
        if isinstance(hold, Failure):
            raise hold.error(self.blocked.request.key)
        self._holds[hold.request], self.waiter = hold, None
        return True

    def _step_back(self, waiter: Waiter) -> None:
        standing, request = self._standing, waiter.request
        index = self._requests.index(request)
        if standing.line not in ("", request.key):
            standing.moves += 1
            leave_lines(self._space, self._requests[index + 1 :])
        standing.ticket, standing.line = standing.ticket or waiter.ticket, request.key
        if seconds := self._room_is_kept_for(waiter):
            for earlier in self._requests[:index]:
                if not earlier.ordered:  # which keeps its place anyway
                    self._holds.pop(earlier).keep_room(seconds)
        self._give_back(back_in=0)

    def _room_is_kept_for(self, waiter: Waiter) -> float:
        extra_moves = self._standing.moves - KEEP_ROOM_AFTER
        if extra_moves < 0 or not waiter.request.joins_line:
            return 0
        if (retry_after := waiter.busy.retry_after) is not None:
            # A rate can take hours to come round, and the other keys must not stand still for that.
            return KEEP_ROOM_FOR if retry_after < KEEP_ROOM_FOR else 0
        return float(KEEP_ROOM_FOR * 2 ** min(extra_moves // 2, 12))

    def _give_back(self, back_in: float | None) -> list[Answer[bool]]:
        answers = [hold.let_go(back_in) for hold in self._holds.values()]
        self._holds.clear()
        while self._chain:  # Redis may have granted these, in a reply that is unread or was lost
            answers += self._chain.pop().leave(back_in)
        return answers


def leave_lines(space: LockSpace, requests: Sequence[Request]) -> list[Answer[bool]]:
    """Give up any place or turn that an absent caller has there. An ordered place is kept."""
    store = space.loop_state().store
    return [store.dismiss(each.shard, each.key, each.waiter_id, "delayed") for each in requests]


def line_of(space: LockSpace, standing: Standing) -> tuple[str, str]:
    """The shard and key of the line that it stands in."""
    is_rate = standing.line.startswith(RATE_NAME_PREFIX)
    return (space.layout.rate_shard if is_rate else space.layout.shard)(
        standing.line
    ), standing.line
