"""The operations of the state machine, for one event loop. The Lua files say what each does.

Each method queues its operation at once, and returns a future of the result or of a `Failure`.
"""

from collections.abc import AsyncIterator, Callable, Sequence
from functools import lru_cache
from itertools import count
from math import ceil
from typing import Any, Literal, Protocol, TypedDict

from . import replies, survey
from .failures import Failure
from .layout import LOCK, LONGEST, Layout
from .link import Link
from .pipe import Answer as Answer
from .replies import (
    Busy,
    InLine,
    Inspection,
    MessageState,
    Page,
    RateInspection,
    Recipient,
    Restored,
    Rival,
)
from .script import CHAINED
from .servers import Servers

Entry = int | Busy | Literal["dropped"] | None
Demand = Sequence[tuple[int, int, int]]  # per, limit and cost
Absence = Literal["delayed", "gone", "left"]  # places.dismiss says what each means

CLEAN_UP_FOR = 60.0  # how long a clean-up is tried, even after its caller was told that it failed


class JobRef(TypedDict, total=False):
    """A job as Redis knows it. `id` names the dispatch and `job_id` is the framework's own."""

    id: str
    name: str
    job_id: str
    queue: str
    order_timeout: int  # in milliseconds; only an ordered job has one
    stays_queued: bool
    resumed: bool  # it was admitted before, so a full server lets it go on


class Client(Recipient, Protocol):
    def served_queues(self) -> Sequence[str]: ...
    def catch_up(self) -> None: ...


@lru_cache(maxsize=64)  # nearly all are the same few
def ms(seconds: float) -> int:
    """Any duration, even one that a job or a broker made up, as one that Redis takes."""
    return ceil(min(seconds, LONGEST) * 1000) if seconds > 0 else 0


async def result[T](answer: Answer[T], key: str | None = None) -> T:
    """The result, or LockUnavailable."""
    outcome = await answer
    if isinstance(outcome, Failure):
        raise outcome.error(key)
    return outcome


