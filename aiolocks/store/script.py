"""The state machine: the Lua files, joined into the one script that every call runs."""

from functools import cache
from hashlib import sha1
from pathlib import Path

# Each file uses only what the ones before it define.
_PARTS = "call records calls line locks places messages claims operator main"


@cache
def source() -> bytes:
    folder = Path(__file__).with_name("lua")
    return b"\n".join((folder / f"{part}.lua").read_bytes() for part in _PARTS.split())


@cache
def digest() -> bytes:
    return sha1(source(), usedforsecurity=False).hexdigest().encode()
