"""How long a blocked job stays away before it checks again by itself."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from .. import options
from ..options import Duration

Jitter = Literal["equal", "full", "none"]


@dataclass(frozen=True, init=False)
class Backoff:
    """Exponential delays: `base`, then `factor` times more each time, up to `cap`.

    `jitter` draws from the upper half of that ("equal"), from all of it ("full"), or not at all.
    """

    base: float
    factor: float
    cap: float
    jitter: Jitter

    def __init__(
        self,
        base: Duration = 1,
        *,
        factor: float = 2,
        cap: Duration = 300,
        jitter: Jitter = "equal",
    ) -> None:
        if isinstance(factor, bool) or not isinstance(factor, int | float):
            raise TypeError(f"factor must be a number, not {factor!r}")
        if not 1 <= factor < math.inf:
            raise ValueError(f"factor must be 1 or more: got {factor!r}")
        vars(self).update(
            base=options.seconds("base", base),
            factor=float(factor),
            cap=options.seconds("cap", cap),
            jitter=options.choice("jitter", jitter, "equal", "full", "none"),
        )

    def delay(self, attempt: int) -> float:
        """Seconds to stay away after being blocked for the `attempt`th time, counted from 1."""
        if attempt < 1:
            raise ValueError(f"attempt counts from 1: got {attempt!r}")
        longest = self._longest(attempt)
        share = {"none": 0, "equal": 0.5, "full": 1}[self.jitter]
        return longest * (1 - share * random.random())

    def _longest(self, attempt: int) -> float:
        try:
            return min(self.base * self.factor ** (attempt - 1), self.cap)
        except OverflowError:
            return self.cap if self.factor > 1 else min(self.base, self.cap)


class _Steps(Backoff):
    _steps: tuple[float, ...]

    def __init__(self, steps: Sequence[Duration]) -> None:
        if not steps:
            raise ValueError("backoff must have at least one step")
        delays = tuple(options.seconds("backoff", step) for step in steps)
        super().__init__(delays[0], factor=1, cap=max(delays))
        vars(self).update(_steps=delays)

    def _longest(self, attempt: int) -> float:
        return self._steps[min(attempt, len(self._steps)) - 1]


def as_backoff(value: Backoff | Duration | Sequence[Duration]) -> Backoff:
    if isinstance(value, Backoff):
        return value
    return _Steps(value if isinstance(value, list | tuple) else [value])  # type: ignore[list-item]


def delay_in_line(backoff: Backoff, times_blocked: int, position: int) -> float:
    """Each doubling of the line ahead is one more step, so a crowd never returns together."""
    return backoff.delay(times_blocked + max(position - 1, 0).bit_length())
