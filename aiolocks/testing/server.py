"""A Redis server in this process: scripts, transactions and pub/sub around a keyspace."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from .. import clock
from .keyspace import Keyspace, Refusal
from .lua import Interpreter, Script, digest

_WRITES = {"SET", "SETEX", "PSETEX", "INCRBY", "DEL", "EXPIRE", "PEXPIRE", "HSET", "HDEL"}
_WRITES |= {"LPUSH", "LTRIM", "ZADD", "ZINCRBY", "ZREM"}

# It forgets nothing while it lives, so Taskiq may park messages in it.
_INFO = "redis_version:7.0.0\r\nmaxmemory:0\r\nmaxmemory_policy:noeviction\r\naof_enabled:1\r\n"


@dataclass(eq=False)
class Session:
    """The server's side of a connection."""

    send: Callable[[Any], None]
    channels: list[str] = field(default_factory=list)
    watched: dict[str, int] = field(default_factory=dict)  # with the version that each had
    transaction: list[Sequence[str]] | None = None


class Server:
    def __init__(self, time: Callable[[], float] = lambda: clock.time()) -> None:
        self.time = time
        self.keyspace = Keyspace()
        self.scripts: dict[str, Script] = {}
        self.on_write: list[Callable[[], object]] = []
        self._interpreter = Interpreter(self._call)
        self._subscribers: list[Session] = []
        self._versions: dict[str, int] = {}  # of the keys that have ever been watched
        self._microseconds = 0
        self._lock = threading.RLock()  # sync code has an event loop in another thread

    def do(self, *words: str) -> Any:
        """The reply to one command that needs no connection."""
        with self._lock:
            self._microseconds = round(self.time() * 1e6)
            self.keyspace.now = self._microseconds // 1000
            try:
                return self._call(words[0], words[1:])
            except Refusal as refusal:
                return refusal

    def serve(self, session: Session, words: Sequence[str]) -> None:
        with self._lock:
            match words:
                case ["SUBSCRIBE", *channels]:
                    self._subscribers += [] if session.channels else [session]
                    for channel in channels:
                        session.channels.append(channel)
                        session.send(["subscribe", channel, len(session.channels)])
                case ["PING"] if session.channels:
                    session.send(["pong", ""])
                case _:
                    session.send(self._answer(session, words))

    def hang_up(self, session: Session) -> None:
        with self._lock:
            self._subscribers = [each for each in self._subscribers if each is not session]

    def _answer(self, session: Session, words: Sequence[str]) -> Any:
        match words:
            case ["WATCH", *keys]:
                session.watched |= {key: self._versions.setdefault(key, 0) for key in keys}
            case ["UNWATCH" | "DISCARD"]:
                session.watched, session.transaction = {}, None
            case ["MULTI"]:
                session.transaction = []
            case ["EXEC"]:
                queued, intact = (
                    session.transaction,
                    session.watched.items() <= self._versions.items(),
                )
                session.watched, session.transaction = {}, None
                return [self.do(*each) for each in queued or ()] if intact else None
            case _ if session.transaction is not None:
                session.transaction.append(words)
                return "QUEUED"
            case _:
                return self.do(*words)
        return "OK"

    def _call(self, name: str, words: Sequence[str]) -> Any:
        if (command := getattr(self.keyspace, name, None) or getattr(self, name, None)) is None:
            raise Refusal(f"ERR unknown command '{name}': this server has only what aiolocks needs")
        try:
            reply = command(*words)
        except ValueError:
            raise Refusal("ERR value is not an integer or out of range") from None
        if name in _WRITES:
            Keyspace.writes += 1
            for key in words if name == "DEL" else words[:1]:
                if key in self._versions:
                    self._versions[key] += 1
            for listener in self.on_write:
                listener()
        return reply

    # The commands that are about no key

    def TIME(self) -> list[str]:
        return [str(part) for part in divmod(self._microseconds, 10**6)]

    def PING(self) -> str:
        return "PONG"

    def INFO(self, *sections: str) -> str:
        return _INFO

    def PUBLISH(self, channel: str, message: str) -> int:
        listening = [each for each in self._subscribers if channel in each.channels]
        for session in listening:
            session.send(["message", channel, message])
        return len(listening)

    def SCRIPT(self, action: str, source: str = "") -> str:
        if action == "FLUSH":
            self.scripts.clear()
            return "OK"
        if action != "LOAD":
            raise Refusal(f"ERR unknown subcommand '{action}'")
        if (name := digest(source)) not in self.scripts:
            self.scripts[name] = self._interpreter.compile(source)
        return name

    def EVALSHA(self, name: str, count: str, *words: str) -> Any:
        if name not in self.scripts:
            raise Refusal("NOSCRIPT No matching script. Please use EVAL.")
        return self.scripts[name](words[: int(count)], words[int(count) :])
