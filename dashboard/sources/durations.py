"""Remembers how long each job's copies take, in order to tell when one has taken far longer than is usual."""

import math
from collections.abc import Iterable
from typing import Protocol

from dashboard import facts

MOST_GROUPS = 20_000
FADING = 0.9  # Each later duration shortens the remembered longest one to this share.
# A batch copy is overdue after this many times its job's longest recent success, but never in under SHORTEST_OVERDUE.
OVERDUE_FACTOR = 3
SHORTEST_OVERDUE = 600
OVERDUE_WITHOUT_HISTORY = 3 * 3600
CHECK_EVERY = 60


class TimedCopy(Protocol):
    @property
    def family(self) -> tuple[str, str, str]:
        """Returns the work whose history applies. All dispatches and launches of a job share one."""


class RecentDurations:
    """Keeps the longest recent duration of one step for each family of work."""

    def __init__(self) -> None:
        self.seconds: dict[tuple[str, str, str], float] = {}

    def add(self, placed: TimedCopy, seconds: float) -> None:
        self.extend([(placed.family, seconds)])

    def extend(self, durations: Iterable[tuple[tuple[str, str, str], float]]) -> None:
        for group, seconds in durations:
            self.seconds[group] = max(seconds, self.seconds.pop(group, 0) * FADING)
        if len(self.seconds) > MOST_GROUPS:
            self.seconds = dict(list(self.seconds.items())[MOST_GROUPS // 2 :])

    def longest(self, placed: TimedCopy) -> float | None:
        return self.seconds.get(placed.family)


class BatchRuns:
    """Finds the running batch copies that are overdue, and so cannot be expected to end."""

    def __init__(self) -> None:
        self.successes = RecentDurations()
        self.running: dict[str, tuple[TimedCopy, float]] = {}  # Each copy comes with the time that it started.
        self.overdue: set[str] = set()
        self.checked_at = -math.inf

    def update(self, placed: TimedCopy, fact: facts.Allocation, now: float) -> None:
        if fact.claim.kind != facts.BATCH or fact.started_at is None:
            return
        if fact.ended_at is None:
            self.running[fact.key] = placed, fact.started_at
            (self.overdue.add if self.is_overdue(placed, now - fact.started_at) else self.overdue.discard)(fact.key)
        elif fact.outcome is facts.Outcome.SUCCEEDED:
            self.successes.add(placed, fact.ended_at - fact.started_at)

    def forget(self, key: str) -> None:
        self.running.pop(key, None)
        self.overdue.discard(key)

    def is_overdue(self, placed: TimedCopy, seconds: float) -> bool:
        usual = self.successes.longest(placed)
        return seconds > (OVERDUE_WITHOUT_HISTORY if usual is None else max(OVERDUE_FACTOR * usual, SHORTEST_OVERDUE))

    def changed(self, now: float) -> list[str]:
        """Returns the copies that have become overdue, or ceased to be. It looks only once a minute."""
        if now < self.checked_at + CHECK_EVERY:
            return []
        self.checked_at = now
        return [
            key
            for key, (placed, started_at) in self.running.items()
            if self.is_overdue(placed, now - started_at) != (key in self.overdue)
        ]
