"""Checks for the options that users write. Each error names its option."""

from datetime import timedelta
from typing import TypeVar

from .store.layout import LONGEST, MAX_LIMIT

Duration = float | timedelta

T = TypeVar("T")


def seconds(name: str, value: Duration, *, zero_ok: bool = False) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    elif isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be seconds or a timedelta, not {value!r}")
    if not (0 < value <= LONGEST or (zero_ok and value == 0)):
        least = "zero or more" if zero_ok else "more than zero"
        raise ValueError(f"{name} must be {least}, and at most 100 years: got {value!r}")
    return float(value)


def optional_seconds(name: str, value: Duration | None, *, zero_ok: bool = False) -> float | None:
    return None if value is None else seconds(name, value, zero_ok=zero_ok)


def holder_limit(value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"limit must be an int, not {value!r}")
    if not 1 <= value <= MAX_LIMIT:
        raise ValueError(f"limit must be from 1 to {MAX_LIMIT}: got {value}")
    return value


def flag(name: str, value: bool) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def choice(name: str, value: T, *allowed: str) -> T:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}: got {value!r}")
    return value
