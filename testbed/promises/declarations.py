"""An application as data: what its decorators and blocks declare, and the calls made to it.

The checker knows the rules from here alone. It never asks the library what a key or a limit is.
"""

from dataclasses import dataclass, fields
from typing import NamedTuple


@dataclass(frozen=True)
class Rule:
    what: str  # "lock", "rate", "unique" or "debounce"
    keys: tuple[str, ...]  # templates over `a` and `b`
    label: int = 0  # the same in every version of the application
    shared: bool = False
    limit: int = 1
    limit_varies: bool = False  # it is a function, which doubles it for an odd `a`
    per: float = 0
    has_cost: bool = False
    on_busy: str = "defer"
    backoff: float | None = None
    max_wait: float | None = None
    ttl: float | None = None
    max_hold: float | None = None
    order_timeout: float | None = None  # if it is ordered
    until: str = "finished"
    unique_for: float = 3600
    on_duplicate: str = "skip"
    quiet: float = 0
    max_delay: float = 0

    def __str__(self):
        options = [(each.name, getattr(self, each.name), each.default) for each in fields(self)[3:]]
        given = [f"{name}={value!r}" for name, value, default in options if value != default]
        return f"{self.what}({', '.join([*map(repr, self.keys), *given])})"

    def limit_for(self, a):
        return self.limit * (2 if self.limit_varies and a % 2 else 1)

    def names(self, kind, call):
        """As the manual gives them."""
        keys = dict.fromkeys(each.format(a=call.a, b=call.b) for each in self.keys)
        if self.what in ("unique", "debounce"):
            return [f"{self.what}:{'' if self.shared else kind}:{key}" for key in keys]
        start = "rate:" * (self.what == "rate") + ("" if self.shared else f"{kind}:")
        return [start + key for key in keys]


@dataclass(frozen=True)
class Kind:
    """A job, or a block or an unrenewed lease, which have one shared rule."""

    name: str
    rules: tuple[Rule, ...]
    form: str = "job"  # or "block", or "lease"
    tries: int = 5
    wrapped: bool = False  # in a decorator above the rules, which may stall or retry

    def __str__(self):
        wrapper = ", wrapped" * self.wrapped
        return f"{self.name} ({self.form}{wrapper}): {' '.join(map(str, self.rules))}"

    def rule(self, *whats):
        return next((each for each in self.rules if each.what in whats), None)


class Call(NamedTuple):
    id: str
    kind: str
    way: str = "sent"  # or "in place": a block, a lease or a direct call
    a: int = 0
    b: int = 0
    cost: int = 1
    seconds: float = 0  # that its body takes
    delay: float = 0  # of its dispatch
    # How its first `mishaps` runs end: "retry" (by the queue), "flaky" (retried by the wrapper),
    # "retry after" (`pause` seconds) or "fail".
    mishap: str = ""
    mishaps: int = 0
    pause: float = 0
    stall: float = 0  # in the wrapper, before the body
    cancel_after: float | None = None


class Need(NamedTuple):
    """What a call has to have of one key to start. A lock has no `per`."""

    name: str
    limit: int
    per: float
    cost: int
    rule: Rule


@dataclass(frozen=True)
class Application:
    ttl: float
    versions: tuple[dict[str, Kind], ...]  # each deploy makes another

    @property
    def rules(self):
        return [rule for kinds in self.versions for kind in kinds.values() for rule in kind.rules]

    @property
    def longest_ttl(self):
        return max([self.ttl, *(rule.ttl or 0 for rule in self.rules)])

    def needs(self, call, version, earlier=()):
        """Under `version`. A job also takes the keys that `earlier` versions gave it."""
        found = {}
        for rule in self.versions[version][call.kind].rules:
            is_for_jobs = rule.what in ("unique", "debounce")
            if (is_for_jobs and call.way != "sent") or rule.until != "finished":
                continue
            others = (each for n in earlier for each in self.versions[n][call.kind].rules)
            for spelling in [rule, *(each for each in others if each.label == rule.label)]:
                for name in spelling.names(call.kind, call):
                    cost = call.cost if rule.has_cost else 1
                    need = Need(name, rule.limit_for(call.a), rule.per, cost, rule)
                    twin = found.get((name, rule.per), need)
                    limit, cost = min(need.limit, twin.limit), max(cost, twin.cost)
                    found[name, rule.per] = twin._replace(limit=limit, cost=cost)
        return list(found.values())
