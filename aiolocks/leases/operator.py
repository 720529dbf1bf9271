"""Looking at other people's leases, and ending them."""

from collections.abc import AsyncIterator
from time import monotonic
from typing import Any

from ..errors import LockLost
from ..snapshot import Snapshot
from ..store.failures import Failure
from ..store.layout import CLAIM, CLAIM_NAME_PREFIX, LOCK, WAITERS
from ..store.replies import InLine, Inspection
from ..store.store import Answer, result
from .hold import Hold
from .request import Request
from .space import LockSpace


async def inspect(space: LockSpace, key: str) -> tuple[str, Snapshot]:
    """The kind of thing that has this name, and its state."""
    shard, store = space.layout.shard(key), space.loop_state().store
    if key.startswith(CLAIM_NAME_PREFIX):
        claim = await _snapshot(key, store.inspect(shard, key, CLAIM))
        if claim.holders:  # a lock of that name keeps the job's runs apart
            lock = await _snapshot(key, store.inspect(shard, key, LOCK))
            return CLAIM, Snapshot(key, claim.holders, lock.waiting)
    return LOCK, await _snapshot(key, store.inspect(shard, key, LOCK))


async def scan(
    space: LockSpace, pattern: str, only_contended: bool = False
) -> AsyncIterator[Snapshot]:
    store = space.loop_state().store
    kinds = [(WAITERS, LOCK)] if only_contended else [(CLAIM, CLAIM), (LOCK, LOCK)]
    claims = set()
    for found_by, kind in kinds:
        async for keys in store.scan_keys(found_by, pattern):
            answers = [store.inspect(space.layout.shard(key), key, kind) for key in keys]
            for key, answer in zip(keys, answers, strict=True):
                if isinstance(outcome := await answer, Failure) and outcome.own:
                    continue  # a damaged key has its warning, and must not hide the others
                snapshot = await _snapshot(key, answer)
                if (snapshot.holders or snapshot.waiting) and key not in claims:
                    yield snapshot
                    if kind == CLAIM:
                        claims.add(key)


async def line(space: LockSpace, key: str, most: int) -> list[InLine]:
    """The first waiters of each lane, in the order of the line."""
    return await result(space.loop_state().store.list_line(space.layout.shard(key), key, most), key)


async def force_release(space: LockSpace, key: str, token: str | None) -> Snapshot:
    """Returns the holders that it removed."""
    kind, seen = await inspect(space, key)
    holders = tuple(holder for holder in seen.holders if token in (None, holder.token))
    tokens = [holder.token for holder in holders]
    store = space.loop_state().store
    if tokens and not await result(store.force(space.layout.shard(key), key, kind, tokens), key):
        holders = ()
    return Snapshot(key, holders, seen.waiting)


async def restore(space: LockSpace, key: str, token: str, **terms: Any) -> Hold:
    """`terms` are further fields of its Request."""
    if not isinstance(token, str):
        raise TypeError(f"token must be a str, not {type(token).__name__}")
    shard, asked = space.layout.shard(key), monotonic()
    found = await result(space.loop_state().store.restore(shard, key, token), key)
    if not found:
        raise LockLost(f"token {token!r} does not hold the lock {key!r}", key, f"token {token}")
    ttl, holder = found
    request = Request(key, shard, ttl, **terms)
    hold = Hold(space, request, token, holder.fence, asked - holder.age, asked + holder.time_left)
    hold.begin(waited=None)
    return hold


async def _snapshot(key: str, answer: Answer[Inspection]) -> Snapshot:
    return Snapshot(key, *await result(answer, key))
