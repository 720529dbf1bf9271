"""The leases that all of a job's rules ask for together."""

from collections.abc import Callable, Iterable

from ..leases.request import Request
from ..leases.space import LockSpace
from ..store.store import JobRef
from .job import Applied
from .rule import Arguments, WhenBusy


def gather_requests(
    space: LockSpace, rules: Iterable[Applied], arguments: Callable[[], Arguments], ref: JobRef
) -> dict[Request, WhenBusy]:
    """Each request, and what to do while it blocks. A key that is asked for twice counts once."""
    found: dict[tuple[str, str], tuple[Request, WhenBusy]] = {}
    for rule, keys in rules:
        for request in rule.requests(space, keys, arguments, ref):
            if (twin := found.get(name := (request.shard, request.key))) is None:
                found[name] = request, rule.when_busy
            else:
                found[name] = twin[0].merged_with(request), twin[1]
    return dict(found.values())
