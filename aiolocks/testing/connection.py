"""A redis-py connection to a server in this process. Commands pass as lists, with no socket."""

import asyncio
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from typing import Any

from redis.asyncio import ConnectionPool, connection
from redis.exceptions import ConnectionError as RedisConnectionError

from .keyspace import Refusal
from .server import Server, Session

_numbers = count(1)


class Connection(connection.Connection):
    def __init__(self, *, server: Server, **settings: Any) -> None:
        super().__init__(**settings)
        self.server = server
        self.session: Session | None = None
        self._replies: deque[Any] = deque()

    @classmethod
    def pool(cls, server: Any, host: str = "") -> ConnectionPool:
        host = host or f"memory-{next(_numbers)}"
        return ConnectionPool(connection_class=cls, server=server, host=host, protocol=2)

    @property
    def is_connected(self) -> bool:
        return self.session is not None

    async def connect(self) -> None:
        if self.session is None:
            self._loop, self._arrived = asyncio.get_running_loop(), asyncio.Event()
            self.session = Session(self.receive)

    async def disconnect(self, *args: Any, **kwargs: Any) -> None:
        self.close()

    def close(self) -> None:
        session, self.session = self.session, None
        if session is not None:
            self.server.hang_up(session)
            self._replies.clear()
            self._arrived.set()

    def pack_command(self, *words: Any) -> list[Any]:
        encode: Any = self.encoder.encode
        name, *arguments = [str(encode(each), "latin-1") for each in words]
        return [name.split() + arguments]

    def pack_commands(self, commands: Iterable[Iterable[Any]]) -> list[Any]:
        return [self.pack_command(*words)[0] for words in commands]

    async def send_packed_command(self, command: Any, check_health: bool = True) -> None:
        await self.connect()
        assert self.session is not None
        await self.transmit(self.session, command)

    async def transmit(self, session: Session, commands: list[list[str]]) -> None:
        # Others get to run, or a caller in a loop would shut them out. That is before the command
        # and not after it, so that callers go on in the order in which they were served.
        await asyncio.sleep(0)
        if session is not self.session:
            raise RedisConnectionError("Connection closed by server.")
        for words in commands:
            self.server.serve(session, words)

    def receive(self, reply: Any) -> None:
        self._replies.append(reply)
        if asyncio._get_running_loop() is self._loop:
            self._arrived.set()
        else:
            with suppress(RuntimeError):  # the subscriber's loop has closed
                self._loop.call_soon_threadsafe(self._arrived.set)

    async def can_read_destructive(self) -> bool:
        return bool(self._replies)

    can_read = can_read_destructive  # as redis-py 8 calls it

    async def read_response(self, *args: Any, disconnect_on_error: bool = True, **_: Any) -> Any:
        try:
            while not self._replies:
                if self.session is None:
                    raise RedisConnectionError("Connection closed by server.")
                self._arrived.clear()
                await self._arrived.wait()
        except BaseException:
            if disconnect_on_error:
                await self.disconnect()
            raise
        if isinstance(reply := _as_parsed(self._replies.popleft()), Exception):
            raise reply
        return reply


def _as_parsed(reply: Any) -> Any:
    if isinstance(reply, str):
        return reply.encode("latin-1")
    if isinstance(reply, list):
        return [_as_parsed(each) for each in reply]
    parser: Any = connection.DefaultParser
    return parser.parse_error(str(reply)) if type(reply) is Refusal else reply
