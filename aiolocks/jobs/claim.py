"""The claim of one dispatch of a unique job, from the send to the end of its last try."""

from collections.abc import Awaitable, Callable
from typing import Any

from ..leases.loop_state import LoopState
from ..leases.renewer import Heartbeat
from ..snapshot import Holder
from ..store.replies import Rival
from ..store.store import Answer, JobRef, result
from .rules import Unique

SENDING = "sending"
QUEUED = "queued"

# Given a job's id and queue, says whether the framework has lost or finished with it.
IsGone = Callable[[str, str], Awaitable[bool]]


class Claim:
    def __init__(
        self,
        loop_state: LoopState,
        rule: Unique,
        key: str,
        ref: JobRef,
        owner: str,
        parent: "Claim | None" = None,
    ) -> None:
        """`parent` is the claim of the running job that this dispatch succeeds."""
        self._parent = parent
        self.rule = rule
        self.key = key
        self.ref = ref
        self.ended = False
        self._loop_state = loop_state
        self._store = loop_state.store
        self._shard = loop_state.store.layout.shard(key)
        self._owner = owner
        self._ttl = 0.0
        self._heartbeat: Heartbeat | None = None

    async def take(self, ttl: float, is_gone: IsGone | None) -> Holder | None:
        """Claim the key and keep it alive. Returns the holder if another dispatch has it."""
        self._ttl = ttl
        replaces = self._parent.ref["id"] if self._parent else ""
        while (rival := await result(self._put(replaces), self.key)) is not None:
            holder, owner, queue = rival
            # A cooldown outlives its job, and one that is being sent is in no queue yet.
            if self.rule.until == "expired" or owner == SENDING or not (is_gone and queue):
                return holder
            if not await is_gone(holder.job_id or "", queue):
                return holder
            replaces = holder.token
        self._heartbeat = Heartbeat(
            self._loop_state.renewer, ttl, lambda: self._pass(self._owner, self._owner, ttl)
        )
        return None

    def _put(self, replaces: str) -> Answer[Rival | None]:
        return self._store.claim(self._shard, self.key, self.ref, self._owner, self._ttl, replaces)

    def leave_queued(self, due_in: float) -> Answer[Any]:
        """Nobody renews it from here on: it lasts `unique_for` from when the job is due."""
        return self._end(QUEUED, max(due_in, 0) + self.rule.unique_for)

    def free(self) -> Answer[Any]:
        if self._parent is not None and not self._parent.ended:
            self._parent._put(replaces=self.ref["id"])
        return self._end("", 0)

    def _end(self, owner: str, ttl: float) -> Answer[Any]:
        self.ended = True
        if self._heartbeat is not None:
            self._heartbeat.stop()
        return self._pass(self._owner if self._ttl else "", owner, ttl)

    def _pass(self, expected: str, owner: str, ttl: float) -> Answer[Any]:
        return self._store.pass_claim(self._shard, self.key, self.ref["id"], expected, owner, ttl)
