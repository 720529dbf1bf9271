"""Sync bodies in thread and process pools. They cannot be stopped, so their leases outlast them."""

import asyncio
import json
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from .. import clock
from ..errors import LockUnavailable, RetryAfter
from ..leases import operator
from ..leases.acquire import Acquisition, no_limit
from ..leases.hold import Hold
from ..leases.request import Request
from ..leases.space import LockSpace
from ..leases.threads import Errand
from .admission import Admission, admitted
from .declaration import Declaration

# A keyword argument is the only thing that follows a call into a process pool.
PASS = "_aiolocks_pass"

_TERMS = ("max_hold", "former", "implied", "alias")


def write_pass(admission: Admission, name: str) -> str:
    admission.in_child = True
    admission.on_start()
    leases = [
        (hold.key, hold.token, {name: getattr(hold.request, name) for name in _TERMS})
        for hold in admission.leases
    ]
    return json.dumps([name, leases])


def run_with_pass[T](declaration: Declaration, text: str, call: Callable[[], T]) -> T | RetryAfter:
    """Run a body that a worker has sent to its process pool, and let it see when that ends.

    RetryAfter is returned: raised, it would be a failure before the worker could see it.
    """
    name, leases = json.loads(text)
    space, admission = declaration.space, Admission(declaration)
    with (inside := threading.Lock()), ExitStack() as stack:
        running = Errand(partial(_mark_running, space, name), Hold.release, inside.locked)
        running.start()
        stack.callback(running.finish)
        for lease in leases:
            following = Errand(partial(_follow, space, *lease), _stop_following, inside.locked)
            admission.leases = [*admission.leases, following.start()]
            stack.callback(following.finish)
        stack.callback(admitted.reset, admitted.set(admission))
        try:
            return call()
        except RetryAfter as error:
            return error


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
            await clock.sleep(1)
    end()
    if running is not None:
        await running.release()


async def _mark_running(space: LockSpace, name: str) -> Hold:
    # A body in another process holds this second lock while it runs, and checks its lease under it.
    key = f"sync-body:{name}"
    request = Request(key, space.layout.shard(key), space.ttl, silent=True)
    return (await Acquisition(space, [request]).win(no_limit))[0]


async def _follow(space: LockSpace, key: str, token: str, terms: dict[str, Any]) -> Hold:
    asked = clock.monotonic()
    hold = await operator.restore(space, key, token, silent=True, **terms)  # the worker reports
    hold.keep_alive(space.loop_state(), asked)
    return hold


async def _stop_following(hold: Hold) -> None:
    hold.disown()
