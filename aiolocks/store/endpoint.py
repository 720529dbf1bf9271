"""One server's address and settings, taken from a URL or a client, and connections to it."""

import inspect
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urlparse

from redis.asyncio import ConnectionPool
from redis.asyncio.connection import AbstractConnection, Connection, SSLConnection, parse_url
from redis.exceptions import RedisError, ResponseError

from .watchdog import within

FAILURES = (RedisError, OSError)

# What says where to connect, and as whom. redis-py's other settings are about pools, retries,
# timeouts and the form of replies, for which a lock has rules of its own.
_SETTINGS = ("host", "port", "path", "db", "username", "password", "credential_provider")
_SETTING_PREFIXES = ("ssl_", "socket_keepalive", "socket_type", "client_name", "redis_connect")
_POOL_SETTINGS = ("connection_class", "connection_pool", "max_connections", "timeout")

# The parser's own message can quote a piece of the password.
_BAD_URL = (
    "the Redis address is not a valid URL: write redis://[user:password@]host[:port][/db], "
    "rediss://... or unix://..., with special characters in the password percent-encoded"
)


async def ask(connection: AbstractConnection, *command: str | bytes | int) -> Any:
    await connection.send_command(*command)
    return await connection.read_response()


async def hang_up(connection: AbstractConnection) -> None:
    with suppress(*FAILURES):
        await connection.disconnect(nowait=True)


def is_from_redis_py(kind: type) -> bool:
    return kind.__module__.startswith("redis.")


class Endpoint(NamedTuple):
    """What it takes to connect to one server."""

    connection_class: Any
    settings: dict[str, Any]
    epoch: int = 0  # of a primary that sentinels named; each failover raises it

    @classmethod
    def of(cls, connection_class: Any, settings: Mapping[str, Any]) -> Endpoint:
        """Raises ValueError for a setting that could not take effect."""
        known, kept = _redis_py_settings(connection_class), {}
        secure = issubclass(connection_class, SSLConnection)
        for name, value in settings.items():
            if name in known:
                if name in _SETTINGS or name.startswith(_SETTING_PREFIXES):
                    kept[name] = value
            elif name in _POOL_SETTINGS or (name == "ssl" and _is_on(value) == secure):
                pass
            elif not is_from_redis_py(connection_class):
                kept[name] = value
            elif name == "ssl" or (name.startswith("ssl_") and not secure):
                raise ValueError(
                    f"the Redis setting {name!r} would have no effect: TLS is chosen by "
                    "rediss:// in place of redis://, or by a client's ssl=True"
                )
            else:
                raise ValueError(f"the Redis setting {name!r} is unknown, and would have no effect")
        return cls(connection_class, kept)

    @classmethod
    def of_pool(cls, pool: ConnectionPool) -> Endpoint:
        return cls.of(pool.connection_class, pool.connection_kwargs)

    @classmethod
    def of_url(cls, url: str) -> Endpoint:
        try:
            parts = urlparse(url)
            settings: dict[str, Any] = dict(parse_url(url))
        except ValueError:
            raise ValueError(_BAD_URL) from None
        # redis-py takes a path that is no number for database 0.
        bad_database = parts.scheme != "unix" and not re.fullmatch(r"[/\d]*", parts.path)
        if bad_database or "@" in parts.fragment:
            raise ValueError(_BAD_URL)
        try:
            return cls.of(settings.get("connection_class", Connection), settings)
        except ValueError:
            if "@" in parts.query:  # what looks like a setting may be a piece of the password
                raise ValueError(_BAD_URL) from None
            raise

    @property
    def address(self) -> str:
        host, port = self.settings.get("host", "localhost"), self.settings.get("port", 6379)
        return str(self.settings.get("path") or f"{host}:{port}")

    def at(self, host: str, port: int, epoch: int = 0) -> Endpoint:
        return Endpoint(self.connection_class, {**self.settings, "host": host, "port": port}, epoch)

    async def connect(self, timeout: float) -> AbstractConnection:
        settings = dict(self.settings)
        name = settings.pop("client_name", None)
        connection: AbstractConnection = self.connection_class(
            **settings, protocol=2, socket_timeout=None, socket_connect_timeout=None
        )
        try:
            async with within(timeout):
                await connection.connect()  # type: ignore[no-untyped-call,unused-ignore]
                if name:
                    with suppress(ResponseError):  # only a label, which the least ACL denies
                        await ask(connection, "CLIENT", "SETNAME", name)
        except BaseException:
            await hang_up(connection)
            raise
        return connection


def _redis_py_settings(connection_class: type) -> set[str]:
    return {
        name
        for kind in connection_class.__mro__
        if is_from_redis_py(kind) and "__init__" in vars(kind)
        for name in inspect.signature(vars(kind)["__init__"]).parameters
    }


def _is_on(value: object) -> bool:
    return str(value).lower() not in ("false", "f", "no", "n", "0", "none")
