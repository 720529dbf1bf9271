"""The leases that all of a job's rules ask for together."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from ..leases.request import Request
from ..leases.space import LockSpace
from ..store.store import JobRef
from .job import Applied
from .rule import Arguments, WhenBusy


def gather_requests(
    space: LockSpace, rules: Iterable[Applied], arguments: Callable[[], Arguments], ref: JobRef
) -> dict[Request, WhenBusy]:
    """Each request, and what to do while it blocks. A key that is asked for twice counts once."""
    found: dict[str, tuple[Request, WhenBusy]] = {}
    for rule, keys in rules:
        for request in rule.requests(space, keys, arguments, ref):
            if (twin := found.get(request.name)) is None:
                found[request.name] = request, rule.when_busy
            else:
                found[request.name] = _merged(twin[0], request), twin[1]
    return dict(found.values())


def _merged(one: Request, other: Request) -> Request:
    return replace(
        one,
        limit=min(one.limit, other.limit),
        job=one.job if one.ordered else other.job,
        former=one.former and other.former,
        silent=one.silent and other.silent,
    )
