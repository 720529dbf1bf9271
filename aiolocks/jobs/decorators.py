"""`without_overlapping` and `unique`: check the options, and wrap the function."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

from .. import options
from ..leases.space import LockSpace
from ..options import Duration
from ..store.layout import encode_key
from .admission import Rule, admitted
from .backoff import Backoff, as_backoff
from .callers import refuse_bare_worker
from .direct import DirectCall
from .keys import Key, KeySpec, Parameters
from .rules import (
    RULES,
    OnBusy,
    OnDuplicate,
    Overlap,
    Rules,
    Unique,
    Until,
    function_name,
    rules_of,
)
from .threads import PASS, run_with_pass

F = TypeVar("F", bound=Callable[..., Any])

_files: WeakKeyDictionary[LockSpace, dict[str, Path | None]] = WeakKeyDictionary()


def without_overlapping(
    space: LockSpace,
    key: KeySpec | None,
    shared: bool,
    limit: int,
    on_busy: OnBusy,
    backoff: Backoff | Duration | Sequence[Duration],
    max_wait: Duration | None,
    ttl: Duration | None,
    max_hold: Duration | None,
    ordered: bool,
    order_timeout: Duration,
) -> Callable[[F], F]:
    _check_key("without_overlapping", key, shared)
    patience = options.seconds("order_timeout", order_timeout)
    unbound = Overlap(
        scope=None,
        key=None,
        limit=options.holder_limit(limit),
        on_busy=options.choice("on_busy", on_busy, "defer", "skip"),
        backoff=as_backoff(backoff),
        max_wait=options.optional_seconds("max_wait", max_wait, zero_ok=True),
        ttl=options.optional_seconds("ttl", ttl),
        max_hold=options.optional_seconds("max_hold", max_hold),
        order_timeout=patience if options.flag("ordered", ordered) else None,
    )
    if ordered and (limit != 1 or on_busy != "defer"):
        raise ValueError('ordered=True needs limit=1 and on_busy="defer"')

    def decorate(function: F) -> F:
        rules = _rules_so_far(space, function, "without_overlapping")
        if rules.overlap is not None:
            raise TypeError(
                f"{function.__name__} has without_overlapping twice, and two locks on one job "
                "could deadlock: take the second inside it, with locks.lock()"
            )
        rule = replace(
            unbound,
            scope=None if shared else _scope(space, function),
            key=None if key is None else Key(key, rules.parameters, function.__name__, apart=False),
        )
        return _wrap(function, replace(rules, overlap=rule), rule)

    return decorate


def unique(
    space: LockSpace,
    key: KeySpec | None,
    until: Until,
    unique_for: Duration,
    shared: bool,
    on_duplicate: OnDuplicate,
) -> Callable[[F], F]:
    _check_key("unique", key, shared)
    unbound = Unique(
        key=None,
        until=options.choice("until", until, "finished", "started", "expired"),
        unique_for=options.seconds("unique_for", unique_for),
        shared=shared,
        on_duplicate=options.choice("on_duplicate", on_duplicate, "skip", "raise"),
    )

    def decorate(function: F) -> F:
        rules = _rules_so_far(space, function, "unique")
        if rules.unique is not None:
            raise TypeError(f"{function.__name__} has unique twice, and a job has only one claim")
        name = function.__name__
        rule = replace(
            unbound, key=None if key is None else Key(key, rules.parameters, name, apart=True)
        )
        return _wrap(function, replace(rules, unique=rule), rule)

    return decorate


def _check_key(decorator: str, key: KeySpec | None, shared: bool) -> None:
    if inspect.iscoroutinefunction(key) or hasattr(key, "kiq"):
        raise TypeError(
            f"key must be a string or a plain function. Is @locks.{decorator}() missing its ()?"
        )
    if not (key is None or isinstance(key, str) or callable(key)):
        raise TypeError(f"key must be a string or a function, not {type(key).__name__}")
    if isinstance(key, str):
        encode_key(key)
    if options.flag("shared", shared) and key is None:
        raise ValueError("shared=True needs a key, as that is all that the jobs have in common")


def _rules_so_far(space: LockSpace, function: Callable[..., Any], decorator: str) -> Rules:
    if hasattr(function, "kiq"):
        raise TypeError(f"@locks.{decorator} must go below @broker.task, next to the function")
    if not (callable(function) and hasattr(function, "__qualname__")):
        raise TypeError(f"@locks.{decorator}() takes a function, not {type(function).__name__}")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{function.__name__} is a generator, whose body would run unlocked")
    rules = rules_of(function) or Rules(
        space, Parameters(function), inspect.iscoroutinefunction(function)
    )
    if rules.space is not space:
        raise ValueError(f"the decorators on {function.__name__} must come from the same Locks")
    return rules


def _scope(space: LockSpace, function: Callable[..., Any]) -> str:
    name, path = function_name(function)
    other = _files.setdefault(space, {}).setdefault(name, path)
    if other != path:
        raise ValueError(
            f"the functions in {other} and {path} would share the lock name {name!r}: add "
            "__init__.py to their folders, or give each a key with shared=True"
        )
    return name


def _wrap(function: F, rules: Rules, rule: Rule) -> F:
    name = function.__name__

    def direct(rule: Overlap, args: Any, kwargs: Any) -> DirectCall:
        key = rule.lock_key(rules.parameters.bind(args, kwargs))
        return DirectCall(rules.space, rule, name, key, args, kwargs)

    async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
        body, admission = partial(function, *args, **kwargs), admitted.get()
        if admission is None:
            refuse_bare_worker(wrapper, rule, args)
        elif admission.covers(rule):
            return await admission.run(rule, body)
        return await (direct(rule, args, kwargs).run(body) if isinstance(rule, Overlap) else body())

    def sync_wrapper(*args: Any, **kwargs: Any) -> Any:
        if (text := kwargs.pop(PASS, None)) is not None:
            return run_with_pass(rules, text, partial(wrapper, *args, **kwargs))
        body, admission = partial(function, *args, **kwargs), admitted.get()
        if admission is None:
            refuse_bare_worker(wrapper, rule, args)
        elif admission.covers(rule):
            return admission.run_sync(rule, body)
        return direct(rule, args, kwargs).run_sync(body) if isinstance(rule, Overlap) else body()

    is_async = inspect.iscoroutinefunction(function)
    wrapper = wraps(function)(async_wrapper if is_async else sync_wrapper)
    setattr(wrapper, RULES, rules)
    return cast(F, wrapper)
