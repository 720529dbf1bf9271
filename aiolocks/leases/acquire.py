"""The one way to a lease, for blocks, jobs, direct calls and the command line."""

from math import inf
from time import monotonic

from ..store.store import Answer
from .hold import Hold
from .loop_state import briefly
from .request import Request
from .space import LockSpace
from .waiter import Waiter


class Acquisition:
    """`attempt`, perhaps `wait`, and then `begin` with the lease or `leave` without it."""

    __slots__ = ("_hold", "waiter")

    def __init__(self, space: LockSpace, request: Request, ticket: str = "") -> None:
        self.waiter = Waiter(space, space.loop_state(), request, ticket)
        self._hold: Hold | None = None

    async def attempt(self) -> bool:
        self._hold = await self.waiter.enter()
        return self._hold is not None

    async def wait(self, until: float) -> bool:
        self._hold = await self.waiter.wait(until)
        return self._hold is not None

    def begin(self, waited: float) -> Hold:
        assert self._hold is not None
        self._hold.begin(waited)
        return self._hold

    def leave(self, keep_place: bool = False) -> Answer[bool]:
        return self.waiter.leave(keep_place)

    async def win(self, wait: float | None) -> Hold:
        """The whole way in place: a lease, or an error and nothing left behind."""
        began, waiter = monotonic(), self.waiter
        try:
            won = await self.attempt()
            if not won and waiter.request.joins_line:
                won = await self.wait(inf if wait is None else began + wait)
        except GeneratorExit:
            waiter.forget()
            raise
        except BaseException:
            await briefly(self.leave())
            raise
        if won:
            return self.begin(monotonic() - began)
        if waiter.request.joins_line:
            await briefly(self.leave())
        waiter.forget()
        raise waiter.refusal(wait or 0)
