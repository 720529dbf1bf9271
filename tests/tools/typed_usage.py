"""Not run, but type-checked. Exactly the lines that are marked as wrong have to be refused."""

from typing import assert_type

from taskiq import InMemoryBroker

from aiolocks import Backoff, Lease, Locks, Lost, Skipped, current_lease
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
    assert_type(await job({}, 1), str)
    assert_type((await (await task.kiq(1, label="a")).wait_result()).return_value, bytes)
    locks.on("skipped")(lambda event: assert_type(event, Skipped))
    await job({}, "1")  # wrong
    await task.kiq("1")  # wrong
    locks.on("skip")  # wrong
    locks.unique(until="done")  # wrong
    async with locks.lock("k") as lease:
        return assert_type(lease, Lease).fence
