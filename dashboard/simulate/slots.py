"""Grants simulated slots as the gate does: all of a copy's at once, to the first waiter that can have them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from heapq import heapify, heappop, heappush
from itertools import count

from dashboard.simulate.model import Requirement, SlotLimit

SlotKey = tuple[int, object]  # This is a limit, and the host, namespace or job that has slots of its own under it.
Heap = list[tuple[int, int, int]]  # Each entry is a negated priority, a serial number and a copy.


class SimulatedGate:
    """Each waiter is kept under one limit that is full, and is looked at again only when that limit frees a slot.

    The turn belongs to the oldest waiter that has room, and each of its limits that has an order hands it on.
    """

    def __init__(self, limits: Sequence[SlotLimit]) -> None:
        self.limits = limits
        self.counts_starts = any(limit.until_started for limit in limits)
        ordered = [number for number, limit in enumerate(limits) if limit.fair or limit.by_priority]
        self.precedence = {number: (limits[number].fair, number) for number in ordered}
        self.used: dict[SlotKey, int] = defaultdict(int)
        self.held: dict[SlotKey, Counter[str]] = defaultdict(Counter)
        self.kept_under: dict[int, SlotKey] = {}  # A heap's entry is out of date unless it agrees with this.
        self.oldest: dict[SlotKey, Heap] = defaultdict(list)
        # The waiters that are kept under the first key are ranked for the second, by namespace if that is fair.
        self.ranked: dict[tuple[SlotKey, SlotKey], dict[str, Heap]] = defaultdict(lambda: defaultdict(list))
        self.keys: dict[int, list[SlotKey]] = {}
        self.asked: dict[int, tuple[int, Requirement]] = {}
        self.serial = count()

    def ask(self, copy: int, requirement: Requirement, host: int | None, *, force: bool) -> bool:
        """Takes the copy's slots and returns True, or puts it in line."""
        keys = self.keys[copy] = []
        for number in requirement.limits:
            limit = self.limits[number]
            if limit.hosts is None or host in limit.hosts:
                work = (requirement.namespace, requirement.job) if limit.per_job else None
                keys.append(
                    (number, host if limit.per_host else requirement.namespace if limit.per_namespace else work)
                )
        self.asked[copy] = next(self.serial), requirement
        if granted := force or self.has_room(copy):
            self.add(copy, keys, 1)
        return granted

    def has_room(self, copy: int) -> bool:
        """Says whether all the copy's limits have a free slot. If not, it is now kept under one that has none."""
        for key in self.keys[copy]:
            if not self.is_free(key):
                self.keep(copy, key)
                return False
        return True

    def keep(self, copy: int, full: SlotKey) -> None:
        serial, requirement = self.asked[copy]
        self.kept_under[copy] = full
        heappush(self.oldest[full], (0, serial, copy))
        for key in self.keys[copy]:
            if key[0] in self.precedence:
                namespace = requirement.namespace if self.limits[key[0]].fair else ""
                heappush(self.ranked[full, key][namespace], (-requirement.priority, serial, copy))

    def add(self, copy: int, keys: list[SlotKey], slots: int) -> None:
        for key in keys:
            self.used[key] += slots
            if self.limits[key[0]].fair:
                self.held[key][self.asked[copy][1].namespace] += slots

    def is_free(self, key: SlotKey) -> bool:
        return self.used[key] < self.limits[key[0]].most

    def release(self, copy: int, *, started: bool) -> Iterator[int]:
        """Frees the slots that a copy gives up when it has started, or else ended. Yields the copies then granted."""
        held = self.keys[copy] if started else self.keys.pop(copy)
        freed = [key for key in held if self.limits[key[0]].until_started == started]
        self.add(copy, freed, -1)
        while freed := [key for key in freed if self.is_free(key)]:
            if (chosen := self.first([(0, self.oldest[key], key) for key in freed])) is None:
                return
            if self.precedence:
                chosen = self.hand_on(chosen, freed)
            del self.kept_under[chosen]
            self.add(chosen, self.keys[chosen], 1)
            yield chosen

    def hand_on(self, copy: int, freed: list[SlotKey]) -> int:
        last = (False, -1)
        while later := [key for key in self.keys[copy] if self.precedence.get(key[0], last) > last]:
            key = min(later, key=lambda key: self.precedence[key[0]])
            last, held = self.precedence[key[0]], self.held[key]
            heaps = [
                (held.get(name, 0), heap, full)
                for full in freed
                for name, heap in self.ranked[full, key].items()
                if heap
            ]
            copy = copy if (first := self.first(heaps)) is None else first
        return copy

    def first(self, heaps: list[tuple[int, Heap, SlotKey]]) -> int | None:
        """Returns the first waiter with room. Each heap comes with the slots that count against it, and its key."""
        heads = [(slots, heap[0], n) for n, (slots, heap, _) in enumerate(heaps) if heap]
        heapify(heads)
        while heads:
            slots, heap, key = heaps[n := heappop(heads)[2]]
            copy = heap[0][2]
            if self.kept_under.get(copy) == key and self.has_room(copy):
                return copy
            heappop(heap)
            if heap:
                heappush(heads, (slots, heap[0], n))
        return None
