"""Looking at the queues that jobs are parked for."""

from typing import NamedTuple

from ..store import survey
from ..store.layout import CALLS
from ..store.store import result
from .space import LockSpace


class Sample(NamedTuple):
    """How many messages a queue has parked, and one of them."""

    size: int
    body: bytes


async def parked_messages(space: LockSpace) -> dict[str, Sample]:
    store, found = space.loop_state().store, {}
    for queue in {name async for names in store.scan_keys(CALLS, "*") for name in names}:
        answers = [store.peek(shard, queue) for shard in space.layout.shards]
        samples = [await result(answer) for answer in answers]
        found[queue] = Sample(sum(n for n, _ in samples), max((b for _, b in samples), key=len))
    return found


async def count_workers(space: LockSpace, queue: str) -> int:
    """PUBLISH says how many heard it on that node, and needs no right that locks do not."""
    heard = 0
    for endpoint in await survey.primaries(space.servers):
        async with survey.visit(space.servers, endpoint) as ask:
            heard += await ask("PUBLISH", space.layout.queue_channel(queue), "[]")
    return heard
