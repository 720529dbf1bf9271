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
from redis.exceptions import NoPermissionError

from .servers import Servers, hang_up
from .watchdog import Watchdog

log = logging.getLogger("aiolocks")

CONNECT_TIMEOUT = 2.0
PING_EVERY = 5.0


class Subscriber:
    def __init__(
        self,
        servers: Servers,
        channels: list[str],
        on_note: Callable[[list[Any]], None],
        on_subscribed: Callable[[], None],
    ) -> None:
        self.task: asyncio.Task[None] | None = None
        self._servers = servers
        self._always = self._channels = channels
        self._on_note = on_note
        self._on_subscribed = on_subscribed
        self._watchdog = Watchdog()
        self._pause = 0.0

    def start(self) -> None:
        if self.task is None or self.task.cancelled():
            loop = asyncio.get_running_loop()
            self.task = loop.create_task(self._run(), name="aiolocks wake-ups", context=Context())

    def listen_to(self, queues: Iterable[str]) -> None:
        """Set the extra channels. It is rare, so it simply reconnects."""
        self._channels = [*self._always, *sorted(set(queues))]
        if self.task is not None:
            self.task.cancel()
            self.task = None
        self.start()

    async def close(self) -> None:
        if self.task is not None:
            self.task.cancel()
            await asyncio.wait([self.task])
        self._watchdog.stop()

    async def _run(self) -> None:
        while True:
            try:
                # A cluster sends every publication to every node, so any one will do.
                connection = await self._servers.connect(self._channels[0], CONNECT_TIMEOUT)
                try:
                    await self._listen(connection)
                finally:
                    await hang_up(connection)
            except NoPermissionError:
                log.warning(
                    "Redis at %s denies SUBSCRIBE to %s, so locks pass on slowly: allow the "
                    "namespace's channels in the ACL",
                    self._servers.address,
                    self._channels[0],
                )
                return
            except Exception as error:  # a credential provider may raise anything
                log.debug("no wake-ups for now: %s", self._servers.explain(error))
            await asyncio.sleep(self._pause)
            self._pause = min(2 * self._pause + 0.01, 0.5)

    async def _listen(self, connection: AbstractConnection) -> None:
        await connection.send_command("SUBSCRIBE", *self._channels)
        pinged = False
        while True:
            try:
                async with self._watchdog.watch(CONNECT_TIMEOUT if pinged else PING_EVERY):
                    while True:
                        reply: Any = await connection.read_response(disconnect_on_error=False)
                        self._watchdog.quiet_ticks = 0
                        self._handle(reply)
                        if pinged:
                            pinged = False
                            break
            except TimeoutError:
                if pinged:
                    raise
                pinged = True
                await connection.send_command("PING")

    def _handle(self, reply: list[Any]) -> None:
        if reply[0] == b"message":
            try:
                self._on_note(json.loads(reply[2]))
            except Exception:
                log.exception("ignored a message on %r that is not ours", reply[1])
        elif reply[0] == b"subscribe" and reply[2] == len(self._channels):
            self._pause = 0.0
            self._on_subscribed()
