"""The one connection on which a process hears of grants, calls and alarms.

Notes only make things prompt. One that is lost is made good by the next heartbeat or poll.
"""

import asyncio
import json
import logging
from collections.abc import Callable, Iterable
from contextvars import Context
from typing import Any

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import ResponseError

from .. import clock
from ..trouble import Trouble
from .endpoint import ask, hang_up
from .servers import Servers
from .watchdog import Watchdog, within

log = logging.getLogger("aiolocks")

CONNECT_TIMEOUT = 2.0
PING_EVERY = 5.0
ASK_AGAIN_AFTER = 5.0  # when the server has refused


class Subscriber:
    def __init__(
        self,
        servers: Servers,
        channels: list[str],
        on_note: Callable[[list[Any]], None],
        on_subscribed: Callable[[], None],
        server_answered_since: Callable[[float], bool],
    ) -> None:
        self.task: asyncio.Task[None] | None = None
        self._servers = servers
        self._always = self._channels = channels
        self._on_note = on_note
        self._on_subscribed = on_subscribed
        self._server_answered_since = server_answered_since
        self._trouble = Trouble(f"the lack of wake-ups from Redis at {servers.address}")
        self._failing_since: float | None = None
        self._pinged = False
        self._watchdog = Watchdog(
            lambda: CONNECT_TIMEOUT if self._pinged else PING_EVERY + clock.lull()
        )
        self._pause = 0.0

    def start(self) -> None:
        if self.task is None or self.task.cancelled():
            loop = asyncio.get_running_loop()
            self.task = loop.create_task(self._run(), name="aiolocks wake-ups", context=Context())

    def listen_to(self, queues: Iterable[str]) -> None:
        """Set the extra channels. It is rare, so it simply reconnects."""
        self._channels = [*self._always, *sorted(set(queues))]
        self.reconnect()
        self.start()

    def reconnect(self) -> None:
        if self.task is not None and self.task.cancel():
            self.task = None
            self.start()

    async def close(self) -> None:
        if self.task is not None:
            self.task.cancel()
            await asyncio.wait([self.task])
        self._watchdog.stop()

    async def _run(self) -> None:
        while True:
            since = self._failing_since
            # Otherwise the whole server may be down, which the pipes report.
            fails_alone = since is not None and self._server_answered_since(since)
            try:
                await self._connect_and_listen()
            except Exception as error:  # a credential provider may raise anything
                cause = self._servers.explain(error)
                log.debug("no wake-ups for now: %s", cause)
                if self._failing_since is None:
                    self._failing_since = clock.monotonic()
                elif fails_alone and self._server_answered_since(self._failing_since):
                    self._warn(f"their connection fails ({cause})")
            await clock.sleep(self._pause)
            self._pause = min(2 * self._pause + 0.01, 0.5)

    async def _connect_and_listen(self) -> None:
        # A cluster sends every publication to every node, so any one will do.
        primary = await self._servers.primary_for(self._channels[0], CONNECT_TIMEOUT)
        connection = await primary.connect(CONNECT_TIMEOUT)
        try:
            await self._subscribe(connection)
            await self._listen(connection)
        except ResponseError as error:
            self._warn(
                f"it denies SUBSCRIBE to {self._channels[0]} ({self._servers.explain(error)}), "
                "and should allow the namespace's channels"
            )
            self._pause = ASK_AGAIN_AFTER
        finally:
            await hang_up(connection)

    async def _subscribe(self, connection: AbstractConnection) -> None:
        denial = None
        async with within(CONNECT_TIMEOUT):
            try:  # the script cannot report this, since it must not fail work already done
                await ask(connection, "PUBLISH", self._channels[0], "[]")
            except ResponseError as error:
                denial = self._servers.explain(error)
            await connection.send_command("SUBSCRIBE", *self._channels)
            confirmed = 0
            while confirmed < len(self._channels):
                reply: Any = await connection.read_response()
                confirmed += reply[0] == b"subscribe"
                self._handle(reply)
        self._pause, self._failing_since = 0.0, None
        if denial is None:
            self._trouble.ended()
        else:
            self._warn(f"it denies PUBLISH ({denial})")
        self._on_subscribed()

    async def _listen(self, connection: AbstractConnection) -> None:
        self._pinged = False
        while True:
            try:
                async with self._watchdog.watch():
                    while True:
                        reply: Any = await connection.read_response(disconnect_on_error=False)
                        self._watchdog.quiet_ticks, self._pinged = 0, False
                        self._handle(reply)
            except TimeoutError:
                if self._pinged:
                    raise
                self._pinged = True
                await connection.send_command("PING")

    def _handle(self, reply: list[Any]) -> None:
        if reply[0] == b"message":
            try:
                self._on_note(json.loads(reply[2]))
            except Exception:
                log.exception("ignored a message on %r that is not ours", reply[1])

    def _warn(self, cause: str) -> None:
        self._trouble.began(f"{cause}. Locks pass between processes slowly.")
