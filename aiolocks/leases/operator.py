"""Looking at other people's leases, and ending them."""

from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from time import monotonic
from typing import Any

from ..errors import LockLost
from ..snapshot import Snapshot
from ..store.failures import Failure
from ..store.layout import (
    CLAIM,
    CLAIM_NAME_PREFIX,
    DEBOUNCE,
    LOCK,
    RATE_NAME_PREFIX,
    RATES,
    WAITERS,
)
from ..store.replies import InLine, Inspection, RateInspection
from ..store.store import Answer, result
from .hold import Hold
from .request import Request
from .space import LockSpace

PAGE = 200

# The Redis keys to scan for, and the kind of thing that each stands for.
_EVERYTHING = ((CLAIM, CLAIM), (DEBOUNCE, LOCK), (LOCK, LOCK), (RATES + LOCK, RATES))
_LINES = ((WAITERS, LOCK), (RATES + WAITERS, RATES))
_CONTENDED = ((DEBOUNCE, LOCK), *_LINES)


async def inspect(space: LockSpace, key: str) -> tuple[str, Snapshot]:
    """The kind of thing that has this name, and its state. A lock is the last that it may be."""
    if key.startswith(RATE_NAME_PREFIX) and _exists(rate := await _look(space, key, RATES)):
        return RATES, rate
    lock = await _look(space, key, LOCK)
    if key.startswith(CLAIM_NAME_PREFIX) and (claim := await _look(space, key, CLAIM)).holders:
        return CLAIM, replace(claim, waiting=lock.waiting)  # that lock keeps the job's runs apart
    return LOCK, lock


async def scan(
    space: LockSpace, pattern: str, only_contended: bool = False
) -> AsyncIterator[Snapshot]:
    store, shown = space.loop_state().store, set()
    for found_by, kind in _CONTENDED if only_contended else _EVERYTHING:
        async for keys in store.scan_keys(found_by, pattern):
            for key, answer in [(key, _ask(space, key, kind)) for key in keys]:
                if isinstance(outcome := await answer, Failure) and outcome.own:
                    continue  # a damaged key has its warning, and must not hide the others
                snapshot = _snapshot(key, await result(answer, key))
                if _exists(snapshot) and (kind == RATES or key not in shown):
                    yield snapshot
                    if found_by in (CLAIM, DEBOUNCE):  # each has a lock of the same name
                        shown.add(key)


async def contended_keys(space: LockSpace) -> AsyncIterator[str]:
    for found_by, _ in _LINES:
        async for keys in space.loop_state().store.scan_keys(found_by, "*"):
            for key in keys:
                yield key


async def _shard_of_line(space: LockSpace, key: str) -> str:
    is_rate = key.startswith(RATE_NAME_PREFIX) and _exists(await _look(space, key, RATES))
    return space.layout.rate_shard(key) if is_rate else space.layout.shard(key)


async def line(space: LockSpace, key: str, most: int, after: str = "") -> list[InLine]:
    """The first `most` waiters of each lane whose tickets come `after` that one, in order."""
    store = space.loop_state().store
    rows = await store.list_line(await _shard_of_line(space, key), key, most, after)
    if isinstance(rows, Failure):
        if rows.own:
            return []  # a damaged key has its warning, and must not hide the others
        raise rows.error(key)
    return rows


async def whole_line(space: LockSpace, key: str) -> AsyncIterator[InLine]:
    after = ""
    while rows := (await line(space, key, PAGE, after))[:PAGE]:
        for row in rows:
            yield row
        after = rows[-1].ticket
        if len(rows) < PAGE:
            return


async def count_out_of_line(space: LockSpace, key: str) -> int:
    """Debounced jobs count as waiting from when they are sent, but line up only behind a run."""
    if not key.startswith(DEBOUNCE):
        return 0
    waiting = (await _look(space, key, LOCK)).waiting
    return max(waiting - sum([1 async for _ in whole_line(space, key)]), 0)


async def skip(space: LockSpace, key: str, every: bool) -> list[InLine]:
    chosen = await to_skip(space, key, every)
    return await _take_out(space, key, space.loop_state().store.skip, chosen)


async def to_skip(space: LockSpace, key: str, every: bool) -> list[InLine]:
    """The absent job at the head, and with `every` all others that nobody has.

    A job that is parked behind them is left in its place: it will come when it is called.
    """
    rows = [each async for each in whole_line(space, key)] if every else await line(space, key, 1)
    absent = [each for each in rows if each.state != "present"]
    first = next((each for each in absent if each.turn), rows[0] if rows else None)
    if every:
        return [each for each in absent if each.turn or not each.is_parked]
    return [each for each in absent if each is first]


async def drop(space: LockSpace, key: str, job_id: str | None) -> list[InLine]:
    jobs = [each async for each in whole_line(space, key) if each.job_id is not None]
    chosen = [each for each in jobs if job_id in (None, each.job_id)]
    return await _take_out(space, key, space.loop_state().store.drop, chosen)


async def _take_out(
    space: LockSpace, key: str, how: Callable[[str, str, str], Answer[bool]], rows: list[InLine]
) -> list[InLine]:
    # From the back, or each would get its turn, and be started, as the one before it went.
    shard = await _shard_of_line(space, key)
    answers = [how(shard, key, each.id) for each in reversed(rows)][::-1]
    return [each for each, answer in zip(rows, answers, strict=True) if await result(answer, key)]


async def force_release(space: LockSpace, key: str, token: str | None) -> Snapshot:
    """Returns the holders that it removed or, for a rate, the charges and the pause."""
    kind, seen = await inspect(space, key)
    if kind == RATES and token is None:
        await result(space.loop_state().store.reset_rate(space.layout.rate_shard(key), key), key)
        return seen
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


def _ask(space: LockSpace, key: str, kind: str) -> Answer[Any]:
    store = space.loop_state().store
    if kind == RATES:
        return store.inspect_rate(space.layout.rate_shard(key), key)
    return store.inspect(space.layout.shard(key), key, kind)


async def _look(space: LockSpace, key: str, kind: str) -> Snapshot:
    return _snapshot(key, await result(_ask(space, key, kind), key))


def _snapshot(key: str, found: Inspection | RateInspection) -> Snapshot:
    if isinstance(found, RateInspection):
        return Snapshot(key, (), found.waiting, found.windows, found.paused_for)
    return Snapshot(key, *found)


def _exists(snapshot: Snapshot) -> bool:
    return snapshot.in_use or snapshot.waiting > 0
