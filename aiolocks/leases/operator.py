"""Looking at other people's leases, and ending them."""

from collections.abc import AsyncIterator
from time import monotonic
from typing import NamedTuple

from ..errors import LockLost
from ..snapshot import Snapshot, read_holder
from ..store.layout import CLAIM, CLAIM_NAME_PREFIX, LOCK, WAITERS
from ..store.store import Answer, result
from .core import Core
from .hold import Hold


class InLine(NamedTuple):
    state: str
    process: str | None
    job: str | None
    job_id: str | None
    queue: str | None
    waited: float


async def inspect(core: Core, key: str) -> tuple[str, Snapshot]:
    """The kind of thing that has this name, and its state."""
    shard, store = core.layout.shard(key), core.runtime().store
    if key.startswith(CLAIM_NAME_PREFIX):
        claim = await _snapshot(key, store.inspect(shard, CLAIM, key))
        if claim.holders:
            return CLAIM, claim
    return LOCK, await _snapshot(key, store.inspect(shard, LOCK, key))


async def scan(core: Core, pattern: str, only_contended: bool = False) -> AsyncIterator[Snapshot]:
    store = core.runtime().store
    for found_by, kind in [(WAITERS, LOCK)] if only_contended else [(LOCK, LOCK), (CLAIM, CLAIM)]:
        async for keys in store.scan_keys(found_by, pattern):
            answers = [store.inspect(core.layout.shard(key), kind, key) for key in keys]
            for key, answer in zip(keys, answers, strict=True):
                snapshot = await _snapshot(key, answer)
                if snapshot.holders or snapshot.waiting:
                    yield snapshot


async def line(core: Core, key: str, most: int) -> list[InLine]:
    """The first waiters of each lane, in the order of the line."""
    rows = await result(core.runtime().store.list_line(core.layout.shard(key), key, most), key)
    return [
        InLine(state, process or None, job or None, job_id or None, queue or None, waited / 1000)
        for _, state, process, job, job_id, queue, waited in sorted(rows, key=lambda r: int(r[0]))
    ]


async def force_release(core: Core, key: str, token: str | None) -> Snapshot:
    """Returns the holders that it removed."""
    kind, seen = await inspect(core, key)
    holders = tuple(holder for holder in seen.holders if token in (None, holder.token))
    tokens = [holder.token for holder in holders]
    store = core.runtime().store
    if tokens and not await result(store.force(core.layout.shard(key), kind, key, tokens), key):
        holders = ()
    return Snapshot(key, holders, seen.waiting)


async def restore(core: Core, key: str, token: str) -> Hold:
    if not isinstance(token, str):
        raise TypeError(f"token must be a str, not {type(token).__name__}")
    shard, asked = core.layout.shard(key), monotonic()
    found = await result(core.runtime().store.restore(shard, key, token), key)
    if not found:
        raise LockLost(f"token {token!r} does not hold the lock {key!r}", key, f"token {token}")
    holder = read_holder(found[1])
    hold = Hold(core, shard, key, token, holder.fence, found[0] / 1000, asked)
    hold.expires = asked + holder.time_left
    hold.name = hold  # the original may be kept in this loop too
    hold.since -= holder.age
    return hold


async def _snapshot(key: str, answer: Answer) -> Snapshot:
    holders, waiting = await result(answer, key)
    return Snapshot(key, tuple(map(read_holder, holders)), waiting)
