"""Reads the sources that a viewer may see."""

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404

from dashboard.common.paging import Cursor, CursorPage
from dashboard.common.viewer import Viewer
from dashboard.ledger.models import Source
from dashboard.ledger.querysets import Filters, filtered


def _sources(viewer: Viewer) -> QuerySet[Source]:
    return viewer.shared(Source.objects.all(), "pk")


def _as_seen_by(viewer: Viewer, source: Source) -> Source:
    """Hides what the connector last reported from a team, since an error may name any job, pipeline or namespace."""
    if viewer.restricted:
        source.reported_detail = ""
    return source


def all_sources(viewer: Viewer) -> list[Source]:
    return [_as_seen_by(viewer, source) for source in _sources(viewer)]


def list_sources(viewer: Viewer, filters: Filters, cursor: Cursor) -> CursorPage[Source]:
    page = cursor.page(filtered(_sources(viewer), filters))
    return page._replace(rows=[_as_seen_by(viewer, source) for source in page.rows])


def get_source(viewer: Viewer, name: str) -> Source:
    return _as_seen_by(viewer, get_object_or_404(_sources(viewer), name=name))


def find_source(viewer: Viewer, name: str) -> Source | None:
    return _sources(viewer).filter(name=name).first()


def bound_source(viewer: Viewer) -> Source | None:
    """Returns the one source that the viewer's token is bound to, if it is bound."""
    return None if viewer.source_id is None else _sources(viewer).first()
