"""Arguments as stable text: the same before and after a trip through any serializer."""

import dataclasses
import json
import types
import typing
from collections import abc
from datetime import UTC, date, datetime, time
from decimal import Decimal
from enum import Enum
from functools import cache
from typing import Annotated, Any, Union, get_args, get_origin
from uuid import UUID

# Modules whose values say all that they are in their str().
_FAITHFUL = (
    *("uuid", "datetime", "decimal", "fractions", "pathlib", "ipaddress", "zoneinfo"),
    *("pydantic.networks", "pydantic_core", "yarl", "bson", "ulid", "uuid_utils", "asyncpg"),
)


class Unstable(Exception):
    """The value would not have the same text in another process."""


class Fields(dict[Any, Any]):
    """A dict that may be a model in transit, so its items are attributes too."""

    def __getattribute__(self, name: str) -> Any:
        if dict.__contains__(self, name):
            return self[name]
        return super().__getattribute__(name)


def bare(hint: Any) -> Any:
    """The type under Annotated, NewType and Optional."""
    if get_origin(hint) is Annotated:
        return bare(get_args(hint)[0])
    if get_origin(hint) in (Union, types.UnionType):
        kinds = [kind for kind in get_args(hint) if kind is not type(None)]
        return bare(kinds[0]) if len(kinds) == 1 else hint
    return bare(hint.__supertype__) if hasattr(hint, "__supertype__") else hint


@cache
def field_hints(model: type) -> dict[str, Any] | None:
    """The fields of a pydantic model, a dataclass or a TypedDict, and None for other types."""
    if hasattr(model, "model_fields"):
        return {name: field.annotation for name, field in model.model_fields.items()}
    if not (dataclasses.is_dataclass(model) or typing.is_typeddict(model)):
        return None
    try:
        return typing.get_type_hints(model)
    except NameError:
        return dict(model.__annotations__)


def revive(value: Any, hint: Any) -> Any:
    """The value as the type that its parameter declares, where it can be read as one."""
    if value is None or (type(value) is hint and hint is not dict):
        return value
    try:
        return _convert(value, bare(hint))
    except (ValueError, TypeError, ArithmeticError):
        return _convert(value, None)


def _convert(value: Any, hint: Any) -> Any:
    kind, inner = get_origin(hint) or hint, get_args(hint)
    if isinstance(value, abc.Mapping):
        return _convert_mapping(value, kind, inner)
    if type(value) in (list, tuple, set, frozenset):
        hints = inner if kind is tuple and len(inner) == len(value) and ... not in inner else ()
        each = hints or [inner[0] if inner else None] * len(value)
        items = [revive(item, item_hint) for item, item_hint in zip(value, each, strict=True)]
        unordered = kind in (set, frozenset, abc.Set) or isinstance(value, abc.Set)
        return (
            frozenset(items)
            if unordered
            else tuple(items)
            if tuple in (kind, type(value))
            else items
        )
    if not isinstance(kind, type) or not isinstance(value, str | int | float):
        return value
    if issubclass(kind, Enum):
        return kind(value)
    if kind in (datetime, date, time):
        return kind.fromisoformat(value) if isinstance(value, str) else value
    if kind is float or (kind is int and (isinstance(value, str) or value == int(value))):
        return kind(value)
    return kind(str(value)) if kind in (UUID, Decimal) else value


def _convert_mapping(value: abc.Mapping[Any, Any], kind: Any, inner: tuple[Any, ...]) -> Any:
    if hasattr(kind, "model_validate"):
        return kind.model_validate(value)
    hints = (field_hints(kind) if isinstance(kind, type) else None) or {}
    other = inner[1] if len(inner) == 2 else None
    items = {name: revive(item, hints.get(name, other)) for name, item in value.items()}
    return (
        kind(**items)
        if isinstance(kind, type) and dataclasses.is_dataclass(kind)
        else Fields(items)
    )


def plain(value: Any, typed: bool) -> Any:
    """The value in JSON's types. Where the type is declared, equal values are made alike too;
    elsewhere the other side may see only the serialized text, so that is what is kept."""
    if isinstance(value, Enum):
        return plain(value.value, typed)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, datetime):
        moment = value.astimezone(UTC) if typed and value.tzinfo else value
        return moment.isoformat().replace("+00:00", "Z")
    if isinstance(value, Decimal) and typed:
        whole, _, fraction = f"{value:f}".partition(".")
        return f"{whole}.{fraction}".rstrip("0").rstrip(".")
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="backslashreplace")
    if isinstance(value, abc.Mapping):
        items = dict.items(value) if isinstance(value, dict) else value.items()
        return {text(name, typed): plain(item, typed) for name, item in items}
    if isinstance(value, abc.Set):
        return sorted((plain(item, typed) for item in value), key=to_json)
    if isinstance(value, list | tuple):
        return [plain(item, typed) for item in value]
    if hasattr(value, "model_dump"):
        return plain(value.model_dump(), typed)
    if dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value))
        return {name: plain(getattr(value, name), typed) for name in names}
    # A str() may be a display name or a row of stars, and then two values would be one key.
    if not any(kind.__module__.startswith(_FAITHFUL) for kind in type(value).__mro__):
        raise Unstable(type(value).__name__)
    return str(value)


def text(value: Any, typed: bool) -> str:
    if type(value) is str or type(value) is int:
        return str(value)
    value = plain(value, typed)
    return to_json(value) if isinstance(value, dict | list) else str(value)


to_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode
