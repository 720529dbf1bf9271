"""`unique`: a dispatch is dropped while another has the claim on its key."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ... import clock
from ...leases.renewer import Heartbeat
from ...leases.request import Request
from ...leases.space import LockSpace
from ...store.layout import CLAIM_NAME_PREFIX
from ...store.replies import QUEUED, RETURNED, SENDING, Rival
from ...store.store import Answer, JobRef, Store, result
from ..dispatch import SEND_GRACE
from ..rule import Arguments, Drop, Outcome, Permit, Queued, Rule, Send, Start, Step
from ..stamp import Keys

Until = Literal["finished", "started", "expired", "tick"]
OnDuplicate = Literal["skip", "raise", "existing"]

FIRST_PAUSE, LONGEST_PAUSE = 0.001, 0.05  # between looks at a send that is in progress


@dataclass(frozen=True, eq=False, kw_only=True)
class Unique(Rule):
    decorator, kind, phase = "unique", "claim", 10
    drops_duplicates = True
    can_block = False

    until: Until
    unique_for: float
    on_duplicate: OnDuplicate

    @property
    def needs_sender(self) -> bool:
        return True

    @property
    def outlives_job(self) -> bool:
        return self.until in ("expired", "tick")

    @property
    def lasts(self) -> float:
        """From when the job is due. A tick's claim also has to meet a sender whose clock lags."""
        return self.unique_for * (2 if self.until == "tick" else 1)

    def definition(self, job: str, sent: Sequence[str]) -> tuple[object, ...]:
        return *super().definition(job, sent), self.until == "tick" and self.unique_for

    def render(self, arguments: Arguments) -> list[str]:
        tick = f"@{arguments.due_at // self.unique_for:.0f}" if self.until == "tick" else ""
        return [f"{CLAIM_NAME_PREFIX}{self.identity(arguments)}{tick}"]

    async def on_send(self, send: Send, keys: Keys) -> Drop | None:
        (key,) = keys.current
        running = (each for each in send.sender_permits if isinstance(each, Claim))
        parent = next((each for each in running if each.can_be_handed_to(self, key)), None)
        send.permits.append(claim := Claim(self, send, key, SENDING, SEND_GRACE, parent))
        return self._drop(key, await claim.take())

    async def on_start(self, start: Start, keys: Keys) -> Drop | None:
        stamp, store = start.stamp, start.loop_state.store
        for key in keys.all:
            claim = Claim(self, start, key, start.token, start.ttl)
            if not stamp.granted:
                start.permits.append(claim)
                if (rival := await claim.take()) is not None:
                    return self._drop(key, rival)
                if self.outlives_job:
                    claim.end(Queued())
            elif self.outlives_job:  # its arrival shows that the send has succeeded
                where = (store.layout.shard(key), key, stamp.dispatch)
                store.pass_claim(*where, SENDING, QUEUED, self.lasts)
            else:
                start.permits.append(claim)
                if self.until == "finished":
                    await claim.take_if_free()
        stamp.granted = True
        return None

    def requests(
        self, space: LockSpace, keys: Keys, arguments: Callable[[], Arguments], ref: JobRef
    ) -> list[Request]:
        # A claim can lapse or be handed on, so it takes a lock of that name to keep runs apart.
        if self.until != "finished":
            return []
        shard = space.layout.shard
        return [Request(key, shard(key), space.ttl, job=ref, silent=True) for key in keys.all]

    def abandon(self, store: Store, keys: Keys, dispatch: str, vanished: bool) -> None:
        if not self.outlives_job:
            self.clear(store, keys, dispatch)

    @classmethod
    def clear(cls, store: Store, keys: Keys, dispatch: str) -> None:
        for key in keys.all:
            store.pass_claim(store.layout.shard(key), key, dispatch, "", "", 0)
            store.dismiss(store.layout.shard(key), key, dispatch, "left")

    def _drop(self, key: str, rival: Rival | None) -> Drop | None:
        return rival and Drop(key, "duplicate", rival.holder, rival.queue, self.on_duplicate)


class Claim(Permit):
    """The claim of one dispatch, while a sender or a pick-up is its `owner`.

    `parent` is the claim of the running job that this dispatch succeeds.
    """

    def __init__(
        self,
        rule: Unique,
        step: Step,
        key: str,
        owner: str,
        ttl: float,
        parent: Claim | None = None,
    ) -> None:
        self._rule = rule
        self._key = key
        self._ref = step.ref
        self._is_gone = step.is_gone
        self._renewer = step.loop_state.renewer
        self._store = step.loop_state.store
        self._shard = step.space.layout.shard(key)
        self._owner = owner
        self._ttl = ttl
        self._parent = parent
        self._heartbeat: Heartbeat | None = None
        # "unasked": an earlier owner may still have it, on this dispatch's behalf.
        self._state: Literal["unasked", "ours", "ended"] = "unasked"

    def can_be_handed_to(self, rule: Unique, key: str) -> bool:
        same = self._rule is rule and self._key == key
        return same and rule.until == "finished" and self._state == "ours"

    async def take(self) -> Rival | None:
        """Claim the key and keep it alive, or return the dispatch that really has it."""
        replaces, pause = self._parent._ref["id"] if self._parent else "", FIRST_PAUSE
        while (rival := await self.take_if_free(replaces)) is not None:
            if rival.owner == SENDING:  # which may yet fail, and whose job cannot be looked up
                await clock.sleep(pause)
                pause = min(2 * pause, LONGEST_PAUSE)
            elif not self._rule.outlives_job and self._is_gone and await self._is_gone(rival):
                replaces = rival.holder.token
            else:
                self._state = "ended"
                return rival
        return None

    async def take_if_free(self, replaces: str = "") -> Rival | None:
        self._state = "ours"  # as it may be, even if no reply comes
        if (rival := await result(self._put(replaces), self._key)) is None:
            self._heartbeat = Heartbeat(self._renewer, self._ttl, self._renew)
        return rival

    async def confirm(self) -> None:
        if self._rule.until == "started" and (answer := self.end("over")) is not None:
            await result(answer, self._key)

    def end(self, outcome: Outcome) -> Answer[Any] | None:
        state, self._state = self._state, "ended"
        if state == "ended":
            return None
        if self._heartbeat is not None:
            self._heartbeat.stop()
            self._heartbeat = None
        expected = self._owner if state == "ours" else ""
        if outcome != "over":  # nobody renews it from here on
            owner = QUEUED if self._owner == SENDING else RETURNED
            return self._pass(expected, owner, max(outcome.due_in, 0) + self._rule.lasts)
        if self._parent is not None and self._parent._state == "ours":
            self._parent._put(replaces=self._ref["id"])
        return self._pass(expected, "", 0)

    def _put(self, replaces: str) -> Answer[Rival | None]:
        return self._store.claim(
            self._shard, self._key, self._ref, self._owner, self._ttl, replaces
        )

    def _renew(self, ttl: float) -> None:
        self._pass(self._owner, self._owner, ttl)

    def _pass(self, expected: str, owner: str, ttl: float) -> Answer[bool]:
        return self._store.pass_claim(self._shard, self._key, self._ref["id"], expected, owner, ttl)
