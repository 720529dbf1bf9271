"""A clock for the library that a test moves, on event loops that keep their own time."""

import asyncio
import heapq
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import Context
from dataclasses import dataclass, field
from importlib.util import find_spec
from itertools import count
from math import ceil
from typing import Any
from unittest import mock

from .. import clock, options
from ..leases.space import LockSpace
from ..options import Duration
from .keyspace import Keyspace

# A test that waits for the library, and does not move the clock, would hang. So after this many
# ticks of real time with no `advance`, each further tick moves it.
TICK, STILL_FOR_TICKS = 0.02, 50
# A task may spin on `sleep(0)`, and uvloop does not show whether it has anything to do. So a loop
# also counts as quiet after this many passes with no write to a store.
MOST_IDLE_PASSES = 1000
THREAD_PATIENCE = 1.0
LONGEST_MOMENT = 60.0  # in real seconds
_ROUNDING = 1e-7


@contextmanager
def replacing_the_clock(**parts: object) -> Iterator[None]:
    """`clock.replaced`, and ARQ's clock goes with it, since that decides when its jobs are due."""
    with clock.replaced(**parts), ExitStack() as stack:
        if find_spec("arq"):
            stack.enter_context(mock.patch("arq.utils.time", clock.time))
        yield


@dataclass(order=True)
class _Timer:
    when: float
    serial: int
    loop: asyncio.AbstractEventLoop = field(compare=False)
    callback: Callable[[], object] | None = field(compare=False)

    def cancel(self) -> None:
        self.callback = None

    def fire_in(self, seconds: float) -> None:
        with suppress(RuntimeError):  # its loop has closed
            if seconds > 0:
                self.loop.call_soon_threadsafe(self.loop.call_later, seconds, self._fire)
            else:
                self.loop.call_soon_threadsafe(self._fire, context=Context())

    def _fire(self) -> None:
        if self.callback is not None:
            self.callback()


