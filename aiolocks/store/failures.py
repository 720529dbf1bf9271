"""Why Redis did not answer, in words that say what to look at."""

from dataclasses import dataclass

from redis.exceptions import AuthenticationError, NoPermissionError, ResponseError

from ..errors import LockUnavailable
from .servers import Servers

# Errors raised inside a script reach us as text, and each server version wraps it differently.
_STATES = (
    ("maxmemory", "is out of memory", False),
    ("read only", "is read-only", False),
    ("is loading", "is still loading", False),
    ("authentication required", "needs a password", True),
    ("unauthenticated", "needs a password", True),
    ("wrongtype", "has a key under the namespace that is not ours", True),
    ("no permissions", "denies access", True),
    ("user executing the script", "denies access", True),
    ("acl failure", "denies access", True),
)


@dataclass(frozen=True, slots=True)
class Failure:
    """Stands in for a result. It is no exception, because many answers are never awaited."""

    reason: str
    permanent: bool
    own: bool = False  # Redis refused this one operation, which changed nothing

    @classmethod
    def of(cls, error: BaseException, servers: Servers) -> Failure:
        text = servers.explain(error)
        state = "refused the request" if isinstance(error, ResponseError) else "cannot be reached"
        permanent = False
        if isinstance(error, AuthenticationError):
            state, permanent = "refused the user name or password", True
        elif isinstance(error, NoPermissionError):
            state, permanent = "denies access", True
        known = (row[1:] for row in _STATES if row[0] in str(error).lower())
        state, permanent = next(known, (state, permanent))
        return cls(f"Redis at {servers.address} {state} ({text})", permanent)

    def error(self, key: str | None = None) -> LockUnavailable:
        return LockUnavailable(self.reason if key is None else f"{key!r}: {self.reason}", key)
