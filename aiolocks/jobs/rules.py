"""What the decorators declare about a function."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from ..leases.space import LockSpace
from ..store.layout import CLAIM_NAME_PREFIX, encode_key
from .backoff import Backoff
from .keys import Key, Parameters, digest
from .stamp import Stamp

OnBusy = Literal["defer", "skip"]
Until = Literal["finished", "started", "expired"]
OnDuplicate = Literal["skip", "raise"]

RULES = "__aiolocks_rules__"


@dataclass(frozen=True, eq=False)
class Overlap:
    scope: str | None  # the function's name, unless the key is shared
    key: Key | None
    limit: int
    on_busy: OnBusy
    backoff: Backoff
    max_wait: float | None
    ttl: float | None
    max_hold: float | None
    order_timeout: float | None  # None if not ordered

    def lock_key(self, values: Mapping[str, Any]) -> str:
        if self.key is None:
            return self.scope or ""
        key = self.key.render(values)
        return f"{self.scope}:{key}" if self.scope else key


@dataclass(frozen=True, eq=False)
class Unique:
    key: Key | None
    until: Until
    unique_for: float
    shared: bool
    on_duplicate: OnDuplicate


@dataclass(frozen=True, eq=False)
class Rules:
    space: LockSpace
    parameters: Parameters
    is_async: bool
    overlap: Overlap | None = None
    unique: Unique | None = None


def rules_of(function: object) -> Rules | None:
    """The rules of a function, seen through whatever wraps it."""
    while function is not None:
        if isinstance(rules := getattr(function, RULES, None), Rules):
            return rules
        inner = function.func if isinstance(function, partial) else None
        function = getattr(
            function, "__wrapped__", getattr(function, "__dishka_orig_func__", inner)
        )
    return None


class Job:
    """A function with rules, under the name that a framework knows it by."""

    def __init__(
        self,
        space: LockSpace,
        name: str,
        function: Callable[..., Any],
        rules: Rules,
        hidden: int = 0,
    ) -> None:
        """The framework itself passes the first `hidden` arguments."""
        if rules.space is not space:
            raise ValueError(f"{name} was decorated by another Locks than the middleware was given")
        if inspect.iscoroutinefunction(function) and not rules.is_async:
            raise TypeError(
                f"{name} is an async wrapper around a sync function with locks, whose thread might "
                "wait for the job's own lock: put the lock decorators above the wrapper"
            )
        self.space = space
        self.name = name
        self.overlap = rules.overlap
        self.unique = rules.unique
        self.is_sync = not rules.is_async
        self._parameters = Parameters(function)
        self._padding = (None,) * hidden
        given = self._parameters.positional[:hidden]
        self._hashed = [each for each in self._parameters.arguments if each not in given]
        for rule in (rules.overlap, rules.unique):
            if rule and rule.key and set(rule.key.names) & set(given):
                raise ValueError(f"the key of {name} uses {given[0]!r}, which is the job's context")

    def keys(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[str, str]:
        """The names of the lock and of the claim, each empty if the job has none."""
        values = self._parameters.bind((*self._padding, *args), kwargs)
        lock = self.overlap.lock_key(values) if self.overlap else ""
        claim = ""
        if (unique := self.unique) is not None:
            if unique.key is None:
                key = digest(self._hashed, values, self._parameters, self.name)
            else:
                key = unique.key.render(values)
            # A cron run and a dispatch of the same function are the same job.
            scope = "" if unique.shared else self.name.removeprefix("cron:")
            claim = f"{CLAIM_NAME_PREFIX}{scope}:{key}"
        for name in filter(None, (lock, claim)):
            encode_key(name)  # refuses one that is too long
        return lock, claim

    def complete(self, stamp: Stamp, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Add the keys that the producer did not know of."""
        if (self.overlap and not stamp.lock) or (self.unique and not stamp.claim):
            lock, claim = self.keys(args, kwargs)
            stamp.lock, stamp.claim = stamp.lock or lock, stamp.claim or claim


def function_name(function: Callable[..., Any]) -> tuple[str, Path | None]:
    """A dotted name taken from the function's file, so that it is the same under `__main__`."""
    inner = inspect.unwrap(getattr(function, "__dishka_orig_func__", function))
    outer = function.__qualname__.replace("<locals>.", "").split(".")[:-1]
    names = [*outer, function.__name__]
    filename = getattr(inner, "__globals__", {}).get("__file__")
    if filename is None:
        return ".".join([function.__module__, *names]), None
    path = Path(filename).absolute()
    if path.stem != "__init__":
        names.insert(0, path.stem)
    for folder in path.parents:
        if not (folder / "__init__.py").exists():
            break
        names.insert(0, folder.name)
    return ".".join(names), path
