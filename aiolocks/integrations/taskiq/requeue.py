"""Giving parked messages back to a broker: for a rollback, or a queue that has moved."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from taskiq import AsyncBroker, TaskiqMessage

from ...errors import LockUnavailable
from ...jobs.stamp import Stamp, new_id
from ...leases import queues
from ...leases.acquire import line_of
from ...leases.space import LockSpace
from ...store.replies import QUEUED, RETURNED
from ...store.store import Answer, result
from .brokers import BrokerFacts
from .messages import LABEL, read_stamp, rewrite
from .middleware import LockMiddleware


class _Parked(NamedTuple):
    shard: str
    id: str
    message: TaskiqMessage
    stamp: Stamp


def queue_of(broker: object, space: LockSpace) -> str | None:
    if not isinstance(broker, AsyncBroker):
        raise ValueError(f"MODULE:BROKER must name a Taskiq broker, not a {type(broker).__name__}")
    given = (each.queue for each in broker.middlewares if isinstance(each, LockMiddleware))
    return next(given, None) or BrokerFacts(broker, space).queue_name()


async def requeue(space: LockSpace, broker: AsyncBroker, queue: str) -> tuple[int, int]:
    """Returns how many were sent, and how many were left because a worker is running them."""
    parked = []
    async for shard, message_id, body in queues.read_messages(space, queue):
        message = broker.formatter.loads(body)
        message.parse_labels()
        stamp = read_stamp(message) or Stamp(message.task_id, message_id)
        parked.append(_Parked(shard, message_id, message, stamp))
    parked.sort(key=lambda each: int(each.stamp.standing.ticket or 0))
    with _asking(broker):
        await broker.startup()
    try:
        outcomes = [await _send(space, broker, each) for each in parked]
        sent = [await result(each) for each in outcomes if each is not None]
    finally:
        with _asking(broker):
            await broker.shutdown()
    return len(sent), len(parked) - len(sent)


async def _send(space: LockSpace, broker: AsyncBroker, parked: _Parked) -> Answer[bool] | None:
    """None if a worker has it. Otherwise its deletion, which travels with the next one's start."""
    store, (shard, message_id, message, stamp) = space.loop_state().store, parked
    marker = (shard, message_id, store.new_token())
    if await result(store.begin(*marker, space.ttl, parked=True)) != "first":
        return None
    try:
        answers = []
        if stamp.standing.line:
            answers.append(store.unpark(*line_of(space, stamp.standing), stamp.dispatch))
        if claim := stamp.first_key("claim"):  # a worker without the middleware may finish it
            where = (space.layout.shard(claim), claim, stamp.dispatch)
            answers.append(store.pass_claim(*where, RETURNED, QUEUED, None))
        for answer in answers:
            await result(answer)
        # As another attempt, or a worker would take it for a copy of the one that we are holding.
        stamp.attempt, stamp.parked = new_id(), False
        with _asking(broker):
            await broker.kick(rewrite(broker, message, **{LABEL: stamp.dumps()}))
        return store.forget(shard, message_id)
    finally:
        store.finish(*marker, ran=False, expect_copy=False, hide=0)


@contextmanager
def _asking(broker: AsyncBroker) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each broker has errors of its own, which may quote its URL
        cause = re.sub(r"://\S*@", "://***@", f"{type(error).__name__}: {error}")
        text = f"the {type(broker).__name__} failed, and what was not sent stays parked: {cause}"
        raise LockUnavailable(text) from None
