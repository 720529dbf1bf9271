"""Where things live in Redis. A change here needs a new format version and a migration."""

import re
from zlib import crc32

FORMAT_VERSION = 1
MAX_KEY_BYTES = 1024
MAX_MESSAGE_BYTES = 256 * 1024 * 1024  # half of the longest string that Redis takes
MAX_LIMIT = 1000
MAX_RATE = 10**12  # of a limit or a cost, so that their sums stay exact in Lua
MAX_KEYS = 100  # in one list
LONGEST = 100 * 365 * 24 * 3600.0  # in seconds

LOCK = "lock:"
CLAIM = "claim:"
WAITERS = "waiters:"
CALLS = "calls:"
DEBOUNCE = "debounce:"  # also the start of its names
RATES = "rate:"  # after a shard, it makes the shard of the rates
CLAIM_NAME_PREFIX = "unique:"
RATE_NAME_PREFIX = "rate:"

# Hash tags whose slots fall one in each sixteenth of a cluster.
_TAGS = "ma qp dj wz lg pv uh iy ly ph uv yc rz qn dt ha"


def encode_key(key: str) -> bytes:
    """The key's bytes, or an error that says why it cannot be a key."""
    if not isinstance(key, str):
        raise TypeError(f"key must be a str, not {type(key).__name__}")
    try:
        encoded = key.encode()
    except UnicodeEncodeError:
        raise ValueError(f"key {key[:60]!r} is not valid Unicode") from None
    if not encoded:
        raise ValueError("key must not be empty")
    if len(encoded) > MAX_KEY_BYTES:
        raise ValueError(
            f"key {key[:60]!r}... is too long: {len(encoded)} bytes, "
            f"and the limit is {MAX_KEY_BYTES}"
        )
    return encoded


class Layout:
    """The names under one namespace. A shard is the prefix that its keys share."""

    def __init__(self, namespace: str) -> None:
        if not isinstance(namespace, str):
            raise TypeError(f"namespace must be a str, not {type(namespace).__name__}")
        if not re.fullmatch(r"[^{}]{1,128}", namespace) or not namespace.isprintable():
            raise ValueError(
                f"namespace must be 1 to 128 printable characters without braces: {namespace!r}"
            )
        self.namespace = namespace
        self.prefix = f"{namespace}:v{FORMAT_VERSION}:"
        self.shards = tuple(f"{self.prefix}{{{tag}}}:" for tag in _TAGS.split())
        self.all_shards = self.shards + tuple(shard + RATES for shard in self.shards)
        self.alarm_channel = f"{self.prefix}alarms"

    def shard(self, key: str) -> str:
        return self.shards[crc32(encode_key(key)) % len(self.shards)]

    def rate_shard(self, key: str) -> str:
        """In the same slot, but apart from every lock, and out of 0.1.0's sight."""
        return self.shard(key) + RATES

    def process_channel(self, caller: str) -> str:
        return f"{self.prefix}process:{caller}"

    def queue_channel(self, queue: str) -> str:
        return f"{self.prefix}queue:{queue}"

    def glob(self, kind: str, pattern: str) -> str:
        """A SCAN pattern for one kind of key in every shard."""
        return re.sub(r"([*?\[\]\\])", r"\\\1", self.prefix) + f"{{??}}:{kind}{pattern}"

    def key_of(self, name: str, kind: str) -> str:
        return name[len(self.shards[0]) + len(kind) :]
