"""The keys of a rule that may have more than one, and numbers that depend on a job's arguments."""

from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

from ... import options
from .key import ArgumentFunction, Key, KeySpec
from .parameters import Parameters

KeysSpec = KeySpec | list[str] | list[KeySpec] | Set[str]
NumberSpec = int | Callable[..., int]


class KeyList:
    def __init__(self, spec: KeysSpec, parameters: Parameters, job: str) -> None:
        specs: Sequence[KeySpec] = (
            sorted(spec) if isinstance(spec, Set) else spec if isinstance(spec, list) else [spec]
        )
        self._job = job
        self._keys = [Key(each, parameters, job, apart=False) for each in specs]
        self.names = [name for key in self._keys for name in key.names]
        self.fingerprint = "\n".join(key.fingerprint for key in self._keys)

    def render_all(self, values: Mapping[str, Any]) -> list[str]:
        rendered = [text for key in self._keys for text in key.render_all(values)]
        return (
            rendered if len(rendered) == 1 else options.keys(f"the keys of {self._job}", rendered)
        )


class Number:
    """A constant, or a function of some of the job's arguments. `check` refuses a bad value."""

    def __init__(
        self,
        name: str,
        spec: NumberSpec,
        check: Callable[[str, Any], int],
        parameters: Parameters,
        job: str,
    ) -> None:
        self._name = f"the {name} of {job}"
        self._check = check
        self._constant = 0 if callable(spec) else spec
        self._function = ArgumentFunction(name, spec, parameters, job) if callable(spec) else None

    def of(self, values: Callable[[], Mapping[str, Any]]) -> int:
        if self._function is None:
            return self._constant
        arguments = self._function.arguments(values())
        try:
            value = self._function.function(**arguments)
        except Exception as error:
            raise ValueError(f"{self._name} could not be worked out: {error!r}") from error
        return self._check(self._name, value)
