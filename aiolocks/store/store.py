"""The operations of the state machine, for one event loop. The Lua files say what each does.

Each method queues its operation at once and returns a future of the result or of a `Failure`.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from itertools import count
from math import ceil
from typing import Any, TypedDict

from . import survey
from .failures import Failure
from .layout import LOCK, Layout
from .link import Link
from .servers import Servers

Answer = asyncio.Future[Any]

CLEAN_UP_FOR = 60.0  # how long a clean-up is tried, even after its caller was told that it failed


class JobRef(TypedDict, total=False):
    """A job as Redis knows it. `id` names the dispatch and `job_id` is the framework's own."""

    id: str
    name: str
    job_id: str
    queue: str
    patience: int
    stays_queued: bool


def ms(seconds: float) -> int:
    return ceil(seconds * 1000)


async def result(answer: Answer, key: str | None = None) -> Any:
    """The result, or LockUnavailable."""
    outcome = await answer
    if type(outcome) is Failure:
        raise outcome.error(key)
    return outcome


class Store:
    def __init__(self, servers: Servers, layout: Layout) -> None:
        self.servers = servers
        self.layout = layout
        self.loop = asyncio.get_running_loop()
        self.on_note: Callable[[list[Any]], None] = lambda note: None
        self.on_gap: Callable[[], None] = lambda: None  # notes may have been missed
        self.served: Callable[[], Sequence[str]] = tuple
        self.link = Link(servers, layout, self)
        self._serials = count(1)

    def new_token(self) -> str:
        """Unique, and its start tells Redis which process to wake."""
        return f"{self.link.caller}{next(self._serials)}"

    def submit(self, call: Sequence[Any], try_for: float = 0, body: bytes | None = None) -> Answer:
        return self.link.submit(call, None, try_for, body)

    def served_queues(self) -> Sequence[str]:
        return self.served()

    def receive(self, notices: list[list[Any]], bodies: Sequence[bytes]) -> None:
        for notice in notices:
            if notice[:1] == ["call"]:
                notice[-1] = bodies[notice[-1]]
            self.on_note(notice)

    def catch_up(self) -> None:
        self.on_gap()

    # Locks

    def enter(
        self,
        shard: str,
        key: str,
        token: str,
        ttl: float,
        limit: int,
        stay: float,
        ticket: str,
        job: JobRef | None,
    ) -> Answer:
        call = ("locks.enter", shard, key, token, ceil(ttl * 1000), limit, ceil(stay * 1000))
        return self.submit((*call, ticket, job) if job else (*call, ticket) if ticket else call)

    def renew(self, shard: str, key: str, token: str, ttl: float, exactly: bool) -> Answer:
        return self.submit(("locks.renew", shard, key, token, ms(ttl), exactly))

    def release(
        self,
        shard: str,
        key: str,
        token: str,
        place: str = "",
        keep_place: bool = False,
        heir: tuple[str, str, str] | None = None,
        time_left: float = 0,
    ) -> Answer:
        """Through an outage, it is tried for as long as the lease has `time_left`."""
        call = ("locks.release", shard, key, token, next(self._serials))
        more = (place or False, keep_place, heir or False) if place or heir else ()
        return self.submit(call + more, time_left + CLEAN_UP_FOR)

    def sweep(self, shard: str) -> Answer:
        return self.submit(("line.sweep", shard))

    # Places and calls

    def park(
        self,
        shard: str,
        key: str,
        token: str,
        job: JobRef,
        message_id: str,
        delay: float,
        body: bytes,
    ) -> Answer:
        place = (job["id"], job["queue"], message_id or False, ms(delay))
        return self.submit(
            ("places.park", shard, key, token, next(self._serials), *place), body=body
        )

    def reserve(self, shard: str, key: str, job: JobRef, grace: float) -> Answer:
        return self.submit(("places.reserve", shard, key, job, ms(grace)))

    def expect(self, shard: str, key: str, place: str, grace: float) -> Answer:
        return self.submit(("places.expect", shard, key, place, ms(grace) or False), CLEAN_UP_FOR)

    def dismiss(self, shard: str, key: str, place: str, gone: bool) -> Answer:
        return self.submit(("places.dismiss", shard, key, place, gone))

    def take(self, shard: str, queue: str, most: int) -> Answer:
        return self.submit(("calls.take", shard, queue, most))

    def share(self, shard: str, queue: str, message_id: str) -> Answer:
        return self.submit(("calls.share", shard, queue, message_id))

    # Messages

    def begin(self, shard: str, message_id: str, token: str, ttl: float, parked: bool) -> Answer:
        return self.submit(("messages.begin", shard, message_id, token, ms(ttl), parked))

    def go_on(self, shard: str, message_id: str, token: str, ttl: float) -> Answer:
        return self.submit(("messages.go_on", shard, message_id, token, ms(ttl)))

    def finish(
        self, shard: str, message_id: str, token: str, ran: bool, expect_copy: bool, hide: float
    ) -> Answer:
        call = ("messages.finish", shard, message_id, token, ran, expect_copy, ms(hide) or False)
        return self.submit(call, CLEAN_UP_FOR)

    def shelve(self, shard: str, message_id: str, job: JobRef, body: bytes) -> Answer:
        return self.submit(
            ("messages.shelve", shard, message_id, job["queue"], job["job_id"]), body=body
        )

    def forget(self, shard: str, message_id: str) -> Answer:
        return self.submit(("messages.forget", shard, message_id), CLEAN_UP_FOR)

    # Claims

    def claim(
        self, shard: str, key: str, job: JobRef, keeper: str, ttl: float, replaces: str
    ) -> Answer:
        return self.submit(("claims.claim", shard, key, job, keeper, ms(ttl), replaces))

    def pass_claim(
        self, shard: str, key: str, dispatch: str, expected: str, keeper: str, ttl: float
    ) -> Answer:
        call = ("claims.pass_claim", shard, key, dispatch, expected or False, keeper, ms(ttl))
        return self.submit(call, CLEAN_UP_FOR)

    # Operators

    def inspect(self, shard: str, kind: str, key: str) -> Answer:
        return self.submit(("operator.inspect", shard, kind, key))

    def list_line(self, shard: str, key: str, most: int) -> Answer:
        return self.submit(("operator.list_line", shard, key, most))

    def restore(self, shard: str, key: str, token: str) -> Answer:
        return self.submit(("operator.restore", shard, key, token))

    def force(self, shard: str, kind: str, key: str, tokens: list[str]) -> Answer:
        return self.submit(("operator.force", shard, kind, key, tokens, next(self._serials)))

    async def find_out_if_cluster(self) -> None:
        """A plain URL may point to a cluster, which shows on the first operation."""
        await result(self.inspect(self.layout.shards[0], LOCK, ""))

    async def describe_servers(self) -> list[survey.ServerInfo]:
        await self.find_out_if_cluster()
        return await survey.describe(self.servers)

    async def scan_keys(self, kind: str, pattern: str) -> AsyncIterator[list[str]]:
        await self.find_out_if_cluster()
        async for names in survey.scan_names(self.servers, self.layout.glob(kind, pattern)):
            yield [self.layout.key_of(name, kind) for name in names]
