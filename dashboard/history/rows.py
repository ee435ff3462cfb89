"""Selects the waits and allocations that were open in a window."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from django.db.models import Q, QuerySet

from dashboard.delays.selection import Selection
from dashboard.facts import NodeSetup
from dashboard.history.periods import Period
from dashboard.ledger import node_history
from dashboard.ledger.models import NodeRecord, Source, WaitRecord
from dashboard.ledger.querysets import of_job, parts_open_during, unindexed

MOST_ROWS = 300_000


class WindowTooLarge(Exception):
    def __init__(self, most: int, noun: str) -> None:
        super().__init__(f"The window holds more than {most:,} {noun}. Choose a shorter one, or add a filter.")


class SourceRows(NamedTuple):
    source: Source
    period: Period  # This is the part of the window before the source's present.
    parts: list[QuerySet[Any]]
    moved: dict[int, list[NodeSetup]]  # These nodes have had another pool or size.

    def read(self, *columns: str) -> Iterator[Any]:
        for part in self.parts:
            yield from part.values_list(*columns, named=True).iterator(5000)


def of_named_work(selection: Selection, prefix: str = "work__") -> Q:
    named = Q((f"{prefix}namespace", selection.namespace)) if selection.namespace else Q()
    return named & of_job(selection.job, prefix) if selection.job else named


def open_in(
    rows: QuerySet[Any], selection: Selection, period: Period, most: int, *, start: str, pool: str, noun: str
) -> list[SourceRows]:
    """Narrows the rows to the selection's pool and node. `start` and `pool` name columns.

    All rows on a node that has moved are selected, so the caller must test their pool for each part of their time.
    """
    found, left = [], most
    for source in selection.sources:
        if (until := min(period.until, source.now)) <= period.since:
            continue
        changed = NodeRecord.objects.filter(source=source, earlier_json__isnull=False)
        moved = {pk: node_history.setups_in(text) for pk, text in changed.values_list("id", "earlier_json")}
        chosen = rows
        if selection.pool:
            chosen = chosen.filter(Q((pool, selection.pool)) | Q(node__in=moved))
        if selection.node:
            chosen = chosen.filter(node__name=selection.node)
        parts = parts_open_during(chosen.filter(source=source), start, period.since, until)
        if selection.viewer.restricted and rows.model is WaitRecord:
            # Open waits have an index by namespace, which SQLite passes over for the far wider one by source.
            of_source = chosen.alias(origin=unindexed("source")).filter(origin=source.pk)
            parts[0] = parts_open_during(of_source, start, period.since, until)[0]
        for part in parts:
            if (left := left - part[: left + 1].count()) < 0:
                raise WindowTooLarge(most, noun)
        found.append(SourceRows(source, Period(period.since, until), parts, moved))
    return found
