"""Looking at other people's leases, and ending them."""

from collections.abc import AsyncIterator
from time import monotonic

from ..errors import LockLost
from ..snapshot import Snapshot, read_holder
from ..store import survey
from ..store.layout import CLAIM, CLAIM_NAME_PREFIX, LOCK
from ..store.store import Answer, result
from .core import Core
from .hold import Hold


async def inspect(core: Core, key: str) -> tuple[str, Snapshot]:
    """The kind of thing that has this name, and its state."""
    shard, store = core.layout.shard(key), core.runtime().store
    if key.startswith(CLAIM_NAME_PREFIX):
        claim = await _snapshot(key, store.inspect(shard, CLAIM, key))
        if claim.holders:
            return CLAIM, claim
    return LOCK, await _snapshot(key, store.inspect(shard, LOCK, key))


async def scan(core: Core, pattern: str) -> AsyncIterator[Snapshot]:
    layout, store = core.layout, core.runtime().store
    await find_out_if_cluster(core)
    for kind in (LOCK, CLAIM):
        async for names in survey.scan_names(core.servers, layout.glob(kind, pattern)):
            keys = [layout.key_of(name, kind) for name in names]
            answers = [store.inspect(layout.shard(key), kind, key) for key in keys]
            for key, answer in zip(keys, answers, strict=True):
                snapshot = await _snapshot(key, answer)
                if snapshot.holders or snapshot.waiting:
                    yield snapshot


async def find_out_if_cluster(core: Core) -> None:
    """A plain URL may point to a cluster, which shows on the first operation."""
    await result(core.runtime().store.inspect(core.layout.shards[0], LOCK, ""))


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
    hold.since -= holder.age
    return hold


async def _snapshot(key: str, answer: Answer) -> Snapshot:
    holders, waiting = await result(answer, key)
    return Snapshot(key, tuple(map(read_holder, holders)), waiting)
