"""A value that a serializer has flattened, as the type that its parameter declares."""

import re
from collections import abc, deque
from datetime import date, datetime, time, timedelta
from decimal import Decimal, InvalidOperation
from enum import Enum, EnumType
from fractions import Fraction
from typing import Any, Literal, get_args, get_origin
from uuid import UUID

from .hints import bare, choices, class_of, entry_hints, field_hints, item_hints
from .limits import check_number

_MISFIT = (ValueError, TypeError, ArithmeticError)
_NUMBER = r"(\d+(?:\.\d+)?)"
_DURATION = re.compile(
    rf"(-?)P(?:(\d+)Y)?(?:(\d+)W)?(?:(\d+)D)?(?:T(?:(\d+)H)?(?:(\d+)M)?(?:{_NUMBER}S)?)?"
)
_DURATION_UNITS = (365 * 86400, 7 * 86400, 86400, 3600, 60, 1)
_SEQUENCES = (list, tuple, set, frozenset, deque)


class Fields(dict[Any, Any]):
    """A dict that may be a model in transit, so its items are attributes too."""

    def __getattribute__(self, name: str) -> Any:
        if dict.__contains__(self, name):
            return self[name]
        return super().__getattribute__(name)


def revive(value: Any, hint: Any) -> Any:
    """The value as its bare hint's type, where it can be read as one."""
    if value is None or (type(value) is hint and hint in (str, int)):
        return value
    if kinds := choices(hint):
        return revive(value, choose(value, kinds))
    try:
        if isinstance(value, abc.Mapping):
            return _from_mapping(value, hint)
        if type(value) in _SEQUENCES:
            return _from_sequence(value, hint)
        return _from_scalar(value, class_of(hint))
    except _MISFIT:
        return value


def choose(value: Any, kinds: list[Any]) -> Any:
    """The member of a union that a value has, or else the best that it can be read as."""
    kinds = [bare(kind) for kind in kinds]
    own = dict if type(value) is Fields else type(value)
    if same := [kind for kind in kinds if class_of(kind) is own]:
        return same[0] if len(same) == 1 else own  # as in list[int] | list[str]
    fitting = [kind for kind in kinds if _fits(value, kind)]
    return min(fitting, key=lambda kind: _mismatch(value, class_of(kind)), default=None)


def _mismatch(value: Any, kind: Any) -> tuple[int, int]:
    """How many of a dict's items a record would ignore, and how many of its fields are missing."""
    if not isinstance(value, abc.Mapping) or (fields := field_hints(kind)) is None:
        return 0, 0
    names = _own_fields(value, kind).keys()
    return len(names - fields.keys()), len(fields.keys() - names)


def _fits(value: Any, hint: Any) -> bool:
    kind, fields = class_of(hint), field_hints(class_of(hint))
    if kind is Literal:
        return any(value == (e.value if isinstance(e, Enum) else e) for e in get_args(hint))
    if not isinstance(kind, type):
        return False
    try:
        if isinstance(value, abc.Mapping):
            if fields is None:
                return issubclass(kind, abc.Mapping)
            if hasattr(kind, "model_validate"):
                _validate(value, kind)
                return True
            items = _own_fields(value, kind)
            literals = [name for name in items if get_origin(fields.get(name)) is Literal]
            return items.keys() <= fields.keys() and all(
                _fits(items[name], fields[name]) for name in literals
            )
        if type(value) in _SEQUENCES:
            return issubclass(kind, abc.Collection) and not issubclass(
                kind, str | bytes | abc.Mapping
            )
        return type(_from_scalar(value, kind)) is kind
    except _MISFIT:
        return False


def _from_mapping(value: abc.Mapping[Any, Any], hint: Any) -> Any:
    kind = class_of(hint)
    if hasattr(kind, "model_validate"):
        try:
            return _validate(value, kind)
        except _MISFIT:
            pass  # as when it was dumped by name and wants aliases: its fields still have types
    key_hint, hints, other = entry_hints(hint)
    given = _own_fields(value, kind)
    items = Fields(
        (revive(name, key_hint), revive(item, hints.get(name, other)))
        for name, item in given.items()
    )
    if len(items) < len(given):  # two keys were read as one
        return value
    if not hints or issubclass(kind, dict) or hasattr(kind, "model_validate"):
        return items
    names = {each.name: each.alias for each in getattr(kind, "__attrs_attrs__", ())}
    try:
        return kind(**{names.get(name, name): item for name, item in dict.items(items)})
    except _MISFIT:
        return items


def _validate(value: abc.Mapping[Any, Any], model: Any) -> Any:
    for name, hint in (field_hints(model) or {}).items():
        if name in value and isinstance(value[name], str):
            revive(value[name], hint)  # refuses a huge number before pydantic expands it
    return model.model_validate(value)


def _own_fields(value: abc.Mapping[Any, Any], kind: Any) -> dict[Any, Any]:
    """The items, without the renaming and the tag that a msgspec Struct is sent with."""
    items = dict(dict.items(value) if isinstance(value, dict) else value.items())
    if not hasattr(kind, "__struct_fields__"):
        return items
    config = kind.__struct_config__
    if config.tag_field in items and items[config.tag_field] == config.tag:
        del items[config.tag_field]
    names = dict(zip(kind.__struct_encode_fields__, kind.__struct_fields__, strict=True))
    return {names.get(name, name): item for name, item in items.items()}


def _from_sequence(value: Any, hint: Any) -> Any:
    kind = class_of(hint)
    if hasattr(kind, "model_validate"):
        return kind.model_validate(value)
    if (fields := field_hints(kind)) and (
        issubclass(kind, tuple) or hasattr(kind, "__struct_fields__")
    ):
        return _from_mapping(dict(zip(list(fields)[: len(value)], value, strict=True)), hint)
    items = list(map(revive, value, item_hints(hint, len(value)), strict=True))
    if kind in (set, frozenset, abc.Set, abc.MutableSet) or isinstance(value, abc.Set):
        return frozenset(items)
    return tuple(items) if tuple in (kind, type(value)) else items


def _from_scalar(value: Any, kind: Any) -> Any:
    if not isinstance(value, str | int | float):
        return value
    if isinstance(kind, EnumType):
        return value if isinstance(value, Enum) else kind(value)
    if kind in (datetime, date, time):
        return kind.fromisoformat(value) if isinstance(value, str) else value
    if kind is timedelta:
        return _duration(value) if isinstance(value, str) else timedelta(seconds=value)
    if kind in (int, float, complex):
        number = kind(value)
        return number if isinstance(value, str) or number == value else value
    if kind in (Decimal, Fraction):
        try:
            check_number(Decimal(str(value)))
        except InvalidOperation:
            if "/" not in str(value):
                raise
        return kind(str(value))
    if isinstance(value, str) and kind in (bytes, bytearray):
        return kind(value.encode())
    if kind is UUID:
        return UUID(str(value))
    if getattr(kind, "__module__", "").partition(".")[0] in ("pathlib", "ipaddress"):
        return kind(value)
    return kind.model_validate(value) if hasattr(kind, "model_validate") else value


def _duration(text: str) -> timedelta:
    if (match := _DURATION.fullmatch(text)) is None:
        raise ValueError("not an ISO 8601 duration")
    sign, *amounts = match.groups("0")
    parts = zip(amounts, _DURATION_UNITS, strict=True)
    length = sum((timedelta(seconds=float(amount) * unit) for amount, unit in parts), timedelta())
    return -length if sign else length