class Store:
    def __init__(self, servers: Servers, layout: Layout, client: Client) -> None:
        self.servers = servers
        self.layout = layout
        self.served_queues = client.served_queues
        self.catch_up = client.catch_up
        self._client = client
        self._serials = count(1)
        self.link = Link(servers, layout, self)
        self.loop = self.link.loop
        self._submit = self.link.submit

    def new_token(self) -> str:
        """Unique, and its start tells Redis which process to wake."""
        return f"{self.link.caller}{next(self._serials)}"

    def receive(self, notices: list[list[Any]], bodies: Sequence[bytes]) -> None:
        for notice in notices:
            replies.deliver(notice, bodies, self._client)

    # Locks

    def enter(
        self,
        shard: str,
        key: str,
        token: str,
        ttl: float,
        limit: int,
        presence: float,
        ticket: str,
        job: JobRef | None,
        chained: bool = False,
    ) -> Answer[Entry]:
        """The fence, where the waiter stands, or None if it has to ask again.

        If it is `chained`, it is tried only if the operation that was queued before it succeeds.
        """
        name = CHAINED + "locks.enter" if chained else "locks.enter"
        operation = (name, shard, key, token, ms(ttl), limit, ms(presence))
        if ticket or job:
            return self._submit((*operation, ticket or False, job or False), replies.entry)
        return self._submit(operation, replies.entry)

    def stay(
        self, shard: str, key: str, token: str, waiter_id: str, presence: float
    ) -> Answer[bool]:
        return self._submit(("waiting.stay", shard, key, token, waiter_id, ms(presence)))

    def renew(self, shard: str, key: str, token: str, ttl: float, exactly: bool) -> Answer[bool]:
        return self._submit(("locks.renew", shard, key, token, ms(ttl), exactly))

    def release(
        self,
        shard: str,
        key: str,
        token: str,
        waiter_id: str = "",
        back_in: float | None = None,
        time_left: float = 0,
    ) -> Answer[bool]:
        """Through an outage, it is tried for as long as the lease has `time_left`."""
        operation = ("locks.release", shard, key, token, next(self._serials))
        more = (waiter_id, back_in is not None and ms(back_in)) if waiter_id else ()
        return self._submit(operation + more, None, time_left + CLEAN_UP_FOR)

    def sweep(self, shard: str) -> Answer[float | None]:
        return self._submit(("line.sweep", shard), replies.seconds)

    # Rates

    def enter_rate(
        self,
        shard: str,
        key: str,
        token: str,
        ttl: float,
        demand: Demand,
        presence: float,
        ticket: str,
        job: JobRef | None,
        chained: bool,
    ) -> Answer[Entry]:
        name = CHAINED + "rates.enter" if chained else "rates.enter"
        terms = (ms(ttl), demand, ms(presence), ticket or False, job or False)
        return self._submit((name, shard, key, token, *terms), replies.entry)

    def give_back(
        self, shard: str, key: str, token: str, demand: Demand, waiter_id: str, keep: float | None
    ) -> Answer[bool]:
        room = (waiter_id or False, keep is not None and ms(keep))
        return self._clean_up("rates.give_back", shard, key, token, demand, *room)

    def start_charge(self, shard: str, key: str, token: str, demand: Demand) -> Answer[bool]:
        return self._submit(("rates.start", shard, key, token, demand))

    def pause(self, shard: str, key: str, seconds: float) -> Answer[bool]:
        return self._submit(("rates.pause", shard, key, ms(seconds), next(self._serials)))

    def inspect_rate(self, shard: str, key: str) -> Answer[RateInspection]:
        return self._submit(("rates.inspect", shard, key), replies.rate_inspection)

    def reset_rate(self, shard: str, key: str) -> Answer[bool]:
        return self._submit(("rates.reset", shard, key, next(self._serials)))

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
    ) -> Answer[bool]:
        place = (job["id"], job["queue"], message_id or False, ms(delay))
        operation = ("places.park", shard, key, token, next(self._serials), *place)
        return self._submit(operation, body=body)

    def reserve(self, shard: str, key: str, job: JobRef, grace: float) -> Answer[bool]:
        return self._submit(("places.reserve", shard, key, job, ms(grace)))

    def expect(self, shard: str, key: str, waiter_id: str, grace: float) -> Answer[bool]:
        return self._clean_up("places.expect", shard, key, waiter_id, ms(grace) or False)

    def keep_room(
        self, shard: str, key: str, token: str, waiter_id: str, seconds: float
    ) -> Answer[bool]:
        return self._clean_up("places.keep_room", shard, key, token, waiter_id, ms(seconds))

    def dismiss(self, shard: str, key: str, waiter_id: str, why: Absence) -> Answer[bool]:
        try_for = 0 if why == "delayed" else CLEAN_UP_FOR  # one that is delayed may be back by then
        return self._submit(("places.dismiss", shard, key, waiter_id, why), None, try_for)

    def is_called(self, shard: str, key: str, waiter_id: str) -> Answer[str | Literal[False]]:
        return self._submit(("places.is_called", shard, key, waiter_id))

    def unpark(self, shard: str, key: str, waiter_id: str) -> Answer[bool]:
        return self._submit(("places.unpark", shard, key, waiter_id))

    def tend_order(self, shard: str, queue: str, up_for: float) -> Answer[float | None]:
        return self._submit(("order.tend", shard, queue, ms(up_for)), replies.seconds)

    def fetch(self, shard: str, queue: str, message_id: str) -> Answer[bool]:
        return self._submit(("calls.fetch", shard, queue, message_id))

    def list_messages(self, shard: str, queue: str, start: int, most: int) -> Answer[Page]:
        return self._submit(("calls.list", shard, queue, start, most), replies.page)

    def read_message(self, shard: str, message_id: str) -> Answer[bytes | Literal[False]]:
        return self._submit(("calls.read", shard, message_id))

    def take(self, shard: str, queue: str, most: int, lull: int = 0) -> Answer[float | None]:
        return self._submit(("calls.take", shard, queue, most, lull), replies.seconds)

    def share(self, shard: str, queue: str, message_id: str) -> Answer[bool]:
        return self._submit(("calls.share", shard, queue, message_id))

    # Messages

    def begin(
        self, shard: str, message_id: str, token: str, ttl: float, parked: bool
    ) -> Answer[MessageState]:
        return self._submit(("messages.begin", shard, message_id, token, ms(ttl), parked))

    def renew_marker(self, shard: str, message_id: str, token: str, ttl: float) -> Answer[bool]:
        return self._submit(("messages.renew", shard, message_id, token, ms(ttl)))

    def finish(
        self, shard: str, message_id: str, token: str, ran: bool, expect_copy: bool, hide: float
    ) -> Answer[bool]:
        outcome = (ran, expect_copy, ms(hide) or False)
        return self._clean_up("messages.finish", shard, message_id, token, *outcome)

    def store_message(
        self, shard: str, message_id: str, job: JobRef, token: str, delay: float, body: bytes
    ) -> Answer[bool]:
        where = (job["queue"], job["job_id"], token or False, ms(delay))
        return self._submit(("messages.store", shard, message_id, *where), body=body)

    def forget(self, shard: str, message_id: str) -> Answer[bool]:
        return self._clean_up("messages.forget", shard, message_id)

    # Claims

    def claim(
        self, shard: str, key: str, job: JobRef, owner: str, ttl: float, replaces: str
    ) -> Answer[Rival | None]:
        operation = ("claims.claim", shard, key, job, owner, ms(ttl), replaces)
        return self._submit(operation, replies.rival)

    def pass_claim(
        self, shard: str, key: str, dispatch: str, expected: str, owner: str, ttl: float | None
    ) -> Answer[bool]:
        change = (expected or False, owner, ttl is not None and ms(ttl))
        return self._clean_up("claims.pass_claim", shard, key, dispatch, *change)

    # Debouncing

    def announce_debounce(self, shard: str, key: str, dispatch: str) -> Answer[bool]:
        return self._submit(("debounce.announce", shard, key, dispatch))

    def confirm_debounce(self, shard: str, key: str, dispatch: str, job_id: str) -> Answer[bool]:
        return self._clean_up("debounce.confirm", shard, key, dispatch, job_id)

    def check_debounce(
        self,
        shard: str,
        key: str,
        dispatch: str,
        job_id: str,
        quiet: float,
        max_delay: float,
        is_new: bool,
        token: str,
    ) -> Answer[float | str]:
        """The seconds that the job has to wait, or the id of the job that supersedes it."""
        terms = (job_id, ms(quiet), ms(max_delay), is_new, token or False)
        return self._submit(("debounce.check", shard, key, dispatch, *terms), replies.debounce)

    def forget_debounce(self, shard: str, key: str, dispatch: str) -> Answer[bool]:
        return self._clean_up("debounce.forget", shard, key, dispatch)

    # Operators

    def inspect(self, shard: str, key: str, kind: str) -> Answer[Inspection]:
        return self._submit(("operator.inspect", shard, key, kind), replies.inspection)

    def list_line(self, shard: str, key: str, most: int, after: str = "") -> Answer[list[InLine]]:
        return self._submit(("operator.list_line", shard, key, most, after or False), replies.line)

    def restore(self, shard: str, key: str, token: str) -> Answer[Restored | None]:
        return self._submit(("operator.restore", shard, key, token), replies.restored)

    def force(self, shard: str, key: str, kind: str, tokens: list[str]) -> Answer[bool]:
        return self._submit(("operator.force", shard, key, kind, tokens, next(self._serials)))

    def skip(self, shard: str, key: str, waiter_id: str) -> Answer[bool]:
        return self._submit(("operator.skip", shard, key, waiter_id, next(self._serials)))

    def drop(self, shard: str, key: str, waiter_id: str) -> Answer[bool]:
        return self._submit(("operator.drop", shard, key, waiter_id, next(self._serials)))

    async def find_out_if_cluster(self) -> None:
        """A plain URL may point to a cluster, which shows on the first operation."""
        await result(self.inspect(self.layout.shards[0], "", LOCK))

    async def describe_servers(self) -> list[survey.ServerInfo]:
        await self.find_out_if_cluster()
        return await survey.describe(self.servers)

    async def scan_keys(self, kind: str, pattern: str) -> AsyncIterator[list[str]]:
        await self.find_out_if_cluster()
        async for names in survey.scan_names(self.servers, self.layout.glob(kind, pattern)):
            yield [self.layout.key_of(name, kind) for name in names]

    def _clean_up(self, *operation: object) -> Answer[bool]:
        return self._submit(operation, None, CLEAN_UP_FOR)


MakeStore = Callable[[Servers, Layout, Client], Store]
