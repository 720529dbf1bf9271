"""Where a worker parks its blocked messages, and which parked messages it takes."""

import logging
import shlex
from contextlib import aclosing, suppress

from taskiq import AsyncBroker

from ... import clock
from ...errors import LockError, LockUnavailable
from ...jobs.inbox import Inbox
from ...jobs.rule import Rule
from ...leases import queues
from ...leases.space import LockSpace
from .brokers import BrokerFacts
from .tasks import Tasks

log = logging.getLogger("aiolocks")

# Each look for other queues scans the database, so they are frequent only during a deploy.
FIRST_PAUSE, LONGEST_PAUSE = 2.0, 600.0


class Serving:
    def __init__(
        self,
        broker: AsyncBroker,
        space: LockSpace,
        tasks: Tasks,
        facts: BrokerFacts,
        park: bool | None,
        queue: str | None,
    ) -> None:
        self._broker = broker
        self._space = space
        self._tasks = tasks
        self._facts = facts
        self._park = park
        self._given_name = queue
        self._warned_of: set[str] = set()

    @property
    def queue(self) -> str | None:
        return self._given_name or self._facts.queue_name()

    async def may_park(self) -> bool:
        """Raises LockError if the worker should not start, or LockUnavailable if that is open."""
        rules = [(job.name, rule) for job in self._tasks.own_jobs() for rule in job.rules]
        if self._park is False:
            for name, rule in rules:
                if rule.needs_parking:
                    raise LockError(
                        f"{name} is ordered, which park=False cannot do: later tasks would fill "
                        "the slots while the first is still in the broker"
                    )
            return False
        can_block = next((name for name, rule in rules if _waits(rule)), None)
        if self.queue is None:
            problem = (
                f"the queue of a {type(self._broker).__name__} cannot be named for certain. Pass "
                "LockMiddleware a queue= that only the workers of this queue have, or park=False"
            )
        elif self._park or await self._facts.parking_is_safe():
            return True
        else:
            problem = (
                f"Redis at {self._space.servers.address} could lose its parked messages. Turn on "
                "AOF there (with no allkeys eviction), or pass LockMiddleware park=True to accept "
                "that, or park=False"
            )
        if can_block is not None:
            raise LockError(f"{can_block} can be blocked, and {problem} to wait in the slots")
        return False

    async def look_for_other_queues(self, inbox: Inbox) -> None:
        pause = FIRST_PAUSE
        while True:
            with suppress(LockUnavailable):  # which has its own warning
                for queue in await queues.count_messages(self._space):
                    if queue not in inbox.queues:
                        await self._consider(inbox, queue)
            await clock.sleep(pause + clock.lull())
            pause = min(2 * pause, LONGEST_PAUSE)

    async def _consider(self, inbox: Inbox, queue: str) -> None:
        if self._facts.covers(queue):
            inbox.also_serve(queue)
        elif queue not in self._warned_of and await self._is_ours(queue):
            if await queues.count_workers(self._space, queue):
                return
            self._warned_of.add(queue)
            log.warning(
                "tasks of this worker are parked under the queue name %r, which no worker serves. "
                "If that queue has moved here, run: aiolocks requeue MODULE:BROKER --from %s",
                queue,
                shlex.quote(queue),
            )

    async def _is_ours(self, queue: str) -> bool:
        async with aclosing(queues.read_messages(self._space, queue, most=1)) as messages:
            first = await anext(messages, None)
        try:
            name = first and self._broker.formatter.loads(first[2]).task_name
        except Exception:  # another service's format
            return False
        return bool(name and self._tasks.job(name))


def _waits(rule: Rule) -> bool:
    return rule.needs_parking or (rule.can_block and rule.when_busy.on_busy != "skip")