class Clock:
    """The library's time inside `in_memory`. It stands still between calls of `advance`."""

    def __init__(self) -> None:
        self.spaces: list[LockSpace] = []
        self._start, self._epoch = float(ceil(clock.monotonic())), float(ceil(clock.time()))
        self._now = self._target = self._start
        self._timers: list[_Timer] = []
        self._serials = count()
        self._lock = threading.RLock()
        self._loops: list[asyncio.AbstractEventLoop] = []
        self._in_threads: set[asyncio.Future[Any]] = set()
        self._advancing, self._idle_ticks = False, 0
        self._followers: list[_Timer] = []  # of the calls of `advance` that wait for another
        self._ticked_at = self._remainder = 0.0
        self._undo: ExitStack | None = None  # while it is in use

    @property
    def elapsed(self) -> float:
        """The seconds that have passed on this clock."""
        return round(self._now - self._start, 6)

    async def advance(self, seconds: Duration) -> None:
        """Move through each thing that comes due in that time, and let what it sets off run."""
        seconds = options.seconds("seconds", seconds, zero_ok=True)
        if self._undo is None:
            raise RuntimeError("this clock's `in_memory` block has ended")
        self._join(asyncio.get_running_loop())
        # The store counts whole milliseconds, so what is left of one is kept for the next call.
        exact = self._now + seconds + self._remainder
        target = round(exact, 3)
        self._remainder = exact - target
        while self._advancing:  # another call is moving the clock, and may take us all the way
            if self._now >= target:
                return
            woken = asyncio.Event()
            self._followers.append(self._call_later(target - self._now, woken.set))
            await woken.wait()
        self._advancing = True
        try:
            await self._settle()
            self._target = target
            while self._fire_next(target):
                await self._settle()
        finally:
            self._advancing, self._idle_ticks, self._target = False, 0, self._now
            while self._followers:
                self._followers.pop().fire_in(0)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with ExitStack() as self._undo:
            self._undo.callback(self._hand_timers_to_their_loops)
            self._undo.enter_context(self._as_the_library_clock())
            if (loop := asyncio._get_running_loop()) is not None:
                self._join(loop)
            yield

    def _as_the_library_clock(self) -> AbstractContextManager[None]:
        return replacing_the_clock(
            monotonic=lambda: self._now,
            time=lambda: self._epoch + self.elapsed,
            call_later=self._call_later,
            lull=lambda: max(self._target - self._now, 0),
            grain=0.0,
        )

    def _hand_timers_to_their_loops(self) -> None:
        self._undo = None
        for timer in self._timers:
            if timer.callback is not None:
                timer.fire_in(timer.when - self._now)

    def _call_later(self, seconds: float, callback: Callable[[], object]) -> _Timer:
        loop = asyncio.get_running_loop()
        with self._lock:
            self._join(loop)
            # On a whole millisecond, like the store's times, or each wait would end a little late.
            when = ceil((self._now + seconds - _ROUNDING) * 1000) / 1000
            when = when if when > self._now else self._now + seconds
            timer = _Timer(when, next(self._serials), loop, callback)
            if seconds > 0:
                heapq.heappush(self._timers, timer)
            else:
                timer.fire_in(0)
        return timer

    def _fire_next(self, target: float) -> bool:
        """Move to the next timers and fire them or, if none is due by then, to `target`."""
        with self._lock:
            timers = self._timers
            while timers and timers[0].callback is None:
                heapq.heappop(timers)
            is_due = bool(timers) and timers[0].when <= target + _ROUNDING
            self._now = max(self._now, timers[0].when if is_due else target)
            while timers and timers[0].when <= self._now:
                heapq.heappop(timers).fire_in(0)
            return is_due

    def _join(self, loop: asyncio.AbstractEventLoop) -> None:
        """Take note of a loop, and of the work that it gives to threads from now on."""
        if loop in self._loops or self._undo is None:
            return
        self._loops.append(loop)
        run_in_executor = loop.run_in_executor

        def noted(*arguments: Any) -> asyncio.Future[Any]:
            self._in_threads.add(work := run_in_executor(*arguments))
            work.add_done_callback(self._in_threads.discard)
            return work

        self._undo.enter_context(mock.patch.object(loop, "run_in_executor", noted))
        loop.call_later(TICK, self._tick, loop, context=Context())

    def _tick(self, loop: asyncio.AbstractEventLoop) -> None:
        if self._undo is None:
            return
        loop.call_later(TICK, self._tick, loop)
        with self._lock:
            if self._advancing or time.monotonic() < self._ticked_at + 0.9 * TICK:
                return  # each loop ticks, and one of them is enough
            self._ticked_at, self._idle_ticks = time.monotonic(), self._idle_ticks + 1
            target = self._now + TICK
            while self._idle_ticks > STILL_FOR_TICKS and self._fire_next(target):
                pass

    async def _settle(self) -> None:
        """Return when no event loop or thread can get any further at this time."""
        here, give_up_at = asyncio.get_running_loop(), time.monotonic() + THREAD_PATIENCE
        quiet_rounds = 0
        while True:
            others = [each for each in self._loops if each is not here and each.is_running()]
            was_busy = await _run_dry()
            for loop in others:
                probe = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(_run_dry(), loop))
                await asyncio.wait([probe], timeout=THREAD_PATIENCE)
                was_busy |= probe.done() and probe.result()
            if len(self._in_threads) > self._waiting_in(others):
                if time.monotonic() > give_up_at:
                    self._in_threads.clear()  # they wait for something else, such as the test
                await asyncio.sleep(0.001)
                quiet_rounds = 0
                continue
            quiet_rounds = 0 if was_busy else quiet_rounds + 1
            # Two, since one loop may have woken another after that was found quiet.
            if not others or quiet_rounds == 2 or time.monotonic() > give_up_at:
                return

    def _waiting_in(self, loops: list[asyncio.AbstractEventLoop]) -> int:
        """Sync code waits for a lock through an event loop in another thread."""
        states = (space.loop_states.get(loop) for space in self.spaces for loop in loops)
        return sum(len(state.waiters) for state in states if state is not None)


async def _run_dry() -> bool:
    """Let the running loop do all that it can now. Returns whether there was anything."""
    loop = asyncio.get_running_loop()
    was_busy, idle_passes, writes = False, 0, Keyspace.writes
    give_up_at = time.monotonic() + LONGEST_MOMENT
    while getattr(loop, "_ready", True) and idle_passes < MOST_IDLE_PASSES:
        if time.monotonic() > give_up_at:
            raise RuntimeError(
                f"the clock cannot move: for {LONGEST_MOMENT:g} s some task has used locks in a"
                " loop that never waits for anything"
            )
        await asyncio.sleep(0)
        was_busy |= hasattr(loop, "_ready") or Keyspace.writes != writes
        idle_passes, writes = idle_passes + 1 if Keyspace.writes == writes else 0, Keyspace.writes
    return was_busy
