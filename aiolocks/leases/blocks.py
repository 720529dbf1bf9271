"""What `Locks.lock` and its kin return: something for `async with`, or for `with` in sync code."""

import threading
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType, TracebackType
from typing import TYPE_CHECKING, Any, NoReturn

from ..errors import RetryAfter
from ..store.store import JobRef
from .acquire import Acquisition, at_most
from .hold import Hold, release
from .lease import Lease
from .rates import pause_all, spend
from .request import Request
from .scope import (
    Scope,
    TaskScope,
    ThreadScope,
    current_scope,
    leave,
    refuse_reentry,
    running_task,
    task_of_this_thread,
)
from .space import LockSpace
from .threads import Errand, on_an_event_loop, run_errand

_this_thread = threading.local()


class _Exit:
    """`__exit__`, made so that the background loop can tell whether a `with` is still running.

    Python looks `__exit__` up before it calls `__enter__`, and lets go of it when the statement
    ends, even if an interrupt kept it from being called. So we hand out an object of its own, and
    watch that with a weak reference.
    """

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    def __get__(self, block: object, kind: type) -> Callable[..., None]:
        if block is None:
            return self._method
        bound = partial(self._method, block)
        _this_thread.exit = weakref.ref(bound)
        return bound


class Block[T]:
    """Each `with` on it is an acquisition of its own."""

    __slots__ = ("_entries", "_maker", "_requests", "_space", "_wait")

    def __init__(self, space: LockSpace, requests: Sequence[Request], wait: float | None) -> None:
        self._space = space
        self._requests = requests
        self._wait = wait
        self._maker = task_of_this_thread()
        self._entries: list[tuple[Any, Any]] = []  # each scope, and a thread's errand

    def _shown(self, holds: Sequence[Hold]) -> T:
        raise NotImplementedError

    def _win(self) -> Awaitable[list[Hold]]:
        return Acquisition(self._space, self._requests).win(at_most(self._wait))

    async def __aenter__(self) -> T:
        task, outer = running_task(), current_scope()
        if outer is not None:
            self._refuse_reentry(outer, task)
        holds = await self._win()
        self._entries.append((TaskScope(holds, task, outer, self._maker), None))
        return self._shown(holds)

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await leave(self._take_entry(running_task)[0], error)

    def __enter__(self) -> T:
        _refuse_event_loop()
        self._refuse_reentry(current_scope(), threading.current_thread())
        presence = _Presence(self)
        errand = Errand(self._win, release, presence)
        try:
            holds = errand.start()
            self._entries.append((ThreadScope(holds, presence), errand))
            return self._shown(holds)
        except BaseException:
            presence.left = True
            raise

    def _exit(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        scope, errand = self._take_entry(threading.current_thread)
        scope.close()
        errand.finish(ignore_errors=error is not None)
        if error is None and (lost := scope.lost) is not None:
            raise lost.error()

    if TYPE_CHECKING:
        __exit__ = _exit
    else:
        __exit__ = _Exit(_exit)

    def __await__(self) -> NoReturn:
        raise TypeError(
            "this is not awaited: write `async with locks.lock(key):`, or use "
            "`await locks.acquire(key, ttl=...)` for a lease that you release yourself"
        )

    def _refuse_reentry(self, outer: Scope | None, owner: object) -> None:
        for request in self._requests:
            refuse_reentry(outer, self._space, request.key, owner, self._wait)

    def _take_entry(self, owner: Callable[[], object]) -> tuple[Any, Any]:
        """The caller's own, or else the oldest: it may have been entered in another task."""
        entries = self._entries
        if len(entries) == 1:
            return entries.pop()
        me = owner()
        entry = next((e for e in entries[::-1] if e[0].owner is me), entries[0])
        entries.remove(entry)  # in one step, as threads may share the block
        return entry


class _Presence:
    """Tells whether a thread is still inside its `with`."""

    def __init__(self, block: object) -> None:
        self.left = False
        self._exit = exit_ = _this_thread.__dict__.pop("exit", None)
        if exit_ is not None and getattr(exit_(), "args", (None,))[0] is not block:
            self._exit = None  # entered by hand or by an ExitStack, which has to exit it too

    def __call__(self) -> bool:
        return not self.left and (self._exit is None or self._exit() is not None)


class Lock(Block[Lease]):
    __slots__ = ()

    def _shown(self, holds: Sequence[Hold]) -> Lease:
        return Lease(holds[0])


class Locking(Block[Mapping[str, Lease]]):
    """Several locks at once."""

    __slots__ = ()

    async def _win(self) -> list[Hold]:
        # One waiter id in every line, under which room can be kept for it.
        ref = JobRef(id=self._space.loop_state().store.new_token())
        requests = [replace(request, job=ref) for request in self._requests]
        return await Acquisition(self._space, requests).win(at_most(self._wait))

    def _shown(self, holds: Sequence[Hold]) -> Mapping[str, Lease]:
        leases = {hold.key: Lease(hold) for hold in holds}
        return MappingProxyType({request.key: leases[request.key] for request in self._requests})


class RateLimit(Block[None]):
    """A block that raises RetryAfter pauses the rate."""

    __slots__ = ()

    async def _win(self) -> list[Hold]:
        spend(await super()._win(), late=False)
        return []

    def _shown(self, holds: Sequence[Hold]) -> None:
        return None

    async def __aenter__(self) -> None:
        await self._win()

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, RetryAfter):
            await pause_all(self._space, self._requests, error.seconds)

    def __enter__(self) -> None:
        _refuse_event_loop()
        presence = _Presence(self)
        try:
            run_errand(self._win, presence)
        finally:
            presence.left = True

    def _exit(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, RetryAfter):
            run_errand(partial(pause_all, self._space, self._requests, error.seconds), lambda: True)

    if not TYPE_CHECKING:
        __exit__ = _Exit(_exit)


def _refuse_event_loop() -> None:
    if on_an_event_loop():
        raise RuntimeError("`with` would block this thread's event loop: use `async with`")
