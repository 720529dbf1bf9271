"""What annotations and record classes declare, read without importing their packages."""

import dataclasses
import sys
import typing
from annotationlib import Format, get_annotations
from collections import abc
from functools import lru_cache
from itertools import repeat
from typing import Annotated, Any, NotRequired, Required, Union, get_args, get_origin


def bare(hint: Any) -> Any:
    """The type under Annotated, NewType, an alias and Optional. None if it says nothing."""
    if type(hint) is type or hint is None:
        return hint
    if hint is Any or isinstance(hint, typing.TypeVar):
        return None
    if get_origin(hint) in (Annotated, Required, NotRequired):
        return bare(get_args(hint)[0])
    if len(kinds := choices(hint)) == 1:
        return bare(kinds[0])
    if type(hint).__name__ == "TypeAliasType":  # typing_extensions has its own
        return bare(hint.__value__)
    return bare(hint.__supertype__) if hasattr(hint, "__supertype__") else hint


def choices(hint: Any) -> list[Any]:
    """The members of a union, other than None. Empty for other hints."""
    if get_origin(hint) is not Union:
        return []
    return [kind for kind in get_args(hint) if kind is not type(None)]


def class_of(hint: Any) -> Any:
    return get_origin(hint) or hint


def item_hints(hint: Any, count: int) -> abc.Iterable[Any]:
    """The bare hint of each item of a sequence or set."""
    inner = get_args(hint)
    if class_of(hint) is tuple and ... not in inner:
        return map(bare, inner) if len(inner) == count else repeat(None, count)
    return repeat(bare(inner[0]) if inner and not choices(hint) else None, count)


def entry_hints(hint: Any) -> tuple[Any, dict[str, Any], Any]:
    """For a mapping: the hint of its keys, of the values that it names, and of other values."""
    if (fields := field_hints(class_of(hint))) is not None:
        return None, fields, None
    key, value = (None, None) if choices(hint) else (*get_args(hint), None, None)[:2]
    return bare(key), {}, bare(value)


def field_hints(model: Any) -> dict[str, Any] | None:
    """The bare hints of a record class's fields, and None for other types."""
    return _field_hints(model) if isinstance(model, type) else None


@lru_cache(maxsize=1024)
def _field_hints(model: Any) -> dict[str, Any] | None:
    if hasattr(model, "model_fields"):
        return {name: bare(field.annotation) for name, field in model.model_fields.items()}
    if dataclasses.is_dataclass(model):
        names = [field.name for field in dataclasses.fields(model)]
    elif hasattr(model, "__attrs_attrs__"):
        names = [field.name for field in model.__attrs_attrs__]
    elif hasattr(model, "__struct_fields__"):
        names = model.__struct_fields__
    elif issubclass(model, tuple) and hasattr(model, "_fields"):
        names = model._fields
    elif issubclass(model, dict) and hasattr(model, "__total__"):
        names = list(get_annotations(model, format=Format.FORWARDREF))
    else:
        return None
    return {name: bare(_field_hint(model, name)) for name in names}


def _field_hint(model: type, name: str) -> Any:
    """Resolved alone, so that a name imported only for type checkers spoils no other field."""
    for owner in model.__mro__:
        if name in (annotations := get_annotations(owner, format=Format.FORWARDREF)):
            only = {"__annotations__": {name: annotations[name]}, "__module__": owner.__module__}
            try:
                holder = type("Holder", (), only)
                scope = vars(sys.modules[owner.__module__]) | {model.__name__: model}
                return typing.get_type_hints(holder, localns=scope)[name]
            except NameError, KeyError, AttributeError, TypeError, SyntaxError:
                return None
    return None


@lru_cache(maxsize=1024)
def field_defaults(model: Any) -> tuple[Any, ...]:
    """The objects that a record's fields hold when they are not given."""
    if hasattr(model, "model_fields"):
        fields = model.model_fields.values()
    elif dataclasses.is_dataclass(model):
        fields = dataclasses.fields(model)
    elif hasattr(model, "__attrs_attrs__"):
        fields = model.__attrs_attrs__
    elif hasattr(model, "__struct_defaults__"):
        return tuple(model.__struct_defaults__)
    else:
        return tuple(getattr(model, "_field_defaults", {}).values())
    return tuple(field.default for field in fields)


def fields_of(record: Any) -> dict[str, Any] | None:
    """The field values of a record, and None for other values."""
    if (hints := field_hints(type(record))) is None:
        return None
    values = {name: getattr(record, name, None) for name in hints}
    return values | (getattr(record, "__pydantic_extra__", None) or {})


def private_of(record: Any) -> dict[str, Any]:
    return getattr(record, "__pydantic_private__", None) or {}
