"""What travels with a job, from the producer to each worker that picks it up."""

import json
import random
from dataclasses import dataclass
from operator import attrgetter

from ..leases.space import after_fork

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_decode = json.JSONDecoder().raw_decode
_random = random.Random()  # our own, since programs seed the shared one
after_fork(_random.seed)


def new_id() -> str:
    return _random.randbytes(10).hex()


@dataclass(slots=True)
class Stamp:
    """Stored as a JSON array in this order, so later versions may only add fields at the end."""

    job_id: str
    dispatch: str  # the same for every try
    lock: str
    claim: str
    granted: bool = False  # it has had its claim, so it runs whatever became of that
    attempt: str = ""  # names the try that the fields below are about
    ticket: str = ""
    blocked_since: float = 0.0
    times_blocked: int = 0
    parked: bool = False  # this copy of the message is the one kept in Redis
    expires: bool | None = None  # whether the producer set an expiry, where that is known

    def dumps(self) -> str:
        return _encode(_fields(self))

    @classmethod
    def loads(cls, text: object) -> "Stamp | None":
        """None for anything else: the job is then treated as sent around the wrapper."""
        try:
            return cls(*_decode(text)[0][: len(cls.__slots__)])  # type: ignore[arg-type]
        except (TypeError, ValueError, KeyError):
            return None

    def for_attempt(self, attempt: str) -> "Stamp":
        """The stamp for another try, which has not been blocked yet."""
        return Stamp(
            self.job_id,
            self.dispatch,
            self.lock,
            self.claim,
            self.granted,
            attempt,
            expires=self.expires,
        )


_fields = attrgetter(*Stamp.__slots__)
