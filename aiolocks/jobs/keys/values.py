"""Arguments as stable text, marked with their class wherever the annotation does not tell it."""

import json
import numbers
import re
from collections import abc, deque
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from typing import Any, Literal

from .hints import (
    choices,
    class_of,
    entry_hints,
    field_defaults,
    field_hints,
    fields_of,
    item_hints,
    private_of,
)
from .limits import check_number, check_size
from .revival import choose

# Packages whose values say all that they are in their str().
_FAITHFUL = (
    *("uuid.", "datetime.", "decimal.", "fractions.", "pathlib.", "ipaddress.", "zoneinfo."),
    *("pydantic.networks.", "pydantic_core.", "yarl.", "bson.", "ulid.", "uuid_utils.", "asyncpg."),
)
# Starts every JSON key that is not one of the value's own strings.
_MARK = "\0"
ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+>")
DEFAULT = {f"{_MARK}<default>": None}

to_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode


class Unstable(Exception):
    """The value would not have the same text in another process."""


@dataclass(slots=True)
class Writer:
    typed: bool  # the argument is annotated, so equal values are made alike
    keeps_classes: bool  # records, enums and sets are marked even where nothing is declared
    defaults: tuple[Any, ...] = ()  # objects that nobody sent, which need no text of their own

    def text(self, value: Any, hint: Any) -> str:
        value = self.plain(value, hint)
        return to_json(value) if isinstance(value, dict | list) else str(value)

    def plain(self, value: Any, hint: Any) -> Any:
        """The value in JSON's types, given its bare hint."""
        if value is None or type(value) in (str, int, float, bool):
            return value
        try:
            if kinds := choices(hint):
                return self._member(value, kinds)
            body = self._body(value, hint)
        except Unstable:
            if any(value is default for default in self.defaults):
                return DEFAULT
            raise
        return _marked(value, body) if self._needs_mark(value, class_of(hint)) else body

    def _member(self, value: Any, kinds: list[Any]) -> Any:
        """In a union, a value is marked if its text would be read as another member."""
        hint = choose(value, kinds)
        body = self._body(value, hint)
        flattened = _has_own_class(value) or isinstance(value, bytes | bytearray | abc.Set)
        if not flattened:
            return body
        read_as = choose(body, kinds)
        if hint is not None and (read_as == hint or (read_as in (str, int) and value == body)):
            return body
        return _marked(value, body)

    def _needs_mark(self, value: Any, kind: Any) -> bool:
        if kind is type(value) or kind is Literal:
            return False
        if isinstance(value, bytes | bytearray):
            return kind not in (bytes, bytearray)
        if kind is None or kind is object:
            distinct = _has_own_class(value) or isinstance(value, abc.Set)
            return distinct and (self.keeps_classes or kind is object)
        # A serializer makes an enum in a str parameter, or a record in a dict one, just that.
        return _has_own_class(value) and kind not in (str, int, float, dict, tuple, abc.Mapping)

    def _body(self, value: Any, hint: Any) -> Any:
        if isinstance(value, Enum):
            return self.plain(value.value, type(value.value))
        if isinstance(value, str | int | float):
            return value
        if isinstance(value, datetime):
            moment = value.astimezone(UTC) if self.typed and value.tzinfo else value
            return moment.isoformat().replace("+00:00", "Z")
        if isinstance(value, Decimal) and self.typed:
            check_number(value)
            whole, _, fraction = f"{value:f}".partition(".")
            return f"{whole}.{fraction}".rstrip("0").rstrip(".")
        if isinstance(value, bytes | bytearray):
            if b"\\x" in value:  # would read like an escaped byte
                return _marked(value, value.hex())
            return value.decode(errors="backslashreplace")
        if isinstance(value, abc.Mapping):
            return self._mapping(value, hint)
        if (fields := fields_of(value)) is not None:
            return self._record(value, fields)
        if isinstance(value, list | tuple | deque | abc.Set):
            items = list(map(self.plain, value, item_hints(hint, len(value)), strict=True))
            return sorted(items, key=to_json) if isinstance(value, abc.Set) else items
        return _scalar(value)

    def _mapping(self, value: abc.Mapping[Any, Any], hint: Any) -> dict[str, Any]:
        key_hint, hints, other = entry_hints(hint)
        items = dict.items(value) if isinstance(value, dict) else value.items()
        written = {
            self._name(name, key_hint): self.plain(item, hints.get(name, other))
            for name, item in items
        }
        if len(written) == len(items):
            return written
        # Two keys have one text, such as a UUID and its str().
        return _marked(value, self.plain(sorted(items, key=lambda item: repr(item[0])), None))

    def _name(self, name: Any, hint: Any) -> str:
        written = self.plain(name, hint)
        if isinstance(written, str):
            if not written.startswith(_MARK):
                return written
        elif class_of(hint) in (type(name), Literal):
            return self.text(name, hint)
        return _MARK + to_json(written)

    def _record(self, record: Any, fields: dict[str, Any]) -> Any:
        kind: Any = type(record)
        inner = replace(self, defaults=field_defaults(kind))
        if (dump := _custom_dump(record)) is not None:
            return replace(inner, keeps_classes=False).plain(dump, kind)
        body: Any = inner._mapping(fields, kind)
        if getattr(kind, "__pydantic_root_model__", False):
            body = body["root"]
        elif isinstance(record, tuple):
            body = list(body.values())
        private = inner._private(record, fields)
        return {f"{_MARK}<private>": [body, private]} if private else body

    def _private(self, record: Any, fields: dict[str, Any]) -> dict[str, Any]:
        """The private data that was set on a model, beyond what its fields lead to."""
        if not (private := private_of(record)):
            return {}
        fresh, again = (private_of(record.model_construct(**fields)) for _ in range(2))
        written = {}
        for name, value in private.items():
            try:
                check_size(value)
                plain = _PrivateWriter(True, True).plain(value, None)
            except Unstable:  # a client or a lock
                continue
            # One that differs in each new model, such as a timestamp, tells nothing.
            if fresh.get(name) == again.get(name) != value:
                written[name] = plain
        return written


