"""One caller's way through the line to a lease."""

import asyncio
from math import inf
from time import monotonic
from typing import NamedTuple

from ..errors import LockBusy, LockUnavailable
from ..snapshot import Holder, read_holder
from ..store.failures import Failure
from ..store.store import Answer, JobRef
from .core import Core
from .hold import Hold
from .runtime import Runtime, briefly

# How long "you are next" is taken on trust. Somebody with an earlier ticket may come back.
HEIR_FOR = 0.1


class Place(NamedTuple):
    """Where a waiter stands. `brief`: the last holder was quick, so the next may be too."""

    position: int
    brief: bool
    holder: Holder | None

    @property
    def held_by(self) -> str:
        return str(self.holder or "a job that has been called to take it")


class Waiter:
    ticket = ""
    exact = False  # the lease has to start with its whole ttl
    may_inherit = False
    place = Place(0, False, None)
    _as_of = 0
    _offer: int | None = 0  # a fence that was granted meanwhile, or None for "ask again"
    _bell: "asyncio.Future[None] | None" = None
    _predecessor: str | None = None
    _inherited: Hold | None = None
    _failure: LockUnavailable | None = None

    def __init__(
        self,
        core: Core,
        runtime: Runtime,
        shard: str,
        key: str,
        ttl: float,
        limit: int,
        job: JobRef | None = None,
    ) -> None:
        self._core = core
        self._runtime = runtime
        self._shard = shard
        self._key = key
        self._limit = limit
        self._job = job
        self.ttl = ttl
        self.stay = ttl  # how long Redis counts us as present without hearing from us
        self.token = runtime.store.new_token()
        runtime.waiters[self.token] = self
        runtime.store.link.subscriber.start()

    async def win(self, wait: float | None) -> Hold:
        """The whole way: a lease, or an error and nothing left behind."""
        self.began = began = monotonic()
        try:
            hold = await self.enter(wait != 0)
            if hold is None and wait != 0:
                hold = await self.wait(inf if wait is None else began + wait)
        except GeneratorExit:
            self.forget()
            raise
        except BaseException:
            await briefly(self.leave())
            raise
        if hold is not None:
            return hold
        if wait == 0:
            self.forget()
        else:
            await briefly(self.leave())
        raise self._failure or self.busy(wait or 0)

    async def enter(self, join: bool, fresh: bool = False) -> Hold | None:
        """Try the lock, and otherwise take or keep a place in line."""
        self._offer = 0
        self._sent = sent = monotonic()
        reply = await self._runtime.store.enter(
            self._shard,
            self._key,
            self.token,
            self.ttl,
            self._limit,
            self.stay if join else 0,
            self.ticket,
            self._job,
        )
        if type(reply) is str:
            took = monotonic() - sent
            if took > self.ttl / 2 and not fresh:
                return await self.enter(join, fresh=True)  # too stale to start work on
            if took > self.ttl and not self.exact:
                message = (
                    f"{self._key!r}: Redis took {took:.3g} s to answer, which is the whole ttl"
                )
                raise LockUnavailable(message, self._key)
            return self._hold(int(reply))
        if type(reply) is Failure:
            raise reply.error(self._key)
        self.ticket, as_of, position, due, brief, holder, is_heir = reply
        self._as_of = int(as_of)
        self._failure = None
        self.place = Place(position, brief, read_holder(holder) if holder else None)
        if join:
            self._runtime.alarms.set(self._shard, due)
            # Only on a hot key, where a round trip is a large share of each hold.
            self._predecessor = holder[0] if is_heir and brief and self.may_inherit else None
            if isinstance(ahead := self._runtime.keeper.kept.get(self._predecessor), Hold):
                ahead.heir = self
        return None

    async def wait(self, until: float) -> Hold | None:
        """Stay in line, through any outage, until the lock is ours or the time is up."""
        while True:
            if self._offer == 0:
                await self._sleep(min(self._sent + self.stay / 3, until))
            if (hold := self._inherited) is not None:
                if not hold.lost:
                    return hold
                hold.stop_keeping()
                self._inherited, self._offer = None, None
                self._runtime.waiters[self.token] = self
            # A grant from before our last word with Redis has lapsed. A later one runs for as
            # long as that word kept us present.
            granted = self._offer is not None and self._offer > self._as_of
            if granted and not self.exact and monotonic() < self._sent + self.ttl / 2:
                return self._hold(self._offer or 0)
            if monotonic() >= until and not granted:
                return None
            try:
                async with asyncio.timeout(
                    None if granted or until == inf else until - monotonic() + 1
                ):
                    if (hold := await self.enter(True)) is not None:
                        return hold
            except TimeoutError:
                self._failure = LockUnavailable(f"{self._key!r}: Redis does not answer", self._key)
                return None
            except LockUnavailable as error:
                self._failure, self._offer = error, 0
                await self._sleep(monotonic() + 0.1)
                self._offer = None

    def inherit(self, token: str, expires: float) -> tuple[str, str, str] | None:
        """Take the lock from a holder in this event loop, without waiting for Redis to confirm.

        Nobody else can hold it before that holder's lease `expires`, and Redis hears of the change
        before anything else that we send. Returns what to tell Redis, or None if not ready.
        """
        asleep = self._bell is not None and not self._bell.done() and self._failure is None
        fresh = monotonic() < min(expires - self.ttl / 2, self._sent + min(self.ttl / 2, HEIR_FOR))
        if not (asleep and fresh and token == self._predecessor):
            return None
        self._inherited = hold = self._hold(self._as_of)
        hold.expires = min(hold.expires, expires)
        hold.keep(self._runtime, None)  # so that it hears if the lease had been taken away
        self._ring()
        return self.token, (self._job or {}).get("id", self.token), str(hold.fence)

    def wake(self, fence: int | None) -> None:
        if fence is not None or self._offer == 0:
            self._offer = fence
        self._ring()

    def lose(self, reason: object) -> None:
        """A grant was taken away again before we had woken to it."""
        self._offer = None
        self._ring()

    def forget(self) -> None:
        self._runtime.waiters.pop(self.token, None)
        if self._inherited is not None:
            self._inherited.stop_keeping()

    def leave(self, keep_place: bool = False) -> Answer:
        """Give up the place, and the lock too if it has just been granted."""
        self.forget()
        place = self._job.get("id", "") if self._job else ""
        lock = (self._shard, self._key, self.token)
        return self._runtime.store.release(*lock, place, keep_place, time_left=self.ttl)

    def busy(self, waited: float) -> LockBusy:
        holder = self.place.held_by
        after = f" after {waited:.3g} s" if waited else ""
        return LockBusy(f"the lock {self._key!r} is held by {holder}{after}", self._key, holder)

    def _hold(self, fence: int) -> Hold:
        self._runtime.waiters.pop(self.token, None)
        hold = Hold(
            self._core, self._shard, self._key, self.token, fence, self.ttl, self._sent, self._job
        )
        if self.ticket:
            hold.contended = True
        return hold

    async def _sleep(self, until: float) -> None:
        loop = self._runtime.store.loop
        self._bell = loop.create_future()
        timer = loop.call_later(until - monotonic(), self._ring)
        try:
            await self._bell
        finally:
            timer.cancel()

    def _ring(self) -> None:
        if self._bell is not None and not self._bell.done():
            self._bell.set_result(None)
