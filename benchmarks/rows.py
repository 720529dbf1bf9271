"""A measurement, and taking turns to make one."""

import os
import statistics
from collections import defaultdict
from dataclasses import dataclass

SCALE = float(os.environ.get("BENCH_SCALE", "1"))
SLICE = max(0.4 * SCALE, 0.05)  # seconds that a contender runs for in one round
COLUMNS = ["Work", "aiolocks", "Against", "Times better (range)"]


@dataclass
class Row:
    """One value a round. With no peer, the value itself is what meets the target."""

    work: str
    unit: str
    ours: list[float]
    peer: str = ""
    theirs: list[float] | None = None
    target: float | None = None
    lower_is_better: bool = False

    @property
    def scores(self):
        """Ratios are turned so that above 1 always means that aiolocks is ahead."""
        if self.theirs is None:
            return self.ours
        pairs = zip(self.ours, self.theirs, strict=True)
        return [theirs / ours if self.lower_is_better else ours / theirs for ours, theirs in pairs]

    @property
    def score(self):
        return statistics.median(self.scores)

    @property
    def verdict(self):
        if self.target is None:
            return ""
        at_most = self.theirs is None and self.lower_is_better
        met = self.score <= self.target if at_most else self.score >= self.target
        return f"{'≤' if at_most else '≥'} {self.target:g}: {'met' if met else 'MISSED'}"

    @property
    def cells(self):
        spread = f" ({number(min(self.scores))} to {number(max(self.scores))})"
        spread *= len(self.ours) > 1
        ours = f"{number(statistics.median(self.ours))} {self.unit}".strip()
        if self.theirs is None:
            return [self.work, ours + spread, "", ""]
        theirs = f"{self.peer}: {number(statistics.median(self.theirs))}"
        return [self.work, ours, theirs, f"{number(self.score)}x{spread}"]


def line(cells):
    return f"| {' | '.join(cells)} |"


def header(columns):
    return f"{line(columns)}\n{'|---' * len(columns)}|"


def sized(count):
    return max(round(count * SCALE), 2)


def counted(count, noun):
    return f"{count:,} {noun}{'s' * (count != 1)}"


def redis_cpu(server):
    info = server.client.info("cpu")
    return info["used_cpu_user"] + info["used_cpu_sys"]


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


async def in_turns(contenders, rounds=5, warm_up=True):
    """Runs each contender once a round, in alternating order, and returns their results."""
    results = defaultdict(list)
    for turn in range(-warm_up, rounds) if SCALE >= 1 else [0]:
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            result = await contenders[name]()
            if turn >= 0:
                results[name].append(result)
    return results


def column(results, name):
    return [result[name] for result in results]
