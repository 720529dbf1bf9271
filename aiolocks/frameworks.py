"""What can be told about ARQ, Taskiq and their injectors without importing any of them.

Decorators run in processes that may have no integration loaded, so this much sits below them.
"""

import asyncio
import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from pathlib import PurePath
from types import FrameType
from typing import Any

from .errors import LockError

HOW_TO_SEND = (
    "With ARQ, send it through a Dispatcher that has it in `functions`. With Taskiq, the sender "
    "needs LockMiddleware, and the task or a stub of it"
)

CONTEXT_PARAMETER = "ctx"  # ARQ's name for the first parameter, which the worker fills in

_INJECTORS = ("taskiq_dependencies", "fastapi", "dishka")
BARE_WORKER = "was run by a worker that has no lock middleware"

_ARQ_CONTEXT = {"job_id", "job_try", "enqueue_time", "score", "redis"}
_CRON_PREFIX = "cron:"
_TASKIQ_RECEIVER = "taskiq.receiver.receiver"
_TASKIQ_SUFFIX = "__taskiq_original"

under_arq_middleware = ContextVar("aiolocks_under_arq_middleware", default=False)


def is_injection_marker(marker: object) -> bool:
    return type(marker).__module__.startswith(_INJECTORS)


def is_registered_task(function: object) -> bool:
    return hasattr(function, "kiq")


def unwrap(function: object) -> object:
    """What a decorator has wrapped, or None."""
    return getattr(function, "__wrapped__", getattr(function, "__dishka_orig_func__", None))


def main_name(names: Collection[str], function: Callable[..., Any]) -> str:
    """Which of a function's job names its locks go by: the function's own, or else the first."""
    plain = {name.removeprefix(_CRON_PREFIX) for name in names}
    own = (function.__qualname__, function.__name__, f"{function.__module__}:{function.__name__}")
    return next((name for name in own if name in plain), None) or min(plain)


def likely_name(function: Callable[..., Any], positional: Sequence[str]) -> str:
    """For a function that no queue in this process knows. If it is an ARQ job, ARQ's default."""
    if positional[:1] == [CONTEXT_PARAMETER]:
        return function.__qualname__
    module = function.__module__
    if module in ("__main__", "__mp_main__"):  # as it would be imported, and as Taskiq names it
        spec = getattr(sys.modules[module], "__spec__", None)
        path = PurePath(os.path.normpath(sys.argv[0]))
        module = (
            spec.name if spec else ".".join(path.with_suffix("").parts) if path.name else module
        )
    return f"{module}.{function.__qualname__}".replace("<locals>.", "")


def refuse_bare_worker(
    wrapper: Callable[..., Any], is_in: Callable[[object], bool], args: Sequence[Any]
) -> None:
    """Tells a worker that lacks the middleware from a direct call, which looks much the same.

    `is_in` says whether a function has `wrapper` among its wrappers.
    """
    if _is_arq_job(wrapper, args):
        fix = "decorate WorkerSettings with aiolocks.integrations.arq.LockMiddleware(locks)"
    elif _is_taskiq_task(wrapper, is_in, sys._getframe(2)):
        fix = "add aiolocks.integrations.taskiq.LockMiddleware(locks) to the broker"
    else:
        return
    name = wrapper.__name__.removesuffix(_TASKIQ_SUFFIX)
    raise LockError(f"{name} {BARE_WORKER}: {fix}")


def _is_arq_job(wrapper: Callable[..., Any], args: Sequence[Any]) -> bool:
    has_context = args and isinstance(args[0], dict) and args[0].keys() >= _ARQ_CONTEXT
    if not has_context or under_arq_middleware.get() or not asyncio._get_running_loop():
        return False
    # ARQ gives each job a task of its own. A helper that was only handed `ctx` has none.
    task = asyncio.current_task()
    return getattr(task and task.get_coro(), "__qualname__", None) == wrapper.__qualname__


def _is_taskiq_task(
    wrapper: Callable[..., Any], is_in: Callable[[object], bool], caller: FrameType
) -> bool:
    if caller.f_globals.get("__name__") in (_TASKIQ_RECEIVER, "concurrent.futures.thread"):
        return wrapper.__name__.endswith(_TASKIQ_SUFFIX)
    frame: FrameType | None = caller
    while frame is not None and frame.f_globals.get("__name__") != _TASKIQ_RECEIVER:
        frame = frame.f_back
    return frame is not None and is_in(frame.f_locals.get("target"))


def calling_frame(kind: type, *methods: str) -> FrameType | None:
    """The nearest frame on the stack of one of these methods, on an instance of `kind`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name in methods and isinstance(frame.f_locals.get("self"), kind):
            return frame
        frame = frame.f_back
    return None


def refuse_unless_known(package: str, expected: Mapping[str, bool]) -> None:
    """Refuse a version of a framework that lacks something that its integration relies on."""
    if missing := [what for what, found in expected.items() if not found]:
        from importlib.metadata import version

        raise LockError(
            f"aiolocks does not work with {package} {version(package)}, which has no "
            f"{', '.join(missing)}: upgrade aiolocks, or install an earlier {package}"
        )
