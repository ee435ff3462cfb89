"""Reads retention rules. A token that is bound to a source sees only the rules that name that source."""

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404

from dashboard.common.paging import Cursor, CursorPage
from dashboard.common.viewer import Viewer
from dashboard.ledger.querysets import Filters, filtered
from dashboard.retention.models import RetentionRule


def _rules(viewer: Viewer) -> QuerySet[RetentionRule]:
    return viewer.applicable(RetentionRule.objects.select_related("source"))


def list_rules(viewer: Viewer, filters: Filters, cursor: Cursor) -> CursorPage[RetentionRule]:
    return cursor.page(filtered(_rules(viewer), filters))


def get_rule(viewer: Viewer, pk: int) -> RetentionRule:
    return get_object_or_404(_rules(viewer), pk=pk)
