"""Sync bodies. They cannot be stopped, so their lock has to last as long as they do."""

import asyncio
import json
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from ..errors import LockUnavailable
from ..leases import operator
from ..leases.acquire import Acquisition
from ..leases.hold import Hold
from ..leases.request import Request
from ..leases.space import LockSpace
from ..leases.threads import Errand
from .admission import Admission, admitted
from .rules import Rules

T = TypeVar("T")

# A keyword argument is the only thing that follows a call into a process pool.
PASS = "_aiolocks_pass"


def write_pass(admission: Admission, name: str) -> str:
    hold, admission.in_child = admission.hold, True
    lease = hold and (hold.key, hold.token, hold.request.max_hold)
    return json.dumps([name, lease])


def run_with_pass(rules: Rules, text: str, call: Callable[[], T]) -> T:
    """Run a body that a worker has sent to its process pool, and let it see when that ends."""
    name, lease = json.loads(text)
    admission = Admission(rules.overlap, rules.unique)
    with (inside := threading.Lock()), ExitStack() as stack:
        running = Errand(partial(_mark_running, rules.space, name), Hold.release, inside.locked)
        running.start()
        stack.callback(running.finish)
        if lease:
            following = Errand(
                partial(_follow, rules.space, *lease), _stop_following, inside.locked
            )
            admission.hold = following.start()
            stack.callback(following.finish)
        stack.callback(admitted.reset, admitted.set(admission))
        return call()


async def outlast_body(
    space: LockSpace, admission: Admission, name: str, end: Callable[[], Any]
) -> None:
    """Call `end` once a body that the worker has stopped waiting for is really over."""
    while admission.in_thread.locked():  # noqa: ASYNC110 - a thread's lock cannot be awaited
        await asyncio.sleep(0.01)
    running = None
    while running is None and admission.in_child:
        try:
            running = await _mark_running(space, name)
        except LockUnavailable:
            await asyncio.sleep(1)
    end()
    if running is not None:
        await running.release()


async def _mark_running(space: LockSpace, name: str) -> Hold:
    # A body in another process holds this second lock while it runs, and checks its lease under it.
    key = f"sync-body:{name}"
    request = Request(key, space.layout.shard(key), space.ttl, silent=True)
    return (await Acquisition(space, [request]).win(None))[0]


async def _follow(space: LockSpace, key: str, token: str, max_hold: float | None) -> Hold:
    asked = monotonic()
    hold = await operator.restore(space, key, token, max_hold, silent=True)  # the worker reports
    hold.keep_alive(space.loop_state(), asked)
    return hold


async def _stop_following(hold: Hold) -> None:
    hold.disown()
