"""Not run, but type-checked. Exactly the lines that are marked as wrong have to be refused."""

from collections.abc import Mapping
from contextlib import AsyncExitStack
from datetime import timedelta
from typing import assert_type

from taskiq import InMemoryBroker

from aiolocks import Backoff, Lease, LockBusy, Locks, Lost, RetryAfter, Skipped, current_lease
from aiolocks.integrations.arq import LockMiddleware

locks, broker = Locks("redis://localhost"), InMemoryBroker()


@locks.unique("{n}")
@locks.without_overlapping(lambda n: n, backoff=Backoff(2))
async def job(ctx: dict[str, object], n: int) -> str:
    return current_lease().key


@broker.task
@locks.unique()
@locks.without_overlapping(backoff=[1, 5])
async def task(n: int, *, label: str = "") -> bytes:
    return b""


@LockMiddleware(locks)
class Settings:
    functions = [job]


@locks.on("skipped")
async def on_skip(event: Skipped) -> None:
    pass


@locks.on("skipped")  # wrong
def on_loss(event: Lost) -> None:
    pass


async def use() -> int:
    assert_type(await AsyncExitStack().enter_async_context(locks.lock("k")), Lease)
    assert_type(await job({}, 1), str)
    assert_type((await (await task.kiq(1, label="a")).wait_result()).return_value, bytes)
    locks.on("skipped")(lambda event: assert_type(event, Skipped))
    await job({}, "1")  # wrong
    await task.kiq("1")  # wrong
    locks.on("skip")  # wrong
    locks.unique(until="done")  # wrong
    async with locks.lock("k") as lease:
        return assert_type(lease, Lease).fence


@locks.debounced("{a}", quiet=2, max_delay=timedelta(minutes=1))
@locks.rate_limited("api", limit=lambda a: a, per=60, cost=lambda b: len(b))
@locks.without_overlapping(["x:{a}", "x:{b}"], limit=lambda a: a)
@locks.without_overlapping(lambda b: {b, b.lower()})
async def limited(ctx: dict[str, object], a: int, b: str) -> float:
    raise RetryAfter(timedelta(seconds=1))


async def use_flow_control(busy: LockBusy) -> int:
    assert_type(await limited({}, 1, "b"), float)
    assert_type(busy.retry_after, float | None)
    assert_type((await locks.inspect("rate:api")).windows[0].used, int)
    await locks.pause("api", 1.5)
    await limited({}, 1, 2)  # wrong
    locks.rate_limit("api", limit=5)  # wrong
    locks.rate_limit("api", limit=5, per=1, cost=0.5)  # wrong
    locks.rate_limited(limit=2.5, per=1)  # wrong
    locks.debounced(quiet=1, on_busy="skip")  # wrong
    async with locks.rate_limit("api", limit=5, per=1), locks.lock_all(["a", "b"]) as leases:
        return assert_type(leases, Mapping[str, Lease])["a"].fence


def use_from_sync_code() -> int:
    with locks.rate_limit("api", limit=5, per=1), locks.lock_all({"a", "b"}) as leases:
        assert_type(leases["a"], Lease)
    with locks.lock("k") as lease:
        return assert_type(lease, Lease).fence
