"""Which of a job function's parameters are its arguments, and what a call gives them."""

import inspect
import typing
from annotationlib import Format
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from ...frameworks import is_injection_marker
from .hints import bare

_P = inspect.Parameter


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """An annotation may name what is defined later, or only for type checkers."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters


class Parameters:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._globals = _globals_of(function)
        self._all = dict(parameters_of(function))
        self._hints: dict[str, Any] = {}
        self._shapes: dict[str, Any] = {}
        kinds = {name: parameter.kind for name, parameter in self._all.items()}
        self.positional = [name for name in kinds if kinds[name] <= _P.POSITIONAL_OR_KEYWORD]
        self._rest = next((name for name in kinds if kinds[name] is _P.VAR_POSITIONAL), None)
        self._extra = next((name for name in kinds if kinds[name] is _P.VAR_KEYWORD), None)
        self.arguments = [name for name in kinds if not self._is_injected(name)]
        defaults = {name: self._all[name].default for name in self.arguments}
        self._defaults = {name: value for name, value in defaults.items() if value is not _P.empty}
        self.defaults = tuple(self._defaults.values())

    def hint(self, name: str) -> Any:
        """The declared type, or None. Each is resolved alone, and once it can be."""
        if name not in self._hints:
            annotation = self._all[name].annotation if name in self._all else _P.empty
            holder = SimpleNamespace(__annotations__={name: annotation})
            try:
                hint = typing.get_type_hints(holder, self._globals, include_extras=True)[name]
            except NameError, AttributeError, TypeError, SyntaxError:
                return None
            self._hints[name] = None if hint is _P.empty or hint is Any else hint
        return self._hints[name]

    def shape(self, name: str) -> Any:
        """The bare type of what `bind` gives for this name, or None."""
        if name not in self._shapes:
            hint = self.hint(name)
            if name not in self._hints:
                return None
            if hint is not None and name in (self._rest, self._extra):
                hint = tuple[hint, ...] if name == self._rest else dict[str, hint]  # type: ignore[valid-type]
            self._shapes[name] = bare(hint)
        return self._shapes[name]

    def is_default(self, name: str, value: Any) -> bool:
        return self._defaults.get(name, _P.empty) is value

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        values = self._defaults.copy()
        values.update(zip(self.positional, args, strict=False))
        if self._rest:
            values[self._rest] = args[len(self.positional) :]
        if self._extra:
            named = self._all.keys() - {self._rest, self._extra}
            values.update({name: kwargs[name] for name in kwargs if name in named})
            values[self._extra] = {name: kwargs[name] for name in kwargs if name not in named}
        else:
            values.update(kwargs)
        return values

    def _is_injected(self, name: str) -> bool:
        markers = (self._all[name].default, *getattr(self.hint(name), "__metadata__", ()))
        return any(map(is_injection_marker, markers))


def _globals_of(function: Any) -> dict[str, Any]:
    """Where the names in its annotations are defined."""
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return _globals_of(function.func)
    owner = function if inspect.isroutine(function) else inspect.unwrap(type(function).__call__)
    return getattr(owner, "__globals__", {})
