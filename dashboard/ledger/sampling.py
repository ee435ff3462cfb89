"""Hands out the rows that changed since they were last measured."""

from typing import TypeVar

from django.db.models import QuerySet

from dashboard.ledger.bulk import BATCH
from dashboard.ledger.models import Allocation, Source, Wait

Row = TypeVar("Row", Allocation, Wait)


def take(source: Source, rows: QuerySet[Row]) -> list[Row]:
    """Marks a batch as sampled. The caller holds the source's lock, so no change falls between reading and marking."""
    taken = list(rows.filter(source=source, sampled=False)[:BATCH])
    rows.model.objects.filter(pk__in=[row.pk for row in taken]).update(sampled=True)
    return taken
