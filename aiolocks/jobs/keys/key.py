"""One key of a job: a constant, a template or a function, checked and rendered."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from hashlib import blake2b
from itertools import count
from string import Formatter
from typing import Any

from ...frameworks import CONTEXT_PARAMETER
from .parameters import Parameters
from .values import Unstable, bare, field_hints, plain, revive, text, to_json

KeySpec = str | Callable[..., object]

_formatter = Formatter()


class Key:
    """A checked key spec. With `apart`, different field values never give the same text."""

    def __init__(self, spec: KeySpec, parameters: Parameters, job: str, apart: bool) -> None:
        self._parameters = parameters
        self._job = job
        self._function = spec if callable(spec) else None
        self._pieces: list[tuple[str, str | None, str, str]] = []
        self._escapes: dict[int, str] = {}
        if callable(spec):
            self.names = _wanted_by(spec, parameters)
        else:
            self.names = self._parse(spec, apart)
        self.fingerprint = _fingerprint(spec)
        for name in self.names:
            if name == CONTEXT_PARAMETER or name not in parameters.arguments:
                usable = ", ".join(
                    each for each in parameters.arguments if each != CONTEXT_PARAMETER
                )
                raise ValueError(
                    f"the key of {job} uses {name!r}, which is not one of its arguments "
                    f"({usable or 'it has none'})"
                )

    def render(self, values: Mapping[str, Any]) -> str:
        revived = _revive(self.names, values, self._parameters, self._job)
        if self._function is not None:
            key = self._call(self._function, revived)
        else:
            key = "".join(
                [
                    literal if field is None else literal + self._field(field, name, form, revived)
                    for literal, field, name, form in self._pieces
                ]
            )
        if not key:
            raise ValueError(f"the key of {self._job} came out empty, from {', '.join(self.names)}")
        return key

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
                self._check_path(name, field)
                names.append(name)
        if apart and len(names) > 1:
            mark = next(chr(code) for code in count(ord("\\")) if chr(code) not in separators)
            self._escapes = {ord(each): mark + each for each in separators + mark}
        return list(dict.fromkeys(names))

    def _check_path(self, name: str, field: str) -> None:
        model = bare(self._parameters.hint(name))
        for attribute in field.split("[")[0].split(".")[1:]:
            hints = field_hints(model) if isinstance(model, type) else None
            if hints is None or hasattr(model, attribute):
                return
            if attribute not in hints:
                raise ValueError(
                    f"the key of {self._job} uses {field!r}, "
                    f"but {model.__name__} has no {attribute!r}"
                )
            model = bare(hints[attribute])

    def _field(self, field: str, name: str, form: str, values: dict[str, Any]) -> str:
        try:
            value = values[name] if field == name else _formatter.get_field(field, (), values)[0]
            rendered = text(value, self._parameters.hint(name) is not None)
            if form:
                rendered = format(value, form)
        except Unstable as error:
            raise _unstable(self._job, field, error) from None
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ValueError(f"the key of {self._job} cannot read {field!r}: {error!r}") from None
        return rendered.translate(self._escapes) if self._escapes else rendered

    def _call(self, function: Callable[..., object], values: dict[str, Any]) -> str:
        key = function(**values)
        if key is None:
            return ""
        try:
            if isinstance(key, str) and re.search(r"<.* at 0x[0-9a-f]+>", key):
                raise Unstable("text with a memory address")
            return text(key, all(self._parameters.hint(name) is not None for name in self.names))
        except Unstable as error:
            raise _unstable(self._job, ", ".join(self.names), error) from None


def digest(
    names: Iterable[str], values: Mapping[str, Any], parameters: Parameters, job: str
) -> str:
    """The key of a unique job that has none: a hash of these arguments."""
    described = {}
    for name, value in _revive(names, values, parameters, job).items():
        try:
            described[name] = plain(value, parameters.hint(name) is not None)
        except Unstable as error:
            raise _unstable(job, name, error) from None
    return blake2b(to_json(described).encode(errors="surrogatepass"), digest_size=16).hexdigest()


def _revive(
    names: Iterable[str], values: Mapping[str, Any], parameters: Parameters, job: str
) -> dict[str, Any]:
    try:
        return {name: revive(values[name], parameters.hint(name)) for name in names}
    except KeyError as error:
        raise TypeError(f"{job} was given no argument {error}, which its key needs") from None


def _wanted_by(function: Callable[..., object], parameters: Parameters) -> list[str]:
    names = []
    for name, wanted in inspect.signature(function).parameters.items():
        if wanted.kind is wanted.VAR_KEYWORD:
            return [each for each in parameters.arguments if each != CONTEXT_PARAMETER]
        if wanted.kind in (wanted.POSITIONAL_ONLY, wanted.VAR_POSITIONAL):
            raise TypeError(f"key must take the job's arguments by name, and {name!r} does not")
        if wanted.default is wanted.empty or name in parameters.arguments:
            names.append(name)
    return names


def _fingerprint(spec: KeySpec) -> str:
    """Text that changes when the spec does, and is the same in every process that has it."""
    return (
        spec
        if isinstance(spec, str)
        else repr(getattr(spec, "__code__", None) and spec.__code__.co_code)
    )


def _unstable(job: str, name: str, error: Unstable) -> TypeError:
    return TypeError(
        f"the key of {job} cannot use {name!r}: {error} has no text that is the same in every "
        "process. Build the key from an id, or from str() of it"
    )
