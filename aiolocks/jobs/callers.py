"""Tells a worker that lacks the middleware from a direct call, which looks much the same."""

import asyncio
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from ..errors import LockError
from .admission import Rule
from .rules import rules_of

ARQ_MIDDLEWARE_MARK = "aiolocks"  # a key of `ctx`

_ARQ_CONTEXT = {"job_id", "job_try", "enqueue_time", "score", "redis"}
_TASKIQ_RECEIVER = "taskiq.receiver.receiver"


def refuse_bare_worker(wrapper: Callable[..., Any], rule: Rule, args: Sequence[Any]) -> None:
    caller = sys._getframe(2)
    if _is_arq_job(wrapper, args):
        fix = "decorate WorkerSettings with aiolocks.integrations.arq.LockMiddleware(locks)"
    elif _is_taskiq_task(wrapper, rule, caller):
        fix = "add aiolocks.integrations.taskiq.LockMiddleware(locks) to the broker"
    else:
        return
    name = wrapper.__name__.removesuffix("__taskiq_original")
    raise LockError(f"{name} was run by a worker that has no lock middleware: {fix}")


def _is_arq_job(wrapper: Callable[..., Any], args: Sequence[Any]) -> bool:
    if not (args and isinstance(args[0], dict) and args[0].keys() >= _ARQ_CONTEXT):
        return False
    if ARQ_MIDDLEWARE_MARK in args[0]:
        return False
    # ARQ gives each job a task of its own. A helper that was only handed `ctx` has none.
    try:
        task = asyncio.current_task()
    except RuntimeError:
        return False
    return getattr(task and task.get_coro(), "__qualname__", None) == wrapper.__qualname__


def _is_taskiq_task(wrapper: Callable[..., Any], rule: Rule, caller: FrameType) -> bool:
    if caller.f_globals.get("__name__") in (_TASKIQ_RECEIVER, "concurrent.futures.thread"):
        return wrapper.__name__.endswith("__taskiq_original")
    frame: FrameType | None = caller
    while frame is not None and frame.f_globals.get("__name__") != _TASKIQ_RECEIVER:
        frame = frame.f_back
    rules = rules_of(frame.f_locals.get("target")) if frame else None
    return rules is not None and rule in (rules.overlap, rules.unique)
