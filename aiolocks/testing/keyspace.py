"""The Redis commands that aiolocks and ARQ use on keys, with expiry by a clock of our choice.

Keys and values are bytes, decoded as Latin-1. A test sends the same commands to a real Redis.
fakeredis has them all, but it expires keys by the system's clock.
"""

import re
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable
from fnmatch import fnmatchcase
from math import inf
from operator import itemgetter
from typing import Any

_score = itemgetter(0)


class Refusal(Exception):
    """An error reply."""


class SortedSet:
    def __init__(self) -> None:
        self.scores: dict[str, float] = {}
        self.rows: list[tuple[float, str]] = []

    def __len__(self) -> int:
        return len(self.rows)

    def put(self, member: str, score: float) -> None:
        self.remove(member)
        self.scores[member] = score
        insort(self.rows, (score, member))

    def remove(self, member: str) -> bool:
        if (score := self.scores.pop(member, None)) is not None:
            del self.rows[bisect_left(self.rows, (score, member))]
        return score is not None

    def between(self, least: str, most: str) -> range:
        """The indexes of those scores. A bound that starts with "(" is left out."""
        first = bisect_right if least[0] == "(" else bisect_left
        last = bisect_left if most[0] == "(" else bisect_right
        start = first(self.rows, float(least.lstrip("(")), key=_score)
        return range(start, last(self.rows, float(most.lstrip("(")), key=_score))


