"""Refusing values whose text would take too long, or too much memory, to write."""

from collections import abc, deque
from decimal import Decimal
from typing import Any

from .hints import fields_of

MAX_VALUES = 1_000_000
MAX_CHARACTERS = 100_000_000
MAX_DEPTH = 100
MAX_DIGITS = 4300  # Python's own limit for writing an int
_TOO_MANY_DIGITS = 10**MAX_DIGITS


class TooLarge(Exception):
    """The text says how, and follows "it"."""


def check_number(number: int | Decimal) -> None:
    if isinstance(number, Decimal):
        fits = abs(number.adjusted()) < MAX_DIGITS
    else:
        fits = abs(number) < _TOO_MANY_DIGITS
    if not fits:
        raise TooLarge(f"has a number of more than {MAX_DIGITS} digits")


def check_size(value: Any) -> None:
    _measure(value, 0, {})


def _measure(value: Any, depth: int, seen: dict[int, Any]) -> tuple[int, int, int]:
    """Its values, characters and levels once written out. A repeated part is visited once."""
    if isinstance(value, str | bytes | bytearray):
        return 1, len(value), 0
    if isinstance(value, int | Decimal):
        check_number(value)
        return 1, 0, 0
    if id(value) in seen:
        size: tuple[int, int, int] | None = seen[id(value)][1]
        if size is None:
            raise TooLarge("contains itself")
        return size
    if (parts := _parts(value)) is None:
        return 1, 0, 0
    seen[id(value)] = value, None  # kept alive, so that its id is not used again
    values, characters, levels = 1, 0, 1
    for part in parts:
        size = _measure(part, depth + 1, seen) if depth < MAX_DEPTH else (0, 0, 1)
        values, characters = values + size[0], characters + size[1]
        levels = max(levels, size[2] + 1)
        if depth + levels > MAX_DEPTH:
            raise TooLarge(f"is nested more than {MAX_DEPTH} deep")
        if values > MAX_VALUES:
            raise TooLarge(f"holds more than {MAX_VALUES:,} values")
        if characters > MAX_CHARACTERS:
            raise TooLarge(f"holds more than {MAX_CHARACTERS:,} characters")
    seen[id(value)] = value, (values, characters, levels)
    return values, characters, levels


def _parts(value: Any) -> abc.Iterable[Any] | None:
    if isinstance(value, abc.Mapping):
        items = dict.items(value) if isinstance(value, dict) else value.items()
        return (part for item in items for part in item)
    if isinstance(value, list | tuple | deque | abc.Set):
        return value
    fields = fields_of(value)
    return None if fields is None else fields.values()
