"""Describes the window that is reviewed, and sums amounts over its steps."""

from itertools import accumulate, pairwise
from math import ceil
from typing import NamedTuple

from dashboard.delays.models import DAY, HOUR, MINUTE

MOST_STEPS = 150
STEPS = (1, 2, 5, 10, 15, 30, *(MINUTE * n for n in (1, 2, 5, 10, 15, 30)), *(HOUR * n for n in (1, 2, 3, 6, 12)))
INSTANT = 0.001  # A moment is read as a window of this many seconds.


def step_for(length: float, most: int = MOST_STEPS) -> int:
    return next((step for step in STEPS if length <= most * step), DAY * ceil(length / most / DAY))


class Period(NamedTuple):
    since: float
    until: float

    @property
    def length(self) -> float:
        return self.until - self.since

    @property
    def step(self) -> int:
        return step_for(self.length)

    @property
    def edges(self) -> list[float]:
        """Returns the bounds of the steps. The last step may be shorter than the others."""
        step = self.step
        return [*(self.since + number * step for number in range(max(ceil(self.length / step - 1e-6), 1))), self.until]

    @property
    def before(self) -> "Period":
        return Period(self.since - self.length, self.since)


class StepSums:
    """Sums amounts that each last for a span of time. Adding one costs the same however many steps it covers."""

    def __init__(self, period: Period) -> None:
        self.since, self.step, self.edges = period.since, period.step, period.edges
        self.last = len(self.edges) - 2
        self.changes = [0.0] * (self.last + 1)
        self.missed = [0.0] * (self.last + 1)  # This is each change times the part of its step that came before it.

    def add(self, start: float, end: float, amount: float) -> None:
        for time, change in ((start, amount), (end, -amount)):
            index = min(int((time - self.since) // self.step), self.last)
            self.changes[index] += change
            self.missed[index] += change * (time - self.edges[index])

    def means(self) -> list[float]:
        steps = zip(accumulate(self.changes), self.missed, pairwise(self.edges), strict=True)
        return [
            max(round(level - missed / (end - start), 4), 0) if end > start else 0
            for level, missed, (start, end) in steps
        ]
