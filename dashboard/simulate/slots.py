"""Grants simulated slots as the gate does: all of a copy's at once, to the first waiter that can have them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from itertools import count

from dashboard.simulate.model import Requirement, SlotLimit

SlotKey = tuple[int, int | None]  # This is a limit, and a host if each host has its own slots.


class SimulatedGate:
    """Each waiter is kept under one limit that is full, and is looked at again only when that limit frees a slot."""

    def __init__(self, limits: Sequence[SlotLimit]) -> None:
        self.limits = limits
        self.used: dict[SlotKey, int] = defaultdict(int)
        self.waiters: dict[SlotKey, list[tuple[int, int, int]]] = defaultdict(list)
        self.keys: dict[int, list[SlotKey]] = {}
        self.serial = count()

    def ask(self, copy: int, requirement: Requirement, host: int | None, *, force: bool) -> bool:
        """Takes the copy's slots and returns True, or puts it in line."""
        limits = [(number, self.limits[number]) for number in requirement.limits]
        limits = [(number, limit) for number, limit in limits if limit.hosts is None or host in limit.hosts]
        self.keys[copy] = [(number, host if limit.per_host else None) for number, limit in limits]
        rank = -requirement.priority if any(limit.by_priority for _, limit in limits) else 0
        return self.take((rank, next(self.serial), copy), force=force)

    def take(self, waiter: tuple[int, int, int], *, force: bool = False) -> bool:
        keys = self.keys[waiter[2]]
        for key in () if force else keys:
            if not self.is_free(key):
                heappush(self.waiters[key], waiter)
                return False
        for key in keys:
            self.used[key] += 1
        return True

    def is_free(self, key: SlotKey) -> bool:
        return self.used[key] < self.limits[key[0]].most

    def release(self, copy: int, *, started: bool) -> Iterator[int]:
        """Frees the slots that a copy gives up when it has started, or else ended. Yields the copies then granted."""
        held = self.keys[copy] if started else self.keys.pop(copy)
        freed = [key for key in held if self.limits[key[0]].until_started == started]
        for key in freed:
            self.used[key] -= 1
        while heads := [(self.waiters[key][0], key) for key in freed if self.waiters[key] and self.is_free(key)]:
            waiter = heappop(self.waiters[min(heads)[1]])
            if self.take(waiter):
                yield waiter[2]
