"""Finds needs whose room, though it will be freed, may go to other waiting work. Their waits are not sure to clear."""

from collections.abc import Iterable, Sequence
from enum import Enum
from operator import attrgetter, ge

import numpy as np

from dashboard.explain import fit
from dashboard.explain.checks import Matcher
from dashboard.explain.dialect import Dialect
from dashboard.explain.fit import Lifetime, Machine, PlacedAllocation
from dashboard.explain.occupancy import FREE, Amounts, Occupancy, as_float
from dashboard.explain.table import Mask
from dashboard.facts import Need

OVERTAKES = 3  # A need counts as overtaken after this many placements of later work.
OVERTAKEN_FOR = 600.0  # It ceases to count after this many seconds without another.


class Doubt(Enum):
    """A doubt is a reason why the end of running work may not end a wait. Its value is the sentence that says so."""

    OVERTAKEN = "Later work keeps overtaking it, because the scheduler keeps no room for it while smaller work fits."
    CONTESTED = "Running work will free enough room, but other waiting services want that room and would keep it."
    UNSEEN = "The holders that whywait sees will end, but work that it does not follow may hold room too."


class Overtaking:
    """Tracks whether work that was asked for later keeps getting the room that one need waits for."""

    def __init__(self, since: float, dialect: Dialect) -> None:
        self.since, self.dialect = since, dialect
        self.count = 0
        self.last_at: float | None = None  # This is set while the need counts as overtaken.

    def update(self, need: Need, placements: Iterable[tuple[Machine, PlacedAllocation]], now: float) -> None:
        """Takes the new placements on the nodes that could hold the need."""
        overtaken_on, size = None, attrgetter(self.dialect.scale.memory, self.dialect.scale.cpu)
        for machine, allocation in placements:
            claim = allocation.claim
            as_large = all(map(ge, size(claim.room), size(need.room)))
            if as_large and (claim.priority or 0) <= (need.priority or 0):
                self.since, self.count, self.last_at, overtaken_on = now, 0, None, None  # Work like it gets its turn.
            elif self.is_later(allocation):
                self.count, overtaken_on = self.count + 1, machine
        if overtaken_on and self.count >= OVERTAKES and (self.last_at or self.kept_out(need, overtaken_on)):
            self.last_at = now
        elif self.last_at and now - self.last_at > OVERTAKEN_FOR:
            self.count, self.last_at = 0, None

    def is_later(self, allocation: PlacedAllocation) -> bool:
        return allocation.wanted_at is not None and allocation.wanted_at > self.since

    def kept_out(self, need: Need, machine: Machine) -> bool:
        """Says whether only later work keeps the need off this node."""
        later = {key: each.claim.room for key, each in machine.allocations.items() if self.is_later(each)}
        # This test settles nearly every case, at a fraction of the cost of the full one.
        for name in (self.dialect.scale.memory, self.dialect.scale.cpu):
            earlier = machine.used[name] - sum(getattr(room, name) for room in later.values())
            if getattr(machine.node.shape.room, name) - earlier < getattr(need.room, name):
                return False
        return not any(fit.capacity_obstacles(need, machine.without(*later), self.dialect))


def contested_needs(queue: Sequence[tuple[Matcher, int]]) -> set[Need]:
    """Returns the needs that may get no room because waiting services take it first.

    Each need comes with its number of waiting jobs. Nobody can say which of two services gets a freed node, so both
    are returned if there is room for only one.
    """
    if (service := next((matcher for matcher, _ in queue if matcher.need.service_copies), None)) is None:
        return set()
    taken = service.occupancy.after(Lifetime.ENDS)
    dialect = taken.table.dialect
    left = {name: taken.column(FREE[name]).copy() for name in dialect.scale.names}
    turns: dict[int, list[tuple[Matcher, int]]] = {}
    for matcher, jobs in queue:
        turns.setdefault((matcher.need.priority or 0) if dialect.serves_by_priority else 0, []).append((matcher, jobs))
    return {need for turn in sorted(turns, reverse=True) for need in share_out(turns[turn], taken, left)}


def share_out(queue: Sequence[tuple[Matcher, int]], taken: Occupancy, left: dict[str, Amounts]) -> set[Need]:
    """Takes the room that these services would keep out of `left`, and returns the needs that may then get none."""
    services = [(matcher, jobs * matcher.need.service_copies) for matcher, jobs in queue if matcher.need.service_copies]
    scale = taken.table.dialect.scale
    disputed = np.zeros(len(taken.table.present), bool)  # A service that found no room would have fitted on these.
    given: dict[Need, Mask] = {}
    contested: set[Need] = set()
    # The largest go first, or small ones would spoil nodes that they do not need.
    services.sort(key=lambda service: attrgetter(scale.memory, scale.cpu)(service[0].need.room), reverse=True)
    for matcher, copies in [*services, *((matcher, 0) for matcher, _ in queue if not matcher.need.service_copies)]:
        need = matcher.need
        nodes = matcher.with_room(matcher.usable()[0], taken)
        if nodes is None or need.replaces:
            continue
        places = places_left(matcher, nodes, left, max(copies, 1))
        if places.sum() < max(copies, 1):
            contested.add(need)
            disputed |= nodes & (copies > 0)
        if copies:
            placed = np.clip(copies - (places.cumsum() - places), 0, places)
            given[need] = placed > 0
            for name in left:
                left[name] -= placed * amount_of(matcher, name)
    return contested | {need for need, nodes in given.items() if (nodes & disputed).any()}


def amount_of(matcher: Matcher, name: str) -> Amounts | float:
    room = matcher.need.room
    return matcher.cpu_with_cores(room) if name == "cpu" and room.cores else as_float(getattr(room, name))


def places_left(matcher: Matcher, nodes: Mask, left: dict[str, Amounts], most: int) -> Amounts:
    places: Amounts = np.where(nodes, float(most), 0.0)
    for name in left:
        if np.any(amount := amount_of(matcher, name)):
            places = np.minimum(places, np.floor(np.maximum(left[name], 0) / np.maximum(amount, 1)))
    return places
