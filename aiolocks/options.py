"""Checks for the options that users write. Each error names its option."""

import reprlib
from collections.abc import Iterable
from datetime import timedelta
from numbers import Integral

from .store.layout import LONGEST, MAX_KEYS, MAX_LIMIT

Duration = float | timedelta


def seconds(name: str, value: Duration, *, zero_ok: bool = False) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    elif isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be seconds or a timedelta, not {value!r}")
    if not (0 < value <= LONGEST or (zero_ok and value == 0)):
        least = "zero or more" if zero_ok else "more than zero"
        raise ValueError(f"{name} must be {least}, and at most 100 years: got {value!r}")
    return float(value)


def optional_seconds(name: str, value: Duration | None, *, zero_ok: bool = False) -> float | None:
    return None if value is None else seconds(name, value, zero_ok=zero_ok)


def count(name: str, value: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise TypeError(f"{name} must be an int, not {reprlib.repr(value)}")
    if not 1 <= (number := int(value)) <= most:
        raise ValueError(f"{name} must be from 1 to {most}: got {reprlib.repr(number)}")
    return number


def holder_limit(name: str, value: int) -> int:
    return count(name, value, MAX_LIMIT)


def keys[T](name: str, values: Iterable[T]) -> list[T]:
    """Each once, in their order."""
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list of keys, not {type(values).__name__}")
    found: dict[T, None] = {}
    for value in values:
        found[value] = None
        if len(found) > MAX_KEYS:
            raise ValueError(f"{name} must not be more than {MAX_KEYS}")
    if not found:
        raise ValueError(f"{name} must not be empty")
    return list(found)


def flag(name: str, value: bool) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def choice[T](name: str, value: T, *allowed: str) -> T:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}: got {value!r}")
    return value
