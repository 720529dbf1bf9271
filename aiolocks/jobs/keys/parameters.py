"""Which of a job function's parameters are its arguments, and what a call gives them."""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from ...frameworks import is_injection_marker

_P = inspect.Parameter


class Parameters:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._globals = getattr(inspect.unwrap(function), "__globals__", {})
        self._all = dict(inspect.signature(function).parameters)
        self._hints: dict[str, Any] = {}
        kinds = {name: parameter.kind for name, parameter in self._all.items()}
        self.positional = [name for name in kinds if kinds[name] <= _P.POSITIONAL_OR_KEYWORD]
        self._rest = next((name for name in kinds if kinds[name] is _P.VAR_POSITIONAL), None)
        self._extra = next((name for name in kinds if kinds[name] is _P.VAR_KEYWORD), None)
        self.arguments = [name for name in kinds if not self._is_injected(name)]
        defaults = {name: self._all[name].default for name in self.arguments}
        self._defaults = {name: value for name, value in defaults.items() if value is not _P.empty}

    def hint(self, name: str) -> Any:
        """The declared type, or None. Each is resolved alone, and once it can be."""
        if name not in self._hints:
            annotation = self._all[name].annotation if name in self._all else _P.empty
            holder = SimpleNamespace(__annotations__={name: annotation})
            try:
                hint = typing.get_type_hints(holder, self._globals, include_extras=True)[name]
            except NameError:
                return None
            self._hints[name] = None if hint is _P.empty or hint is Any else hint
        return self._hints[name]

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
