"""Looking at other people's leases, and ending them."""

from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from .. import clock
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
from ..store.pipe import BATCH_SIZE
from ..store.replies import InLine, Inspection, RateInspection
from ..store.store import Answer, result
from .hold import Hold
from .request import Request
from .space import LockSpace

PAGE = 500  # waiters in one script call, during which Redis does nothing else
LINES_AT_ONCE = 4 * BATCH_SIZE  # this event loop's own locks queue up behind them

# The Redis keys to scan for, and the kind of thing that each stands for.
_EVERYTHING = ((CLAIM, CLAIM), (DEBOUNCE, LOCK), (LOCK, LOCK), (RATES + LOCK, RATES))
_CONTENDED = ((DEBOUNCE, LOCK), (WAITERS, LOCK), (RATES + WAITERS, RATES))


class Line(NamedTuple):
    shard: str
    key: str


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


async def find_all(space: LockSpace, kind: str) -> list[tuple[str, str]]:
    """Every name of that kind, after "" or RATES for its sort of shard.

    Each scan reads the whole database, so one wide pattern does for both sorts.
    """
    return [
        (sort, name.removeprefix(sort + kind))
        async for names in space.loop_state().store.scan_keys("", f"*{kind}*")
        for name in names
        for sort in ("", RATES)
        if name.startswith(sort + kind)
    ]


async def all_lines(space: LockSpace) -> list[Line]:
    return [
        Line(space.layout.shard(key) + sort, key) for sort, key in await find_all(space, WAITERS)
    ]


async def find_line(space: LockSpace, key: str) -> Line:
    is_rate = key.startswith(RATE_NAME_PREFIX) and _exists(await _look(space, key, RATES))
    return Line(space.layout.rate_shard(key) if is_rate else space.layout.shard(key), key)


async def fronts(space: LockSpace, lines: list[Line], most: int) -> dict[Line, list[InLine]]:
    """The first `most` waiters of each lane of each line, in order."""
    store = space.loop_state().store
    answers = {line: store.list_line(*line, most) for line in lines}
    return {line: await _rows(line, answer) for line, answer in answers.items()}


async def read_lines(
    space: LockSpace, lines: Iterable[Line]
) -> AsyncIterator[tuple[Line, list[InLine]]]:
    """All their waiters, in pages. Lines are read side by side, and share a script call's PAGE."""
    store, unread = space.loop_state().store, deque((line, "") for line in lines)
    while unread:
        wave = [unread.popleft() for _ in range(min(len(unread), LINES_AT_ONCE))]
        most = PAGE // min(len(wave), BATCH_SIZE)
        for line, answer in [(line, store.list_line(*line, most, after)) for line, after in wave]:
            rows = (await _rows(line, answer))[:most]
            if len(rows) == most:
                unread.append((line, rows[-1].ticket))
            yield line, rows


async def _whole(space: LockSpace, line: Line) -> list[InLine]:
    return [row async for _, rows in read_lines(space, [line]) for row in rows]


async def _rows(line: Line, answer: Answer[list[InLine]]) -> list[InLine]:
    if isinstance(outcome := await answer, Failure) and outcome.own:
        return []  # a damaged key has its warning, and must not hide the others
    return await result(answer, line.key)


async def count_out_of_line(space: LockSpace, key: str) -> int:
    """Debounced jobs count as waiting from when they are sent, but line up only behind a run."""
    if not key.startswith(DEBOUNCE):
        return 0
    waiting = (await _look(space, key, LOCK)).waiting
    return max(waiting - len(await _whole(space, await find_line(space, key))), 0)


async def skip(space: LockSpace, key: str, every: bool) -> list[InLine]:
    chosen = await to_skip(space, key, every)
    return await _take_out(space, key, space.loop_state().store.skip, chosen)


async def to_skip(space: LockSpace, key: str, every: bool) -> list[InLine]:
    """The absent job at the head, and with `every` all others that nobody has.

    A job that is parked behind them is left in its place: it will come when it is called.
    """
    line = await find_line(space, key)
    rows = await _whole(space, line) if every else (await fronts(space, [line], 1))[line]
    absent = [each for each in rows if each.state != "present"]
    first = next((each for each in absent if each.turn), rows[0] if rows else None)
    if every:
        return [each for each in absent if each.turn or not each.is_parked]
    return [each for each in absent if each is first]


async def drop(space: LockSpace, key: str, job_id: str | None) -> list[InLine]:
    rows = await _whole(space, await find_line(space, key))
    chosen = [each for each in rows if each.job_id is not None and job_id in (None, each.job_id)]
    return await _take_out(space, key, space.loop_state().store.drop, chosen)


async def _take_out(
    space: LockSpace, key: str, how: Callable[[str, str, str], Answer[bool]], rows: list[InLine]
) -> list[InLine]:
    # From the back, or each would get its turn, and be started, as the one before it went.
    line = await find_line(space, key)
    answers = [how(*line, each.id) for each in reversed(rows)][::-1]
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
    shard, asked = space.layout.shard(key), clock.monotonic()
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
