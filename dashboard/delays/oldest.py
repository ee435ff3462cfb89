"""Finds the oldest open waits without sorting the queue."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from django.db.models import Model, Q, QuerySet

from dashboard.delays.selection import Selection
from dashboard.facts import Verdict
from dashboard.ledger.models import GroupTally, Tally, WaitRecord
from dashboard.ledger.timeline import RANKS

M = TypeVar("M", bound=Model)


class OldestWait(NamedTuple):
    age: float  # This is in seconds, by the source's clock.
    id: int
    reason: str


def chosen(selection: Selection, rows: QuerySet[M]) -> QuerySet[M]:
    """Narrows waits or their tallies to the selection's pool and namespaces."""
    named = Q(namespace=selection.namespace) if selection.namespace else Q()
    return selection.viewer.visible(rows.filter(selection.in_pool, named))


def tallies_of(selection: Selection) -> QuerySet[Any]:
    """Selects the sums of the open waits. It cannot narrow them by job or node."""
    tallies: QuerySet[Any] = GroupTally.objects.all() if selection.names_work else Tally.objects.all()
    return chosen(selection, tallies.filter(source__in=selection.sources))


def oldest_waits(selection: Selection, most: int) -> Iterator[OldestWait]:
    """Yields the `most` oldest waits of each source, reason and verdict, as the index is sorted only within those."""
    clocks = {source.pk: source.now for source in selection.sources}
    waits = chosen(selection, WaitRecord.objects.filter(ended_at=None)).order_by("waiting_since")
    for source, reason, verdict in tallies_of(selection).values_list("source", "reason", "verdict").distinct():
        group = waits.filter(source=source, reason=reason, rank=RANKS[Verdict(verdict)])
        for since, pk in group.values_list("waiting_since", "id")[:most]:
            yield OldestWait(max(clocks[source] - since, 0), pk, reason)
