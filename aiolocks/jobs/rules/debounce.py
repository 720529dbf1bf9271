"""`debounced`: of a burst of dispatches only the last runs, once its key has gone quiet."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...leases.request import Request
from ...leases.space import LockSpace
from ...store.layout import DEBOUNCE
from ...store.store import Answer, JobRef, Store, result
from ..rule import Arguments, Drop, Outcome, Permit, Rule, Send, Start, Wait
from ..stamp import Keys


@dataclass(frozen=True, eq=False, kw_only=True)
class Debounce(Rule):
    decorator, kind, phase = "debounced", "debounce", 20
    drops_duplicates = has_lease = True

    quiet: float
    max_delay: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_delay < self.quiet:
            raise ValueError(f"max_delay must not be below quiet: {self.max_delay} < {self.quiet}")

    @property
    def needs_sender(self) -> bool:
        return True

    def render(self, arguments: Arguments) -> list[str]:
        return [DEBOUNCE + self.identity(arguments)]

    async def on_send(self, send: Send, keys: Keys) -> None:
        store, (key,) = send.loop_state.store, keys.current
        send.permits.append(announcement := _Announcement(store, key, send.ref))
        await result(announcement.answer, key)

    async def on_start(self, start: Start, keys: Keys) -> Wait | Drop | None:
        start.permits.append(candidate := _Candidate(self, start, keys.all[0]))
        verdict = await candidate.check(token="")
        start.stamp.granted = True  # Redis knows it now, however it was sent
        return verdict

    def requests(
        self, space: LockSpace, keys: Keys, arguments: Callable[[], Arguments], ref: JobRef
    ) -> list[Request]:
        return [
            Request(
                key,
                space.layout.shard(key),
                space.ttl,
                job=ref,
                former=key not in keys.current,
                implied=True,
            )
            for key in keys.all
        ]

    @classmethod
    def clear(cls, store: Store, keys: Keys, dispatch: str) -> None:
        for key in keys.all:
            store.forget_debounce(store.layout.shard(key), key, dispatch)
            store.dismiss(store.layout.shard(key), key, dispatch, "left")


class _Announcement(Permit):
    """A dispatch while it is being sent. It supersedes nothing until it has been."""

    def __init__(self, store: Store, key: str, ref: JobRef) -> None:
        self._store = store
        self._where = (store.layout.shard(key), key, ref["id"])
        self._job_id = ref["job_id"]
        self.answer = store.announce_debounce(*self._where)

    def end(self, outcome: Outcome) -> Answer[Any]:
        if outcome == "over":
            return self._store.forget_debounce(*self._where)
        return self._store.confirm_debounce(*self._where, self._job_id)


class _Candidate(Permit):
    """A dispatch at a worker, which may be superseded until the moment that it starts."""

    def __init__(self, rule: Debounce, start: Start, key: str) -> None:
        self._store = store = start.loop_state.store
        self._where = (store.layout.shard(key), key, start.ref["id"])
        self._terms = (start.ref["job_id"], rule.quiet, rule.max_delay, not start.stamp.granted)
        self._token = start.token

    async def check(self, token: str) -> Wait | Drop | None:
        shard, key, dispatch = self._where
        answer = self._store.check_debounce(shard, key, dispatch, *self._terms, token)
        found = await result(answer, key)
        if isinstance(found, str):
            return Drop(key, "superseded", f"job {found!r}", rival_job_id=found)
        return Wait(key, "debounced", found) if found else None

    async def confirm(self) -> Wait | Drop | None:
        return await self.check(self._token)

    def end(self, outcome: Outcome) -> Answer[Any] | None:
        return self._store.forget_debounce(*self._where) if outcome == "over" else None
