"""What travels with a job, from the producer to each worker that picks it up."""

import json
import random
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..leases.acquire import Standing
from ..leases.space import after_fork

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_decode = json.JSONDecoder().raw_decode
_random = random.Random()  # our own, since programs seed the shared one
after_fork(_random.seed)

_FIXED = 11  # the fields that 0.1.0 wrote


def new_id() -> str:
    return _random.randbytes(10).hex()


class Keys(NamedTuple):
    """The keys of one rule. `earlier` are those that other definitions gave it, oldest first."""

    kind: str
    current: list[str]
    earlier: list[str]

    @property
    def all(self) -> list[str]:
        """The sender's come first."""
        return list(dict.fromkeys(self.earlier + self.current)) if self.earlier else self.current


@dataclass(slots=True)
class Stamp:
    """Stored as a JSON array: see `dumps`. What a later version has added is kept."""

    job_id: str
    dispatch: str  # the same for every try
    rules: dict[str, Keys] = field(default_factory=dict)  # by the fingerprint of each
    granted: bool = False  # Redis has admitted it as no duplicate, whatever became of that since
    expires: bool | None = None  # whether the producer set an expiry, where that is known
    extras: dict[str, Any] = field(default_factory=dict)  # for rules and integrations, by name
    tail: list[Any] = field(default_factory=list)
    attempt: str = ""  # names the try that the fields below are about
    standing: Standing = field(default_factory=Standing)
    blocked_since: float = 0.0
    times_blocked: int = 0
    parked: bool = False  # this copy of the message is the one kept in Redis

    def first_key(self, kind: str) -> str:
        for keys in self.rules.values():
            if keys.kind == kind:
                return keys.all[0]
        return ""

    def dumps(self) -> str:
        standing, extras = self.standing, {**self.extras, "rules": self.rules}
        if standing.line:
            extras["line"] = standing.line, standing.moves
        return _encode(
            [
                *(self.job_id, self.dispatch, self.first_key("lock"), self.first_key("claim")),
                *(self.granted, self.attempt, standing.ticket, self.blocked_since),
                *(self.times_blocked, self.parked, self.expires, extras, *self.tail),
            ]
        )

    @classmethod
    def loads(cls, text: object) -> Stamp | None:
        """None for anything else: the job is then treated as sent around the wrapper."""
        try:
            fields = _decode(text)[0]  # type: ignore[arg-type]
            job_id, dispatch, lock, claim, granted, attempt, ticket, *blocked, expires = fields[
                :_FIXED
            ]
            tail = fields[_FIXED:]
            extras = tail.pop(0) if tail and type(tail[0]) is dict else {}
            if (rules := extras.pop("rules", None)) is None:
                rules = {k: (k, [key], []) for k, key in (("lock", lock), ("claim", claim)) if key}
            rules = {name: Keys(*keys[:3]) for name, keys in rules.items()}
            standing = Standing(ticket, *extras.pop("line", ()))
            return cls(
                job_id, dispatch, rules, granted, expires, extras, tail, attempt, standing, *blocked
            )
        except TypeError, ValueError, KeyError, AttributeError:
            return None

    def for_attempt(self, attempt: str) -> Stamp:
        """The stamp for another try, which has not been blocked yet."""
        lasting = (self.rules, self.granted, self.expires, self.extras, self.tail)
        return Stamp(self.job_id, self.dispatch, *lasting, attempt)
