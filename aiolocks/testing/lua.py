"""Runs scripts as Redis does: in Lua 5.1, with `redis`, `cjson` and `cmsgpack`."""

from ..extras import require

require("lupa", "testing", "lupa")
require("msgpack", "testing", "msgpack")

import json
from collections.abc import Callable, Sequence
from hashlib import sha1
from typing import Any

import msgpack
from lupa.lua51 import LuaError, LuaRuntime, lua_type

from .keyspace import Refusal

Script = Callable[[Sequence[str], Sequence[str]], Any]

_PRELUDE = """
local command, sha1hex, to_json, from_json, to_msgpack, from_msgpack = ...
local function raise_if_refused(reply)
  if type(reply) == 'table' and reply.err then
    error(reply)
  end
  return reply
end
redis = {
  call = function(...) return raise_if_refused(command(...)) end,
  pcall = command,
  sha1hex = sha1hex,
}
cjson = { encode = to_json, decode = from_json }
cmsgpack = { pack = to_msgpack, unpack = from_msgpack }
return function(script, keys, arguments)
  KEYS, ARGV = keys, arguments
  local ok, reply = pcall(script)
  return (ok or type(reply) == 'table') and reply or not ok and { err = 'ERR ' .. tostring(reply) }
end
"""

_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def digest(text: str) -> str:
    return sha1(text.encode("latin-1"), usedforsecurity=False).hexdigest()


class Interpreter:
    def __init__(self, command: Callable[[str, Sequence[str]], Any]) -> None:
        self._command = command
        self._lua = lua = LuaRuntime(encoding="latin-1", unpack_returned_tuples=True)
        self._run = lua.execute(
            _PRELUDE,
            self._call,
            digest,
            lambda value: _to_json(_plain(value, _as_in_json, dict)),
            lambda text: self._table(json.loads(text)),
            _pack,
            self._unpack,
        )

    def compile(self, source: str) -> Script:
        try:
            script = self._lua.compile(source.encode("latin-1"))
        except LuaError as error:
            raise Refusal(f"ERR Error compiling script: {error}") from None
        table = self._lua.table_from
        return lambda keys, arguments: _reply(self._run(script, table(keys), table(arguments)))

    def _call(self, name: str, *words: str | float) -> Any:
        try:
            reply = self._command(name, [w if type(w) is str else f"{w:.17g}" for w in words])
        except Refusal as refusal:
            return self._lua.table(err=str(refusal))
        return self._lua.table_from(reply) if type(reply) is list else reply is not None and reply

    def _table(self, value: Any) -> Any:
        is_table = isinstance(value, list | dict)
        return self._lua.table_from(value, recursive=True) if is_table else value

    def _unpack(self, packed: str) -> tuple[Any, ...]:
        reader = msgpack.Unpacker(raw=True, strict_map_key=False, max_buffer_size=len(packed) + 1)
        reader.feed(packed.encode("latin-1"))
        values = []
        while reader.tell() < len(packed):
            values.append(self._table(reader.unpack()))
        return tuple(values)


def _pack(*values: Any) -> bytes:
    plain = (_plain(value, _as_in_msgpack, list) for value in values)
    return b"".join(msgpack.packb(each, use_bin_type=False) for each in plain)


def _as_in_json(value: Any) -> Any:
    """cjson prints 14 digits."""
    is_long = type(value) is float or (type(value) is int and abs(value) >= 10**14)
    return float(f"{value:.14g}") if is_long else value


def _as_in_msgpack(value: Any) -> Any:
    return value.encode("latin-1") if type(value) is str else value


def _plain(value: Any, convert: Callable[[Any], Any], empty: type) -> Any:
    """Tables as lists and dicts. Nothing tells which of them an empty one is."""
    if not lua_type(value):
        return convert(value)
    items = {
        convert(key): _plain(item, convert, empty) if lua_type(item) else convert(item)
        for key, item in value.items()
    }
    if items and len(items) == len(value):
        return [items.get(index + 1) for index in range(len(items))]
    return items or empty()


def _reply(value: Any) -> Any:
    if lua_type(value):
        if value["err"] is not None:
            return Refusal(value["err"])
        return [_reply(value[index + 1]) for index in range(len(value))]
    if value is None or value is False:
        return None
    return value if type(value) is str else int(value)
