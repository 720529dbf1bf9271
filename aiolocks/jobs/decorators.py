"""Putting a rule on a function."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, cast

from .. import frameworks
from ..leases.space import LockSpace
from .admission import admitted
from .declaration import ATTRIBUTE, Declaration, declaration_of
from .direct import DirectCall
from .keys import Parameters
from .pools import PASS, run_with_pass
from .rule import Rule


def decorator[F: Callable[..., Any]](space: LockSpace, rule: Rule) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        _check(rule.decorator, function)
        inner = declaration_of(function)
        if inner is not None and inner.space is not space:
            raise ValueError(f"the decorators on {function.__name__} must come from the same Locks")
        parameters = inner.parameters if inner else Parameters(function)
        is_async = inner.is_async if inner else inspect.iscoroutinefunction(function)
        rules = (rule.for_function(function.__name__, parameters, inner.rules if inner else ()),)
        if inner is not None and inner.wrapper is function:  # ours, so one wrapper does for both
            declaration = Declaration(
                space, inner.function, parameters, is_async, inner.own_rules + rules, inner.inner
            )
        else:
            declaration = Declaration(space, function, parameters, is_async, rules, inner)
        return cast(F, _wrap(declaration))

    return decorate


def _check(name: str, function: Callable[..., Any]) -> None:
    if frameworks.is_registered_task(function):
        raise TypeError(f"@locks.{name} must go below @broker.task, next to the function")
    if not (callable(function) and hasattr(function, "__qualname__")):
        raise TypeError(f"@locks.{name}() takes a function, not {type(function).__name__}")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{function.__name__} is a generator, whose body would run unlocked")


def _wrap(declaration: Declaration) -> Callable[..., Any]:
    function, guards_body = declaration.function, declaration.guards_body

    def is_in(target: object) -> bool:
        outer = declaration_of(target)
        return outer is not None and declaration in outer.layers

    async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
        body, admission = partial(function, *args, **kwargs), admitted.get()
        if admission is None:
            frameworks.refuse_bare_worker(wrapper, is_in, args)
        elif admission.covers(declaration):
            return await admission.run(declaration, guards_body, body)
        return await DirectCall(declaration, args, kwargs).run(body)

    def sync_wrapper(*args: Any, **kwargs: Any) -> Any:
        if (text := kwargs.pop(PASS, None)) is not None:
            return run_with_pass(declaration, text, partial(wrapper, *args, **kwargs))
        body, admission = partial(function, *args, **kwargs), admitted.get()
        if admission is None:
            frameworks.refuse_bare_worker(wrapper, is_in, args)
        elif admission.covers(declaration):
            return admission.run_sync(declaration, guards_body, body)
        return DirectCall(declaration, args, kwargs).run_sync(body)

    is_async = inspect.iscoroutinefunction(function)
    declaration.wrapper = wrapper = wraps(function)(async_wrapper if is_async else sync_wrapper)
    setattr(wrapper, ATTRIBUTE, declaration)
    return wrapper
