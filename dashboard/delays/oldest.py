"""Finds the oldest open waits without sorting the queue."""

from collections.abc import Iterator
from typing import NamedTuple

from django.db.models import Window
from django.db.models.functions import RowNumber

from dashboard.delays.selection import Selection
from dashboard.facts import Verdict
from dashboard.ledger.models import Tally, WaitRecord
from dashboard.ledger.timeline import RANKS


class OldestWait(NamedTuple):
    age: float  # This is in seconds, by the source's clock.
    id: int
    reason: str


def oldest_waits(selection: Selection, most: int) -> Iterator[OldestWait]:
    """Yields the `most` oldest waits of each source, reason and verdict, as the index is sorted only within those."""
    clocks = {source.pk: source.now for source in selection.sources}
    if selection.viewer.restricted:
        own = selection.among(WaitRecord.objects.filter(ended_at=None))
        place = Window(RowNumber(), partition_by=["source", "reason"], order_by="waiting_since")
        oldest = own.annotate(place=place).filter(place__lte=most)
        for source, reason, since, pk in oldest.values_list("source", "reason", "waiting_since", "id"):
            yield OldestWait(max(clocks[source] - since, 0), pk, reason)
        return
    tallies = Tally.objects.filter(selection.in_pool, source__in=selection.sources)
    waits = WaitRecord.objects.filter(selection.in_pool, ended_at=None).order_by("waiting_since")
    for source, reason, verdict in tallies.values_list("source", "reason", "verdict").distinct():
        group = waits.filter(source=source, reason=reason, rank=RANKS[Verdict(verdict)])
        for since, pk in group.values_list("waiting_since", "id")[:most]:
            yield OldestWait(max(clocks[source] - since, 0), pk, reason)