class _PrivateWriter(Writer):
    """Goes into no further private attributes, which may lead back to the model."""

    def _record(self, record: Any, fields: dict[str, Any]) -> Any:
        return self._mapping(fields, type(record))


def _has_own_class(value: Any) -> bool:
    return isinstance(value, Enum) or field_hints(type(value)) is not None


def _marked(value: Any, body: Any) -> dict[str, Any]:
    kind = type(value)
    return {f"{_MARK}<{kind.__module__}.{kind.__qualname__}>": body}


def _scalar(value: Any) -> Any:
    if isinstance(value, numbers.Integral):
        return int(value)
    # A str() may be a display name or a row of stars, and then two values would be one key.
    if any(f"{kind.__module__}.".startswith(_FAITHFUL) for kind in type(value).__mro__):
        if isinstance(value, numbers.Rational):
            check_number(max(abs(int(value.numerator)), int(value.denominator)))
        if not ADDRESS.search(text := str(value)):
            return text
    elif isinstance(value, numbers.Real) and float(value) == value:
        return float(value)
    elif isinstance(value, numbers.Complex) and complex(value) == value:
        return str(complex(value)).strip("()")
    raise Unstable(type(value).__name__)


def _custom_dump(record: Any) -> Any:
    """What a pydantic model with serializers of its own dumps, if that loses nothing."""
    if not _dumps_its_own_way(type(record)):  # type: ignore[arg-type]
        return None
    try:
        dump = record.model_dump()
        return dump if record.model_validate(dump) == record else None
    except ValueError, TypeError:
        return None


@lru_cache(maxsize=1024)
def _dumps_its_own_way(kind: Any) -> bool:
    if not hasattr(kind, "model_dump"):
        return False
    own = kind.__pydantic_decorators__
    return bool(
        own.field_serializers
        or own.model_serializers
        or own.computed_fields
        or kind.model_config.get("serialize_by_alias")
        or any(f.exclude or "Serializer" in repr(f) for f in kind.model_fields.values())
    )
