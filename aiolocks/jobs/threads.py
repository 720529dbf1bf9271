"""Sync bodies. They cannot be stopped, so their lock has to last as long as they do."""

import asyncio
import json
import os
import threading
from collections.abc import Callable, Coroutine
from contextvars import Context
from math import inf
from time import monotonic
from typing import Any, TypeVar

from ..errors import LockUnavailable
from ..leases import operator
from ..leases.core import Core
from ..leases.hold import Hold
from ..leases.waiter import Waiter
from .admission import Admission, admitted
from .rules import Rules

T = TypeVar("T")

# A keyword argument is the only thing that follows a call into a process pool.
PASS = "_aiolocks_pass"


_loops: dict[int, asyncio.AbstractEventLoop] = {}  # by pid, since a fork has none of the threads


def _background_loop() -> asyncio.AbstractEventLoop:
    pid = os.getpid()
    if pid not in _loops:
        loop = asyncio.new_event_loop()
        if _loops.setdefault(pid, loop) is loop:
            threading.Thread(target=loop.run_forever, name="aiolocks", daemon=True).start()
        else:
            loop.close()  # another thread was first
    return _loops[pid]


def block_on(work: Coroutine[Any, Any, T]) -> T:
    """Run this on a loop of our own, which goes on renewing while the caller's thread is busy."""
    future = Context().run(asyncio.run_coroutine_threadsafe, work, _background_loop())
    try:
        return future.result()
    finally:
        future.cancel()


def write_pass(admission: Admission, name: str) -> str:
    hold, admission.in_child = admission.hold, True
    left = hold.stop_at - monotonic() if hold else inf
    return json.dumps([name, hold.key if hold else "", hold and hold.token, left])


def run_with_pass(rules: Rules, text: str, call: Callable[[], T]) -> T:
    """Run a body that a worker has sent to its process pool, and let it see when that ends."""
    name, key, token, left = json.loads(text)
    admission = Admission(rules.overlap, rules.unique)
    running = block_on(_mark_running(rules.core, name))
    reset = admitted.set(admission)
    try:
        if key:
            admission.hold = block_on(_follow(rules.core, key, token, left))
        return call()
    finally:
        admitted.reset(reset)
        block_on(_stop_following(admission.hold, running))


async def outlast_body(core: Core, admission: Admission, name: str, end: Callable[[], Any]) -> None:
    """Call `end` once a body that the worker has stopped waiting for is really over."""
    while admission.in_thread.locked():  # noqa: ASYNC110 - a thread's lock cannot be awaited
        await asyncio.sleep(0.01)
    running = None
    while running is None and admission.in_child:
        try:
            running = await _mark_running(core, name)
        except LockUnavailable:
            await asyncio.sleep(1)
    end()
    if running is not None:
        await running.release()


async def _mark_running(core: Core, name: str) -> Hold:
    # A body in another process holds this second lock while it runs, and checks its lease under it.
    key, runtime = f"sync-body:{name}", core.runtime()
    waiter = Waiter(core, runtime, core.layout.shard(key), key, core.ttl, 1)
    hold = await waiter.win(None)
    hold.quiet = True
    hold.keep(runtime, None)
    return hold


async def _follow(core: Core, key: str, token: str, left: float) -> Hold:
    hold = await operator.restore(core, key, token)
    hold.quiet = True  # the worker reports on it
    hold.keep(core.runtime(), monotonic() - hold.since + left)
    return hold


async def _stop_following(hold: Hold | None, running: Hold) -> None:
    if hold is not None:
        hold.stop_keeping()
        hold.ended = True
    await running.release()
