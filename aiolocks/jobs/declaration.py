"""What the decorators have declared about a function, and the name that its locks go by."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from .. import frameworks
from ..leases.space import LockSpace
from .keys import Parameters
from .rule import Rule

ATTRIBUTE = "__aiolocks__"


@dataclass(eq=False)
class Declaration:
    """One wrapper. Decorators that stand next to each other share one.

    Another library's decorator between ours makes two, of which the outer one has an `inner`.
    """

    space: LockSpace
    function: Callable[..., Any]  # what the wrapper calls
    parameters: Parameters
    is_async: bool  # of the innermost function
    own_rules: tuple[Rule, ...]
    inner: Declaration | None
    wrapper: Callable[..., Any] | None = None
    _names: set[str] = field(default_factory=set)
    _name: str = ""

    @property
    def layers(self) -> Iterator[Declaration]:
        yield self
        if self.inner is not None:
            yield from self.inner.layers

    @property
    def rules(self) -> list[Rule]:
        found = (rule for layer in self.layers for rule in layer.own_rules)
        return sorted(found, key=lambda rule: rule.phase)

    @property
    def guards_body(self) -> bool:
        """Whether this is the wrapper that puts a job's body under all of its leases."""
        leased = [each for each in self.layers if any(rule.has_lease for rule in each.own_rules)]
        return leased == [self]

    def register(self, name: str) -> None:
        """A queue knows the function by this name, perhaps among others."""
        for layer in self.layers:
            layer._names.add(name)
            layer._name = frameworks.main_name(layer._names, layer.function)

    @property
    def name(self) -> str:
        """The same for every job that runs this function, and for a direct call."""
        self.space.register_new_jobs()
        return self._name or frameworks.likely_name(self.function, self.parameters.positional)


def declaration_of(function: object) -> Declaration | None:
    """Seen through whatever wraps the function."""
    while function is not None:
        if isinstance(found := getattr(function, ATTRIBUTE, None), Declaration):
            return found
        function = function.func if isinstance(function, partial) else frameworks.unwrap(function)
    return None
