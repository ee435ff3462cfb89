"""Schedules another check of a job or an allocation, for changes that come with time and not with an event."""

import heapq
import math
from collections.abc import Hashable, Iterator
from itertools import count
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)


class Timers(Generic[Key]):
    """Keeps the earliest time that has been set for each key."""

    def __init__(self) -> None:
        self.due_at: dict[Key, float] = {}
        # An entry that was cancelled or superseded stays in the heap until its time, and is then skipped.
        self.heap: list[tuple[float, int, Key]] = []
        self.serial = count()

    @property
    def next_due(self) -> float:
        return self.heap[0][0] if self.heap else math.inf

    def set(self, key: Key, time: float | None) -> None:
        if time is not None and time < self.due_at.get(key, math.inf):
            self.due_at[key] = time
            heapq.heappush(self.heap, (time, next(self.serial), key))

    def cancel(self, key: Key) -> None:
        self.due_at.pop(key, None)

    def pop_due(self, now: float) -> Iterator[Key]:
        while self.heap and self.heap[0][0] <= now:
            time, _, key = heapq.heappop(self.heap)
            if self.due_at.get(key) == time:
                del self.due_at[key]
                yield key
