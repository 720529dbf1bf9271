"""What a framework tells the job rules about one pick-up of a job, and does for them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from .claim import IsGone
from .stamp import Stamp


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
    # How long that broker waits for an acknowledgement before it does. 0 if it never would.
    redelivers_after = 0.0
    # Seconds to wait in its slot when it cannot be parked. None if it takes up no slot.
    stay: float | None = 0.0
    # Whether coming without a claim is a mistake that the user should hear of.
    expects_claim = True
    is_gone: IsGone | None = None

    @abstractmethod
    def pack(self, delay: float) -> bytes:
        """What to park: the message, or a note for waking a job that stays queued."""

    @abstractmethod
    async def put_back(self, delay: float, parked: bool) -> bool:
        """See to it that the job comes again within `delay`. False keeps it in its slot."""
