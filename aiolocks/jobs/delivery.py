"""What a framework tells the job layer about one pick-up of a job, and does for it."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any

from .. import clock
from .rule import IsGone
from .stamp import Stamp


class Interrupted(Exception):
    """The job may not go on waiting in its slot, and the integration takes it back."""


class Delivery(ABC):
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    stamp: Stamp

    # The queue whose workers answer its calls. Empty if it cannot be parked.
    queue = ""
    # True if the job stays in the framework's queue while it is parked.
    stays_queued = False
    # Set if a broker may deliver the same message twice.
    message_id = ""
    # The shard that has its message, if it has come out of parking.
    parked_in = ""
    # How long that broker waits for an acknowledgement before it does. None if it never would.
    redelivers_after: float | None = None
    # Whether coming without the sender's part is a mistake that the user should hear of.
    expects_sender = True
    is_gone: IsGone | None = None

    @property
    def due_at(self) -> float:
        """On the wall clock."""
        return clock.time()

    @abstractmethod
    def retry_error(self) -> Exception:
        """What a body raises in place of RetryAfter: something that is no failure here."""

    @abstractmethod
    def pack(self, delay: float) -> bytes:
        """What to park: the message, or wake data for a job that stays queued."""

    @abstractmethod
    async def put_back(self, delay: float, parked: bool) -> bool:
        """See to it that the job comes again within `delay`. False keeps it in its slot."""

    async def in_slot[T](self, waiting: Awaitable[T]) -> T:
        """Await something that may take any length of time, or raise Interrupted."""
        return await waiting
