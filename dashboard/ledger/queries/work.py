"""Reads work and its allocations."""

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404

from dashboard.common.paging import Cursor, CursorPage
from dashboard.common.viewer import Viewer
from dashboard.ledger.models import AllocationRecord, Source, WorkRecord
from dashboard.ledger.querysets import WORK_COLUMNS, Filters, filtered, open_during
from dashboard.ledger.search import find_work

MOST_SHOWN = 20


def _work(viewer: Viewer) -> QuerySet[WorkRecord]:
    return viewer.visible(WorkRecord.objects.select_related("source"))


def _allocations(viewer: Viewer) -> QuerySet[AllocationRecord]:
    return viewer.visible(AllocationRecord.objects.select_related("source", "work", "node").defer("node__shape_json"))


def list_work(viewer: Viewer, filters: Filters, cursor: Cursor) -> CursorPage[WorkRecord]:
    exact = dict(filters)
    rows = viewer.visible(find_work(viewer, exact.pop("q"))) if "q" in exact else _work(viewer)
    return cursor.page(filtered(rows, exact))


def get_work(viewer: Viewer, pk: int) -> WorkRecord:
    return get_object_or_404(_work(viewer), pk=pk)


def list_allocations(viewer: Viewer, filters: Filters, cursor: Cursor) -> CursorPage[AllocationRecord]:
    exact = dict(filters)
    rows = open_during(_allocations(viewer), "placed_at", exact.pop("since", None), exact.pop("until", None))
    return cursor.page(filtered(rows, exact, **WORK_COLUMNS))


def get_allocation(viewer: Viewer, pk: int) -> AllocationRecord:
    return get_object_or_404(_allocations(viewer), pk=pk)


def find_allocation(viewer: Viewer, source: Source, key: str) -> AllocationRecord | None:
    """Returns the allocation that the scheduler calls `key`, with its work."""
    return viewer.visible(AllocationRecord.objects.filter(source=source, key=key)).select_related("work").first()


def latest_allocations(viewer: Viewer, work: WorkRecord) -> list[AllocationRecord]:
    rows = viewer.visible(work.allocations.select_related("node").defer("node__shape_json"))
    return list(rows.order_by("-id")[:MOST_SHOWN])
