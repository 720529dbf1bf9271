"""Looking at the queues that jobs are parked for."""

from collections import Counter
from collections.abc import AsyncGenerator

from ..snapshot import Backlog
from ..store import survey
from ..store.layout import CALLS
from ..store.store import result
from . import operator
from .space import LockSpace

PAGE = 500


async def count_messages(space: LockSpace) -> dict[str, int]:
    """How many messages each queue has parked."""
    store, found = space.loop_state().store, {}
    for queue in {name for _, name in await operator.find_all(space, CALLS)}:
        answers = [store.list_messages(shard, queue, 0, 1) for shard in space.layout.all_shards]
        found[queue] = sum([(await result(answer)).total for answer in answers])
    return found


async def read_messages(
    space: LockSpace, queue: str, most: int = PAGE
) -> AsyncGenerator[tuple[str, str, bytes]]:
    """The shard, id and body of each, reading `most` at a time."""
    store = space.loop_state().store
    for shard in space.layout.all_shards:
        start = 0
        while ids := (await result(store.list_messages(shard, queue, start, most))).ids:
            start += len(ids)
            answers = [store.read_message(shard, each) for each in ids]
            for message_id, answer in zip(ids, answers, strict=True):
                if body := await result(answer):
                    yield shard, message_id, body


async def backlog(space: LockSpace) -> list[Backlog]:
    return await backlog_of(space, await operator.all_lines(space))


async def backlog_of(space: LockSpace, lines: list[operator.Line]) -> list[Backlog]:
    parked: Counter[str] = Counter()
    oldest: dict[str, float] = {}
    messages = Counter(await count_messages(space))
    async for _, rows in operator.read_lines(space, lines):
        for each in rows:
            if each.queue and each.is_parked:
                parked[each.queue] += 1
                oldest[each.queue] = max(oldest.get(each.queue, 0), each.waited)
            elif each.queue and each.state == "called":  # its call is stored as a message
                messages[each.queue] -= 1
    parked |= messages  # a message may be parked in no line
    return [
        Backlog(queue, count, oldest.get(queue, 0.0), await count_workers(space, queue) > 0)
        for queue, count in sorted(parked.items())
    ]


async def count_workers(space: LockSpace, queue: str) -> int:
    """PUBLISH says how many heard it on that node, and needs no right that locks do not."""
    heard = 0
    for endpoint in await survey.primaries(space.servers):
        async with survey.visit(space.servers, endpoint) as ask:
            heard += await ask("PUBLISH", space.layout.queue_channel(queue), "[]")
    return heard
