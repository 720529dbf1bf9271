"""One caller's way through one line to a lease."""

import asyncio
from math import inf
from typing import Literal

from .. import clock
from ..errors import LockBusy, LockUnavailable
from ..store.failures import Failure
from ..store.replies import Busy
from ..store.store import Answer, Entry
from .hold import Hold
from .renewal import USABLE
from .request import Request
from .space import LockSpace

RETRY_PAUSE = 0.1
FAR_BACK = 100

# What has been heard since the last `enter` was sent.
News = Literal["nothing", "granted", "ask again"]


class DroppedFromLine(Exception):
    """An operator has cancelled the job that was waiting for this key."""


class Waiter:
    __slots__ = (
        *("request", "token", "ticket", "busy", "_space", "_loop_state", "_presence"),
        *("_lull", "_sent", "_news", "_fence", "_bell", "_asked"),
    )

    busy: Busy  # set once `enter` has returned None
    _news: News
    _sent: float  # when the last `enter` or heartbeat was
    _fence: int  # of the grant that is news

    def __init__(self, space: LockSpace, request: Request, ticket: str) -> None:
        loop_state = space.loop_state()
        self.request = request
        self.ticket = ticket
        self.token = loop_state.store.new_token()
        self._space = space
        self._loop_state = loop_state
        self._bell: asyncio.Future[None] | None = None
        self._asked: Answer[Entry] | None = None
        # How long Redis counts us as present without hearing from us. A grant lasts as long, so a
        # dead waiter must not be present for the whole of a long lease that nobody renews.
        ttl = request.ttl
        presence = ttl if request.renewed else min(max(ttl, 1.0), space.ttl)
        self._presence = presence if request.joins_line else 0
        self._lull = 0.0  # what its last heartbeat added to that
        loop_state.waiters[self.token] = self
        loop_state.store.link.subscriber.start()

    async def wait(self, until: float) -> Hold | None:
        """Stay in line, through any outage, until the lock is ours or the time is up."""
        request, failure = self.request, None
        while True:
            if self._news == "nothing":
                await self._sleep(min(self._sent + (self._presence + self._lull) / 3, until))
            # `as_of` was drawn by our last `enter`. A lower fence is from a grant before that,
            # which `enter` found to have expired.
            granted = self._news == "granted" and self._fence > self.busy.as_of
            if granted and request.renewed and clock.monotonic() < self._sent + request.ttl / 2:
                return self._hold(self._fence)
            if clock.monotonic() >= until and not granted:
                if failure is not None:
                    raise failure.error(request.key)
                return None
            self._lull = clock.lull()
            try:
                async with asyncio.timeout(
                    None if granted or until == inf else until - clock.monotonic() + 1
                ):
                    outcome = await (self._stay() if self._is_far_back() else self.enter())
            except TimeoutError:
                message = f"{request.key!r}: Redis does not answer"
                raise LockUnavailable(message, request.key) from None
            if isinstance(outcome, Hold):
                return outcome
            if (failure := outcome) is not None:
                if failure.own:
                    raise failure.error(request.key)
                await self._sleep(clock.monotonic() + RETRY_PAUSE)
                self._news = "ask again"

    def granted(self, fence: int) -> None:
        self._news, self._fence = "granted", fence
        self._ring()

    def ask_again(self) -> None:
        """A notice may have been missed, or a grant taken away before we woke to it."""
        self._news = "ask again"
        self._ring()

    def forget(self) -> None:
        self._loop_state.waiters.pop(self.token, None)

    def leave(self, back_in: float | None = None) -> list[Answer[bool]]:
        """Give up the place, and the lock too if it has just been granted."""
        if self._loop_state.waiters.pop(self.token, None) is None:
            return []
        return [self.request.leave(self._loop_state.store, self.token, back_in, self.request.ttl)]

    def refusal(self, waited: float) -> LockBusy:
        return self.request.refusal(self.busy, waited)

    def ask_ahead(self, chained: bool) -> None:
        """Send now what the next `enter` would."""
        self._asked = self._ask(chained)

    async def enter(self) -> Hold | Failure | None:
        """Try the lock, and otherwise take or keep a place in line."""
        request, was_slow = self.request, False
        while True:
            answer, self._asked = self._asked or self._ask(False), None
            if isinstance(reply := await answer, int):
                took = clock.monotonic() - self._sent
                if took > request.ttl / 2 and not was_slow:
                    was_slow = True  # too little of the lease is left to start work on
                elif took > request.ttl and request.renewed:
                    return Failure(f"Redis took {took:.3g} s to answer, the whole ttl", False)
                else:
                    return self._hold(reply)
            elif isinstance(reply, Busy):
                self.busy, self.ticket = reply, reply.ticket
                if request.joins_line:
                    self._loop_state.alarms.set(request.shard, reply.due_in)
                else:
                    self.forget()
                return None
            elif reply == "dropped":
                raise DroppedFromLine(request.key)
            elif reply is not None:
                return reply

    def _ask(self, chained: bool) -> Answer[Entry]:
        self._news, self._sent = "nothing", clock.monotonic()
        store, presence = self._loop_state.store, self._presence + self._lull
        return self.request.enter(store, self.token, presence, self.ticket, chained)

    def _is_far_back(self) -> bool:
        quiet = self._news == "nothing" and self.request.renewed and not self.request.ordered
        return quiet and self.busy.position > FAR_BACK

    async def _stay(self) -> Hold | Failure | None:
        """A cheap heartbeat. With `enter`, those of a long line would crowd out its hand-offs."""
        request, sent = self.request, clock.monotonic()
        place = (request.shard, request.key, self.token, request.waiter_id or self.token)
        if await self._loop_state.store.stay(*place, self._presence + self._lull) is not True:
            return await self.enter()
        self._sent = sent
        return None

    def _hold(self, fence: int) -> Hold:
        request, loop_state = self.request, self._loop_state
        loop_state.waiters.pop(self.token, None)
        expires = self._sent + request.ttl * USABLE
        hold = Hold(self._space, request, self.token, fence, clock.monotonic(), expires)
        if request.renewed:
            hold.keep_alive(loop_state, self._sent)
        return hold

    async def _sleep(self, until: float) -> None:
        self._bell = self._loop_state.store.loop.create_future()
        timer = clock.call_later(until - clock.monotonic(), self._ring)
        try:
            await self._bell
        finally:
            timer.cancel()

    def _ring(self) -> None:
        if self._bell is not None and not self._bell.done():
            self._bell.set_result(None)
