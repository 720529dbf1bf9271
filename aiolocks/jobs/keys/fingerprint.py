"""Text that changes when a key spec does, and is the same in every process with its source."""

import re
from datetime import timedelta
from enum import Enum
from functools import partial
from hashlib import blake2b
from numbers import Number
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any
from uuid import UUID

from .limits import TooLarge, check_size
from .values import Unstable, Writer

_SIMPLE = (str, bytes, Number, Enum, UUID, timedelta)


def fingerprint(spec: object) -> str:
    if isinstance(spec, str):
        return spec
    return blake2b(ascii(_describe(spec, ())).encode(), digest_size=16).hexdigest()


def _describe(value: Any, path: tuple[int, ...]) -> Any:
    if id(value) in path:
        return "itself"

    def each(*parts: Any) -> list[Any]:
        return [_describe(part, (*path, id(value))) for part in parts]

    def named(parts: dict[str, Any] | None) -> list[Any]:
        return [(name, each(part)) for name, part in sorted((parts or {}).items())]

    if isinstance(value, CodeType):
        names = value.co_names, value.co_varnames, value.co_freevars
        return value.co_code, value.co_exceptiontable, names, each(*value.co_consts)
    if isinstance(value, FunctionType):
        closure = map(_contents, value.__closure__ or ())
        return each(value.__code__, value.__defaults__, *closure), named(value.__kwdefaults__)
    if isinstance(value, partial):
        return each(value.func, *value.args), named(value.keywords)
    if isinstance(value, MethodType):
        return each(value.__func__), named(_attributes(value.__self__))
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, type) or not callable(value):
        return _constant(value)
    if hasattr(value, "__wrapped__"):
        return each(value.__wrapped__)
    if isinstance(call := type(value).__call__, FunctionType):
        return each(call), named(_attributes(value))
    return getattr(value, "__qualname__", None), _constant(getattr(value, "__self__", value))


def _constant(value: Any) -> Any:
    """Only what cannot change counts: a list or a client differs from process to process."""
    if isinstance(value, type):
        return value.__qualname__
    if isinstance(value, tuple | frozenset):
        parts = [ascii(_constant(part)) for part in value]
        return sorted(parts) if isinstance(value, frozenset) else tuple(parts)
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    if isinstance(value, _SIMPLE):
        try:
            check_size(value)
            return type(value).__name__, Writer(False, False).text(value, type(value))
        except Unstable, TooLarge:
            pass
    return type(value).__qualname__


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # assigned further down
        return None


def _attributes(owner: Any) -> dict[str, Any]:
    slots = [name for kind in type(owner).__mro__ for name in getattr(kind, "__slots__", ())]
    names = [] if isinstance(owner, type) else [*getattr(owner, "__dict__", ()), *slots]
    return {name: getattr(owner, name, None) for name in names if not name.startswith("__")}
