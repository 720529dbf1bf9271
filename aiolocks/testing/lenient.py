"""The store under `bypass`: the real one, asked on terms that it always grants."""

from typing import Any

from ..store.replies import Rival
from ..store.store import Answer, Demand, Entry, JobRef, Store

_ENDLESS = 10**15  # as a limit; Lua still counts exactly up to it


class LenientStore(Store):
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
        """Any number may hold a lock, in any order."""
        if job is not None:
            job = job.copy()
            job.pop("order_timeout", None)
        return super().enter(shard, key, token, ttl, _ENDLESS, presence, ticket, job, chained)

    def reserve(self, shard: str, key: str, job: JobRef, grace: float) -> Answer[bool]:
        return self.dismiss(shard, key, job["id"], "left")

    def enter_rate(
        self, shard: str, key: str, token: str, ttl: float, demand: Demand, *rest: Any
    ) -> Answer[Entry]:
        endless = [(per, _ENDLESS, cost) for per, _, cost in demand]
        return super().enter_rate(shard, key, token, ttl, endless, *rest)

    def pause(self, shard: str, key: str, seconds: float) -> Answer[bool]:
        return super().pause(shard, key, 0)

    def claim(
        self, shard: str, key: str, job: JobRef, owner: str, ttl: float, replaces: str
    ) -> Answer[Rival | None]:
        """Each dispatch claims a key of its own, which lapses at once."""
        return super().claim(shard, job["id"], job, owner, 0, replaces)

    def check_debounce(
        self, shard: str, key: str, dispatch: str, job_id: str, *_: Any
    ) -> Answer[float | str]:
        """Each dispatch is the only one of a key of its own, which is quiet."""
        answer = super().check_debounce(shard, dispatch, dispatch, job_id, 0, 0, True, "")
        self.forget_debounce(shard, dispatch, dispatch)
        return answer
