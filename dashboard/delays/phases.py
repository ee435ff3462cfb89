"""Splits the time before an allocation ran into queued, held and starting."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import inf
from typing import NamedTuple

from django.db.models import QuerySet

from dashboard.ledger.bulk import batches
from dashboard.ledger.models import AllocationRecord, HoldRecord, Source

Span = tuple[float, float]


class Phases(NamedTuple):
    queued: float | None
    held: float
    starting: float
    total: float


def overlap(spans: Sequence[Span], since: float, until: float) -> float:
    return sum(max(min(end, until) - max(start, since), 0) for start, end in spans)


def split(allocation: AllocationRecord, holds: Sequence[Span], until: float) -> Phases:
    """Returns the allocation's phases. Time at the gate counts as `held`, and not as the phase in which it lies."""
    wanted, placed = allocation.wanted_at, allocation.placed_at
    on_node = max(until - placed, 0)
    held_on_node = min(allocation.held + overlap(holds, placed, until), on_node)
    held, starting = held_on_node + overlap(holds, -inf, placed), on_node - held_on_node
    queued = None if wanted is None else max(placed - wanted - overlap(holds, wanted, placed), 0)
    # A difference of Unix times is only good to the microsecond.
    total = round((queued or 0) + held + starting, 6)
    return Phases(None if queued is None else round(queued, 6), round(held, 6), round(starting, 6), total)


def holds_of(source: Source, allocations: Sequence[AllocationRecord]) -> defaultdict[str, list[Span]]:
    """Returns the spans that each allocation spent at the gate, by the allocation's key."""
    spans: defaultdict[str, list[Span]] = defaultdict(list)
    if not HoldRecord.objects.filter(source=source).exists():
        return spans
    for batch in batches(allocations):
        holds = HoldRecord.objects.filter(work__in={allocation.work_id for allocation in batch})
        keys = {allocation.key for allocation in batch}
        if source.gate.asks_per_allocation:
            found = list(holds.filter(allocation__in=keys).values_list("allocation", "since", "ended_at"))
        else:
            found = [hold for hold in assign_to_next_allocation(holds) if hold[0] in keys]
        for key, since, ended_at in found:
            spans[key].append((since, inf if ended_at is None else ended_at))
    return spans


def assign_to_next_allocation(holds: QuerySet[HoldRecord]) -> Iterator[tuple[str, float, float | None]]:
    """Assigns each hold of work that asks the gate as a whole to the first allocation that was placed afterwards."""
    ended = list(holds.exclude(ended_at=None).values_list("work", "since", "ended_at"))
    placements = defaultdict(list)
    rows = AllocationRecord.objects.filter(work__in={work for work, *_ in ended}).order_by("placed_at", "key")
    for work, placed_at, key in rows.values_list("work", "placed_at", "key"):
        placements[work].append((placed_at, key))
    for work, since, ended_at in ended:
        if (first := bisect_left(placements[work], (ended_at, ""))) < len(placements[work]):
            yield placements[work][first][1], since, ended_at
