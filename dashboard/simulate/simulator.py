"""Runs a queue forward in time. It has no randomness, so the caller draws or replays the run times."""

from collections.abc import Iterable, Sequence
from heapq import heapify, heappop, heappush
from math import inf

from dashboard.simulate.model import Copy, Host, SlotLimit, Timetable
from dashboard.simulate.placement import FreeRoom, InOrderQueue, OvertakingQueue, Placement
from dashboard.simulate.slots import SimulatedGate

# Events of one instant are handled in this order, and before that instant's arrivals.
HOST_LEAVES, STARTED, ENDED, HOST_JOINS = range(4)


def simulate(
    hosts: Sequence[Host],
    copies: Sequence[Copy],
    limits: Sequence[SlotLimit] = (),
    *,
    in_order: bool = False,
    first: int | None = None,
) -> Timetable:
    """Returns when each copy is placed and granted. The copies must be in order of arrival.

    With `in_order`, no copy passes one that does not fit. With `first`, it stops when that many, from the beginning of
    the list, have been granted.
    """
    return QueueSimulation(hosts, copies, limits, in_order, len(copies) if first is None else first).run()


class QueueSimulation:
    def __init__(
        self, hosts: Sequence[Host], copies: Sequence[Copy], limits: Sequence[SlotLimit], in_order: bool, first: int
    ) -> None:
        self.copies, self.first, self.left = copies, first, first
        self.room, self.gate = FreeRoom(hosts), SimulatedGate(limits)
        requirements = (copy.requirement for copy in copies if copy.host is None)
        self.queue = InOrderQueue(self.room) if in_order else OvertakingQueue(self.room, requirements)
        self.result = Timetable([inf] * len(copies), [inf] * len(copies), [None] * len(copies))
        self.now = copies[0].arrives_at if copies else 0
        self.room.accepting[:] = [host.since <= self.now < host.until for host in hosts]
        self.events = [
            (host.since, HOST_JOINS, n) for n, host in enumerate(hosts) if self.now < host.since < host.until
        ]
        self.events += [(host.until, HOST_LEAVES, n) for n, host in enumerate(hosts) if self.now < host.until < inf]
        for n, host in enumerate(hosts):
            for start, end in host.pauses:
                self.events += [(start, HOST_LEAVES, n), (end, HOST_JOINS, n)]
        heapify(self.events)

    def run(self) -> Timetable:
        for number, copy in enumerate(self.copies):
            self.advance(copy.arrives_at)
            if not self.left:
                break
            self.now = copy.arrives_at
            if copy.host is None and copy.requirement.room:
                self.place_all(self.queue.arrive(number, copy.requirement, copy.preferred))
            else:
                self.place(number, copy.host)
        self.advance(inf)
        return self.result

    def advance(self, until: float) -> None:
        events = self.events
        while events and events[0][0] <= until and self.left:
            self.now, freed = events[0][0], []
            # Room that is freed at one instant is offered together, or a small copy would pass a large one.
            while events and events[0][0] == self.now:
                _, kind, number = heappop(events)
                if kind in (HOST_JOINS, HOST_LEAVES):
                    self.room.accepting[number] = kind == HOST_JOINS
                    freed.append(number)
                    continue
                requirement, host = self.copies[number].requirement, self.result.hosts[number]
                if requirement.limits:
                    for waiter in self.gate.release(number, started=kind == STARTED):
                        self.grant(waiter)
                if kind == ENDED and host is not None:
                    self.room.add(host, requirement.room, 1)
                    freed.append(host)
            for host in freed:
                self.place_all(self.queue.offer(host))

    def place_all(self, placements: Iterable[Placement]) -> None:
        for number, host in placements:
            self.place(number, host)

    def place(self, number: int, host: int | None) -> None:
        copy = self.copies[number]
        self.result.placed_at[number], self.result.hosts[number] = self.now, host
        if host is not None:
            self.room.add(host, copy.requirement.room, -1)
        if not copy.requirement.limits or self.gate.ask(number, copy.requirement, host, force=copy.granted):
            self.grant(number)

    def grant(self, number: int) -> None:
        copy = self.copies[number]
        self.result.granted_at[number] = self.now
        self.left -= number < self.first
        started = self.now + copy.starts_in
        if copy.requirement.limits and self.gate.counts_starts and started < inf:
            heappush(self.events, (started, STARTED, number))
        if started + copy.runs_for < inf:
            heappush(self.events, (started + copy.runs_for, ENDED, number))
