"""Places simulated copies on hosts, by priority and then by arrival, each on the fullest host that has room."""

from array import array
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from heapq import heappop, heappush
from itertools import accumulate
from operator import or_

import numpy as np

from dashboard.simulate.model import Host, Requirement

Placement = tuple[int, int]  # This is a copy and its host.
FEW_LINES = 16


class FreeRoom:
    """Tracks each host's free room, in arrays that Python updates by element and NumPy searches whole."""

    def __init__(self, hosts: Sequence[Host]) -> None:
        self.free = [array("d", column) for column in zip(*(host.room for host in hosts), strict=True)]
        self.columns = [np.frombuffer(column) for column in self.free]
        self.weights = [1 / (max(column) or 1) for column in self.free]
        self.slack = array("d", np.dot(self.weights, self.columns) if hosts else ())
        self.slack_column = np.frombuffer(self.slack)
        self.accepting = np.zeros(len(hosts), bool)
        self.masks: dict[frozenset[int], np.ndarray] = {}

    def add(self, host: int, room: Sequence[float], sign: int) -> None:
        for column, weight, amount in zip(self.free, self.weights, room, strict=False):
            column[host] += sign * amount
            self.slack[host] += sign * amount * weight

    def fits(self, requirement: Requirement, host: int) -> bool:
        allowed = self.accepting[host] and (requirement.hosts is None or host in requirement.hosts)
        amounts = zip(self.free, requirement.room, strict=False)
        return allowed and all(free[host] >= amount for free, amount in amounts if amount)

    def choose(self, requirement: Requirement, preferred: int | None) -> int | None:
        """Returns the preferred host if it has room, or else the fullest one that has."""
        if preferred is not None and self.fits(requirement, preferred):
            return preferred
        fits = self.accepting
        if (allowed := requirement.hosts) is not None:
            if allowed not in self.masks:
                self.masks[allowed] = np.zeros(len(fits), bool)
                self.masks[allowed][list(allowed)] = True
            fits = fits & self.masks[allowed]
        for column, amount in zip(self.columns, requirement.room, strict=False):
            if amount:
                fits = fits & (column >= amount)
        found = fits.nonzero()[0]
        return int(found[self.slack_column.take(found).argmin()]) if len(found) else None


class InOrderQueue:
    """Places nothing while the first copy in the queue does not fit."""

    def __init__(self, room: FreeRoom) -> None:
        self.room = room
        self.heap: list[tuple[int, int, Requirement, int | None]] = []

    def arrive(self, copy: int, requirement: Requirement, preferred: int | None) -> Iterable[Placement]:
        heappush(self.heap, (-requirement.priority, copy, requirement, preferred))
        return self.offer(0) if self.heap[0][1] == copy else ()

    def offer(self, host: int) -> Iterator[Placement]:
        while self.heap and (found := self.room.choose(*self.heap[0][2:])) is not None:
            yield heappop(self.heap)[1], found


class OvertakingQueue:
    """Lets a copy that fits pass those that do not, as Nomad does.

    Copies with the same requirement share a line, and a set of lines is the bits of an integer. So the lines that fit
    a host are found with one search and one AND for each dimension, however many copies wait.
    """

    def __init__(self, room: FreeRoom, requirements: Iterable[Requirement]) -> None:
        self.room = room
        self.requirements = [requirement for requirement in dict.fromkeys(requirements) if requirement.room]
        self.numbers = {requirement: number for number, requirement in enumerate(self.requirements)}
        self.lines: list[deque[int]] = [deque() for _ in self.requirements]
        self.waiting = 0
        # A line's rank is its first copy, plus an offset that puts it behind every line of a higher priority.
        priorities = sorted({requirement.priority for requirement in self.requirements}, reverse=True)
        offsets = {priority: place << 40 for place, priority in enumerate(priorities)}
        self.offsets = [offsets[requirement.priority] for requirement in self.requirements]
        self.ranks = array("q", self.offsets)
        self.rank_column = np.frombuffer(self.ranks, np.int64)
        by_hosts: dict[frozenset[int] | None, int] = defaultdict(int)
        by_amount: list[dict[float, int]] = [defaultdict(int) for _ in room.free]
        for number, requirement in enumerate(self.requirements):
            by_hosts[requirement.hosts] |= 1 << number
            for lines, amount in zip(by_amount, requirement.room, strict=False):
                lines[amount or -np.inf] |= 1 << number
        self.allowed = [by_hosts.pop(None, 0)] * len(room.accepting)
        for hosts, bits in by_hosts.items():
            for host in hosts or ():
                self.allowed[host] |= bits
        # For each dimension, this has the free room, the amounts needed in order, and the lines that need up to each.
        self.dimensions = [
            (free, sorted(lines), [0, *accumulate((lines[amount] for amount in sorted(lines)), or_)])
            for free, lines in zip(room.free, by_amount, strict=True)
        ]

    def arrive(self, copy: int, requirement: Requirement, preferred: int | None) -> Iterable[Placement]:
        number = self.numbers[requirement]
        if not self.lines[number] and (host := self.room.choose(requirement, preferred)) is not None:
            return ((copy, host),)
        self.lines[number].append(copy)
        self.ranks[number] = self.offsets[number] + self.lines[number][0]
        self.waiting |= 1 << number
        return ()

    def offer(self, host: int) -> Iterator[Placement]:
        """Yields the copies that the host now takes. The caller subtracts each one's room before asking for more."""
        while fitting := self.waiting & self.allowed[host]:
            for free, amounts, lines in self.dimensions:
                fitting &= lines[bisect_right(amounts, free[host])]
            if not fitting or not self.room.accepting[host]:
                return
            number = self.first_of(fitting)
            copy = self.lines[number].popleft()
            if self.lines[number]:
                self.ranks[number] = self.offsets[number] + self.lines[number][0]
            else:
                self.waiting ^= 1 << number
            yield copy, host

    def first_of(self, lines: int) -> int:
        """Returns the line with the lowest rank. NumPy is faster than a loop only when there are many."""
        if lines.bit_count() > FEW_LINES:
            packed = np.frombuffer(lines.to_bytes(len(self.lines) // 8 + 1, "little"), np.uint8)
            found = np.unpackbits(packed, bitorder="little").view(bool).nonzero()[0]
            return int(found[self.rank_column.take(found).argmin()])
        numbers = []
        while lines:
            numbers.append(lines.bit_length() - 1)
            lines ^= 1 << numbers[-1]
        return min(numbers, key=self.ranks.__getitem__)
