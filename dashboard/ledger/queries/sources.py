"""Reads the sources that a viewer may see."""

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404

from dashboard.common.paging import Cursor, CursorPage
from dashboard.common.viewer import Viewer
from dashboard.ledger.models import Source
from dashboard.ledger.querysets import Filters, filtered


def _sources(viewer: Viewer) -> QuerySet[Source]:
    return viewer.shared(Source.objects.all(), "pk")


def all_sources(viewer: Viewer) -> list[Source]:
    return list(_sources(viewer))


def list_sources(viewer: Viewer, filters: Filters, cursor: Cursor) -> CursorPage[Source]:
    return cursor.page(filtered(_sources(viewer), filters))


def get_source(viewer: Viewer, name: str) -> Source:
    return get_object_or_404(_sources(viewer), name=name)


def find_source(viewer: Viewer, name: str) -> Source | None:
    return _sources(viewer).filter(name=name).first()


def bound_source(viewer: Viewer) -> Source | None:
    """Returns the one source that the viewer's token is bound to, if it is bound."""
    return None if viewer.source_id is None else _sources(viewer).first()
