"""`without_overlapping`: at most `limit` runs at a time for each key, perhaps in order."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, Self

from ... import options
from ...leases.loop_state import LoopState
from ...leases.renewer import Heartbeat
from ...leases.request import Request
from ...leases.space import LockSpace
from ...store.store import Answer, JobRef, Store, ms, result
from ..dispatch import SEND_GRACE
from ..keys import Number, NumberSpec, Parameters
from ..rule import Arguments, Outcome, Permit, Rule, Send
from ..stamp import Keys


@dataclass(frozen=True, eq=False, kw_only=True)
class Overlap(Rule):
    decorator, kind, phase = "without_overlapping", "lock", 30
    has_lease = takes_lists = applies_to_direct_calls = True

    limit: NumberSpec
    max_hold: float | None
    order_timeout: float | None  # None if it is not ordered
    _limit: Number = field(default=None)  # type: ignore[assignment]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.order_timeout and (self.limit != 1 or self.when_busy.on_busy != "defer"):
            raise ValueError('ordered=True needs limit=1 and on_busy="defer"')
        if self.order_timeout and isinstance(self.spec, list | Set) and len(self.spec) > 1:
            raise ValueError(
                "ordered=True needs one key: put the others in a decorator of their own"
            )

    def for_function(self, name: str, parameters: Parameters, others: Sequence[Rule]) -> Self:
        if self.order_timeout and any(isinstance(o, Overlap) and o.order_timeout for o in others):
            raise TypeError(f"{name} has ordered=True twice, and a job has only one ordered key")
        limit = Number("limit", self.limit, options.holder_limit, parameters, name)
        return replace(super().for_function(name, parameters, others), _limit=limit)

    @property
    def needs_parking(self) -> bool:
        return self.order_timeout is not None  # the first in line may be behind all the slots

    needs_sender = needs_parking

    def render(self, arguments: Arguments) -> list[str]:
        self._limit.of(lambda: arguments.values)  # so that a bad one fails the dispatch
        keys = self.scoped_keys(arguments)
        if self.order_timeout and len(keys) > 1:
            raise ValueError(f"{arguments.job} is ordered, so it needs one key and not {len(keys)}")
        return keys

    async def on_send(self, send: Send, keys: Keys) -> None:
        if self.order_timeout and not (send.delay > 0 and send.held_back):
            ref = send.ref | JobRef(order_timeout=ms(self.order_timeout))
            send.permits.append(reservation := Reservation(send.loop_state, keys.current[0], ref))
            await result(reservation.answer, keys.current[0])

    def requests(
        self, space: LockSpace, keys: Keys, arguments: Callable[[], Arguments], ref: JobRef
    ) -> list[Request]:
        requests: list[Request] = []
        limit = self._limit.of(lambda: arguments().values)
        for key in keys.all:
            # Its place was taken under the key that it was sent with, so only that one has order.
            ordered = self.order_timeout and not requests and "job_id" in ref
            requests.append(
                Request(
                    key,
                    space.layout.shard(key),
                    self.ttl or space.ttl,
                    limit,
                    self.when_busy.on_busy == "defer",
                    self.max_hold,
                    ref | JobRef(order_timeout=ms(self.order_timeout or 0)) if ordered else ref,
                    former=key not in keys.current,
                    alias="" if self.shared else key.removeprefix(f"{arguments().job}:"),
                )
            )
        return requests

    def abandon(self, store: Store, keys: Keys, dispatch: str, vanished: bool) -> None:
        for key in keys.all:
            store.dismiss(store.layout.shard(key), key, dispatch, "gone" if vanished else "left")

    @classmethod
    def clear(cls, store: Store, keys: Keys, dispatch: str) -> None:
        for key in keys.all:
            store.dismiss(store.layout.shard(key), key, dispatch, "left")


class Reservation(Permit):
    """The place in line of an ordered job, while the job is being sent."""

    def __init__(self, loop_state: LoopState, key: str, ref: JobRef) -> None:
        self._store = store = loop_state.store
        self._place = (store.layout.shard(key), key, ref["id"])
        self.answer = store.reserve(self._place[0], key, ref, SEND_GRACE)
        self._heartbeat = Heartbeat(
            loop_state.renewer, SEND_GRACE, lambda grace: store.expect(*self._place, grace)
        )

    def end(self, outcome: Outcome) -> Answer[Any]:
        self._heartbeat.stop()
        if outcome == "over":
            return self._store.release(*self._place, waiter_id=self._place[2])
        return self._store.expect(*self._place, 0)
