"""A function with rules, under one name that a queue knows it by."""

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

from ..leases.space import LockSpace
from ..store.layout import encode_key
from ..store.store import Store
from .declaration import Declaration, declaration_of
from .keys import Parameters
from .rule import Arguments, Rule
from .stamp import Keys, Stamp

log = logging.getLogger("aiolocks")


class Applied(NamedTuple):
    rule: Rule
    keys: Keys


class Job:
    def __init__(
        self,
        space: LockSpace,
        name: str,
        function: Callable[..., Any] | None = None,
        hidden: int = 0,
        keeps_classes: bool = False,
    ) -> None:
        """The framework itself passes the first `hidden` arguments. There may be no rules."""
        self.space = space
        self.name = name
        self._keeps_classes = keeps_classes
        self.declaration = declaration = declaration_of(function)
        self.rules = declaration.rules if declaration else []
        self.is_sync = declaration is not None and not declaration.is_async
        self._fingerprints: dict[str, list[str]] = {}
        if function is not None and declaration is not None:
            self._parameters = Parameters(function)
            self._padding = (None,) * hidden
            given = self._parameters.positional[:hidden]
            self._sent = [each for each in self._parameters.arguments if each not in given]
            self._check(declaration, function, given)
            declaration.register(name)

    def arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any], due_at: float) -> Arguments:
        assert self.declaration is not None
        values = self._parameters.bind((*self._padding, *args), kwargs)
        return Arguments(
            self.declaration.name, values, self._parameters, self._sent, due_at, self._keeps_classes
        )

    def apply(self, stamp: Stamp, arguments: Callable[[], Arguments]) -> list[Applied]:
        """Each rule with its keys, which are left in the stamp.

        Keys that were rendered under the same definition stand. Any others are rendered now, and
        take over those that the stamp has for a rule of that kind which is no more.
        """
        if self.declaration is None:
            return []
        fingerprints, applied = self._fingerprints_for(self.declaration.name), []
        for rule, fingerprint in zip(self.rules, fingerprints, strict=True):
            if (keys := stamp.rules.get(fingerprint)) is None:
                outdated = self._outdated(stamp, fingerprints)
                before = next((n for n in outdated if stamp.rules[n].kind == rule.kind), None)
                sent = stamp.rules[before].all if before else []
                try:
                    current = render(rule, arguments())
                except Exception as error:
                    if not sent:
                        raise
                    text = "job %r runs under the key %r alone, as its new one cannot be made: %r"
                    log.warning(text, stamp.job_id, sent[0], error)
                    current = sent
                stamp.rules.pop(before or "", None)
                earlier = [] if sent == current else sent
                keys = stamp.rules[fingerprint] = Keys(rule.kind, current, earlier)
            applied.append(Applied(rule, keys))
        return applied

    def clear_removed_rules(self, stamp: Stamp, store: Store) -> None:
        """After `apply`: free what is kept under rules that the job was sent with, and has lost."""
        kept = self._fingerprints_for(self.declaration.name) if self.declaration else []
        for name in self._outdated(stamp, kept):
            # A kind that we do not know belongs to a later version, which may yet run the job.
            if (kind := Rule.by_kind.get(stamp.rules[name].kind)) is not None:
                kind.clear(store, stamp.rules.pop(name), stamp.dispatch)

    @staticmethod
    def _outdated(stamp: Stamp, fingerprints: Sequence[str]) -> list[str]:
        return [name for name in stamp.rules if name not in fingerprints]

    def _fingerprints_for(self, name: str) -> list[str]:
        if name not in self._fingerprints:
            texts = (repr(rule.definition(name, self._sent)).encode() for rule in self.rules)
            self._fingerprints[name] = [blake2b(t, digest_size=4).hexdigest() for t in texts]
        return self._fingerprints[name]

    def _check(self, declaration: Declaration, function: object, given: Sequence[str]) -> None:
        name = self.name
        if declaration.space is not self.space:
            raise ValueError(f"{name} was decorated by another Locks than the middleware was given")
        if inspect.iscoroutinefunction(function) and not declaration.is_async:
            raise TypeError(
                f"{name} is an async wrapper around a sync function with locks, whose thread might "
                "wait for the job's own lock: put the lock decorators above the wrapper"
            )
        for rule in self.rules:
            if rule.key and set(rule.key.names) & set(given):
                raise ValueError(f"the key of {name} uses {given[0]!r}, which is the job's context")


def render(rule: Rule, arguments: Arguments) -> list[str]:
    keys = rule.render(arguments)
    for key in keys:
        encode_key(key)  # refuses one that is too long
    return keys