class Keyspace:
    """Each method in capitals is the command of that name."""

    writes = 0  # to any keyspace in the process, as a sign that work is going on

    def __init__(self) -> None:
        self.now = 0  # in milliseconds; it stands still during a script
        self.values: dict[str, Any] = {}
        self.expiries: dict[str, int] = {}

    def _find(self, key: str) -> Any:
        if self.expiries.get(key, inf) < self.now:
            self._delete(key)
        return self.values.get(key)

    def _read[T](self, key: str, kind: Callable[[], T]) -> T:
        """A missing key reads as an empty value."""
        if (value := self._find(key)) is None:
            return kind()
        if type(value) is not kind:
            raise Refusal("WRONGTYPE Operation against a key holding the wrong kind of value")
        return value  # type: ignore[no-any-return]

    def _keep(self, key: str, collection: Any) -> None:
        if collection:
            self.values[key] = collection
        else:
            self._delete(key)

    def _delete(self, key: str) -> None:
        self.values.pop(key, None)
        self.expiries.pop(key, None)

    # Any key

    def EXISTS(self, *keys: str) -> int:
        return sum(self._find(key) is not None for key in keys)

    def DEL(self, *keys: str) -> int:
        found = self.EXISTS(*set(keys))
        for key in keys:
            self._delete(key)
        return found

    def PEXPIRE(self, key: str, milliseconds: str) -> int:
        if int(milliseconds) <= 0:
            return self.DEL(key)
        if found := self.EXISTS(key):
            self.expiries[key] = self.now + int(milliseconds)
        return found

    def EXPIRE(self, key: str, seconds: str) -> int:
        return self.PEXPIRE(key, seconds + "000")

    def PTTL(self, key: str) -> int:
        return self.expiries.get(key, self.now - 1) - self.now if self.EXISTS(key) else -2

    def KEYS(self, glob: str) -> list[str]:
        # fnmatch has no backslash, and writes [^a] as [!a].
        pattern = re.sub(r"\\([*?[])|\\(.)|(\[\^)", _as_for_fnmatch, glob)
        return [key for key in list(self.values) if self.EXISTS(key) and fnmatchcase(key, pattern)]

    def SCAN(self, cursor: str, *options: str) -> list[Any]:
        return ["0", self.KEYS(_after("MATCH", options) or "*")]

    def DBSIZE(self) -> int:
        return len(self.KEYS("*"))

    def FLUSHALL(self) -> str:
        self.DEL(*self.values)
        return "OK"

    # Strings

    def GET(self, key: str) -> str | None:
        value = self._read(key, str)
        return value if key in self.values else None

    def SET(self, key: str, value: str, *options: str) -> str | None:
        if self._find(key) is None and "XX" in options:
            return None
        if seconds := _after("EX", options):
            options = ("PX", seconds + "000")
        if milliseconds := _after("PX", options):
            if int(milliseconds) <= 0:
                raise Refusal("ERR invalid expire time in 'set' command")
            self.expiries[key] = self.now + int(milliseconds)
        elif moment := _after("PXAT", options):
            self.expiries[key] = int(moment)
        elif not {"XX", "KEEPTTL"}.issuperset(options):
            raise Refusal("ERR syntax error")
        elif "KEEPTTL" not in options:
            self.expiries.pop(key, None)
        self.values[key] = value
        return "OK"

    def SETEX(self, key: str, seconds: str, value: str) -> str | None:
        return self.SET(key, value, "EX", seconds)

    def PSETEX(self, key: str, milliseconds: str, value: str) -> str | None:
        return self.SET(key, value, "PX", milliseconds)

    def INCRBY(self, key: str, amount: str) -> int:
        total = int(self._read(key, str) or 0) + int(amount)
        self.values[key] = str(total)
        return total

    # Hashes

    def HGET(self, key: str, field: str) -> str | None:
        fields: dict[str, str] = self._read(key, dict)
        return fields.get(field)

    def HLEN(self, key: str) -> int:
        return len(self._read(key, dict))

    def HSET(self, key: str, *pairs: str) -> int:
        fields: dict[str, str] = self._read(key, dict)
        before = len(fields)
        fields.update(zip(pairs[::2], pairs[1::2], strict=True))
        self._keep(key, fields)
        return len(fields) - before

    def HDEL(self, key: str, *names: str) -> int:
        fields: dict[str, str] = self._read(key, dict)
        removed = sum(fields.pop(name, None) is not None for name in names)
        self._keep(key, fields)
        return removed

    # Lists

    def LPUSH(self, key: str, item: str) -> int:
        self._keep(key, items := [item, *self._read(key, list)])
        return len(items)

    def LRANGE(self, key: str, first: str, last: str) -> list[str]:
        return _part(self._read(key, list), first, last)

    def LTRIM(self, key: str, first: str, last: str) -> str:
        self._keep(key, self.LRANGE(key, first, last))
        return "OK"

    # Sorted sets

    def ZADD(self, key: str, *words: str) -> int | str | None:
        *options, text, member = words
        if not {"XX", "CH", "INCR"}.issuperset(options):
            raise Refusal("ERR syntax error")
        members, score = self._read(key, SortedSet), float(text)
        before = members.scores.get(member)
        if before is None and "XX" in options:
            return None if "INCR" in options else 0
        score += (before or 0) if "INCR" in options else 0
        members.put(member, score)
        self._keep(key, members)
        if "INCR" in options:
            return f"{score:.17g}"
        return int(before != score if "CH" in options else before is None)

    def ZINCRBY(self, key: str, amount: str, member: str) -> int | str | None:
        return self.ZADD(key, "INCR", amount, member)

    def ZREM(self, key: str, *names: str) -> int:
        members = self._read(key, SortedSet)
        removed = sum(map(members.remove, names))
        self._keep(key, members)
        return removed

    def ZREMRANGEBYSCORE(self, key: str, least: str, most: str) -> int:
        return self.ZREM(key, *self.ZRANGEBYSCORE(key, least, most))

    def ZSCORE(self, key: str, member: str) -> str | None:
        score = self._read(key, SortedSet).scores.get(member)
        return None if score is None else f"{score:.17g}"

    def ZCARD(self, key: str) -> int:
        return len(self._read(key, SortedSet))

    def ZCOUNT(self, key: str, least: str, most: str) -> int:
        return len(self._read(key, SortedSet).between(least, most))

    def ZRANGE(self, key: str, first: str, last: str, *options: str) -> list[str]:
        if self._find(key) is None:  # most are a worker's polls of empty shards
            return []
        return _listed(_part(self._read(key, SortedSet).rows, first, last), options)

    def ZRANGEBYSCORE(self, key: str, least: str, most: str, *options: str) -> list[str]:
        if self._find(key) is None:
            return []
        members = self._read(key, SortedSet)
        indexes = members.between(least, most)
        if "LIMIT" in options:
            skip, count = map(int, options[options.index("LIMIT") + 1 :][:2])
            indexes = indexes[skip:][: count if count >= 0 else None]
        return _listed([members.rows[index] for index in indexes], options)


def _after(name: str, options: tuple[str, ...]) -> str | None:
    return options[options.index(name) + 1] if name in options else None


def _as_for_fnmatch(found: re.Match[str]) -> str:
    return f"[{found[1]}]" if found[1] else found[2] or "[!"


def _part[T](items: list[T], first: str, last: str) -> list[T]:
    return items[int(first) : int(last) + 1 or None]


def _listed(rows: list[tuple[float, str]], options: tuple[str, ...]) -> list[str]:
    if "WITHSCORES" in options:
        return [text for score, member in rows for text in (member, f"{score:.17g}")]
    return [member for _, member in rows]
