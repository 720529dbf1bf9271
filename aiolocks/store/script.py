"""The state machine: the Lua files, joined into the one script that every batch runs."""

from functools import cache
from hashlib import sha1
from pathlib import Path

CHAINED = "+"  # before the name of an operation: see main.lua

_FOLDER = Path(__file__).with_name("lua")


@cache
def source() -> bytes:
    files = {path.stem: path.read_text("utf-8") for path in sorted(_FOLDER.glob("*.lua"))}
    first, last = [files.pop("batch"), files.pop("records")], files.pop("main")
    parts = [f"if part == '{name}' then\n{code}end" for name, code in files.items()]
    return "\n".join([*first, "function build(part)", *parts, "end", last]).encode()


@cache
def digest() -> bytes:
    return sha1(source(), usedforsecurity=False).hexdigest().encode()
