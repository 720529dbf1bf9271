"""One key of a job: a constant, a template or a function, checked and rendered."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Set
from hashlib import blake2b
from itertools import count
from string import Formatter
from typing import Any

from ...frameworks import CONTEXT_PARAMETER
from .fingerprint import fingerprint
from .hints import class_of, field_hints
from .limits import TooLarge, check_size
from .parameters import Parameters, parameters_of
from .revival import revive
from .values import ADDRESS, DEFAULT, Unstable, Writer, to_json

KeySpec = str | Callable[..., object]

_formatter = Formatter()
_SMALL = 2**256


class Key:
    """A checked key spec. With `apart`, different field values never give the same text."""

    def __init__(self, spec: KeySpec, parameters: Parameters, job: str, apart: bool) -> None:
        self._parameters = parameters
        self._job = job
        self._apart = apart
        self._path_hints: dict[str, Any] = {}
        self._function = spec if callable(spec) else None
        self._pieces: list[tuple[str, str | None, str, str]] = []
        self._escapes: dict[int, str] = {}
        if callable(spec):
            self.names = _wanted_by("key", spec, parameters)
        elif spec in parameters.arguments and spec != CONTEXT_PARAMETER:
            raise ValueError(
                f"the key of {job} is the constant {spec!r}, which is also one of its arguments, "
                f"so every call would share it: write '{{{spec}}}' to use the argument's value"
            )
        else:
            self.names = self._parse(spec, apart)
        self.fingerprint = fingerprint(spec)
        _check_names("key", self.names, parameters, job)

    def render(self, values: Mapping[str, Any]) -> str:
        return self._render(values, lists=False)[0]

    def render_all(self, values: Mapping[str, Any]) -> list[str]:
        """As `render`, where a function may return a list or a set of keys."""
        return self._render(values, lists=True)

    def _render(self, values: Mapping[str, Any], lists: bool) -> list[str]:
        revived = _revive(self.names, values, self._parameters, self._job)
        if self._function is None:
            pieces = [
                literal if field is None else literal + self._field(field, name, form, revived)
                for literal, field, name, form in self._pieces
            ]
            keys = ["".join(pieces)]
        elif not isinstance(key := self._function(**revived), list | Set | tuple) or not lists:
            keys = [self._returned(key, revived)]
        elif isinstance(key, tuple):
            raise TypeError(
                f"the key of {self._job} is a tuple, which could mean one key or several: return "
                "a list for several, or a string for one"
            )
        else:
            keys = [self._returned(each, revived) for each in key]
        if not all(keys):
            raise ValueError(f"the key of {self._job} came out empty, from {', '.join(self.names)}")
        return keys

    def _parse(self, template: str, apart: bool) -> list[str]:
        try:
            parsed = list(_formatter.parse(template))
        except ValueError as error:
            raise ValueError(f"the key {template!r} of {self._job} is malformed: {error}") from None
        names: list[str] = []
        separators, after_field = "", False
        for literal, field, form, conversion in parsed:
            if conversion not in (None, "s") or "{" in (form or ""):
                raise ValueError(f"the key {template!r} cannot use !r, !a or nested fields")
            if apart and after_field:
                literal = literal or ":"
                separators += literal[0]
            name = re.split(r"[.\[]", field or "")[0]
            self._pieces.append((literal, field, name, form or ""))
            after_field = field is not None
            if field is not None:
                self._path_hints[field] = self._check_path(name, field)
                names.append(name)
        if apart and len(names) > 1:
            mark = next(chr(code) for code in count(ord("\\")) if chr(code) not in separators)
            self._escapes = {ord(each): mark + each for each in separators + mark}
        return list(dict.fromkeys(names))

    def _check_path(self, name: str, field: str) -> Any:
        """The hint of what the field reads, where that is known."""
        hint = self._parameters.shape(name)
        for attribute in field.split("[")[0].split(".")[1:]:
            model = class_of(hint)
            hints = field_hints(model)
            if hints is None or (attribute not in hints and hasattr(model, attribute)):
                return None
            if attribute not in hints:
                raise ValueError(
                    f"the key of {self._job} uses {field!r}, "
                    f"but {model.__name__} has no {attribute!r}"
                )
            hint = hints[attribute]
        return None if "[" in field else hint

    def _field(self, field: str, name: str, form: str, values: dict[str, Any]) -> str:
        try:
            value = values[name] if field == name else _formatter.get_field(field, (), values)[0]
            if type(value) is str or type(value) is int:
                rendered = str(value)
            else:
                hint = self._parameters.shape(name) if field == name else self._path_hints[field]
                rendered = self._text(value, hint, {name: values[name]})
            if form:
                rendered = format(value, form)
        except (Unstable, TooLarge) as error:
            raise _refusal(self._job, field, error) from None
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ValueError(f"the key of {self._job} cannot read {field!r}: {error!r}") from None
        return rendered.translate(self._escapes) if self._escapes else rendered

    def _returned(self, key: object, values: dict[str, Any]) -> str:
        if key is None:
            return ""
        try:
            if isinstance(key, str) and ADDRESS.search(key):
                raise Unstable("text with a memory address")
            if type(key) is str or (type(key) is int and abs(key) < _SMALL):
                return str(key)
            hints = (self._parameters.shape(name) for name in values if values[name] is key)
            return self._text(key, next(hints, None), values)
        except (Unstable, TooLarge) as error:
            raise _refusal(self._job, ", ".join(self.names), error) from None

    def _text(self, value: Any, hint: Any, sources: dict[str, Any]) -> str:
        """The text of a value that was taken from these arguments."""
        shapes = {name: self._parameters.shape(name) for name in sources}
        # What comes from arguments of exactly their declared classes needs no class of its own.
        declared = all(type(sources[name]) is class_of(shapes[name]) for name in sources)
        keeps_classes = self._apart and not declared
        if hint is None and not keeps_classes and isinstance(value, bytes):
            hint = bytes
        try:
            check_size(value)
            writer = Writer(None not in shapes.values(), keeps_classes, self._parameters.defaults)
            return writer.text(value, hint)
        except TooLarge:
            if any(value is default for default in self._parameters.defaults):
                return to_json(DEFAULT)
            raise


class ArgumentFunction:
    """An option that is a function of some of a job's arguments."""

    def __init__(
        self, option: str, function: Callable[..., Any], parameters: Parameters, job: str
    ) -> None:
        if inspect.iscoroutinefunction(function):
            raise TypeError(f"the {option} of {job} must be a plain function, not an async one")
        self.function = function
        self._names = _wanted_by(option, function, parameters)
        self._parameters = parameters
        self._job = job
        _check_names(option, self._names, parameters, job)

    def arguments(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return _revive(self._names, values, self._parameters, self._job)


def digest(
    names: Iterable[str],
    values: Mapping[str, Any],
    parameters: Parameters,
    job: str,
    *,
    keeps_classes: bool = False,
) -> str:
    """The key of a unique job that has none: a hash of these arguments.

    `keeps_classes` says that the job receives objects as they were sent, as with pickle. Then an
    unannotated record or enum differs from its data, and from the same data in another class.
    """
    described = _revive(names, values, parameters, job)
    for name, value in described.items():
        if type(value) is str or type(value) is int:
            continue
        hint = parameters.shape(name)
        try:
            check_size(value)
            described[name] = Writer(hint is not None, keeps_classes).plain(value, hint)
        except (Unstable, TooLarge) as error:
            if not parameters.is_default(name, values[name]):
                raise _refusal(job, name, error) from None
            described[name] = DEFAULT
    return blake2b(to_json(described).encode(errors="surrogatepass"), digest_size=16).hexdigest()


def _revive(
    names: Iterable[str], values: Mapping[str, Any], parameters: Parameters, job: str
) -> dict[str, Any]:
    revived = {}
    for name in names:
        if name not in values:
            raise TypeError(f"{job} was given no argument {name!r}, which its key needs")
        value, hint = values[name], parameters.shape(name)
        kind = type(value)
        if (kind is str or (kind is int and abs(value) < _SMALL)) and hint in (kind, None):
            revived[name] = value
            continue
        try:
            if field_hints(kind) is None:  # a record is left as it is, and may be read in part
                check_size(value)
            revived[name] = revive(value, hint)
        except TooLarge as error:
            if not parameters.is_default(name, value):
                raise _refusal(job, name, error) from None
            revived[name] = value
    return revived


def _wanted_by(option: str, function: Callable[..., object], parameters: Parameters) -> list[str]:
    names = []
    for name, wanted in parameters_of(function).items():
        if wanted.kind is wanted.VAR_KEYWORD:
            return [each for each in parameters.arguments if each != CONTEXT_PARAMETER]
        if wanted.kind in (wanted.POSITIONAL_ONLY, wanted.VAR_POSITIONAL):
            raise TypeError(
                f"{option} must take the job's arguments by name, and {name!r} does not"
            )
        if wanted.default is wanted.empty or name in parameters.arguments:
            names.append(name)
    return names


def _check_names(option: str, names: Iterable[str], parameters: Parameters, job: str) -> None:
    usable = [each for each in parameters.arguments if each != CONTEXT_PARAMETER]
    for name in names:
        if name not in usable:
            raise ValueError(
                f"the {option} of {job} uses {name!r}, which is not one of its arguments "
                f"({', '.join(usable) or 'it has none'})"
            )


def _refusal(job: str, name: str, error: Unstable | TooLarge) -> Exception:
    if isinstance(error, TooLarge):
        return ValueError(
            f"the key of {job} cannot use {name!r}: it {error}. Build the key from an id"
        )
    return TypeError(
        f"the key of {job} cannot use {name!r}: {error} has no text that is the same in every "
        "process. Build the key from an id, or from str() of it"
    )
