"""Reads teams and people. Only an operator sees teams, since they name every namespace and person."""

from django.contrib.auth.models import User
from django.db.models import F, QuerySet
from django.shortcuts import get_object_or_404

from dashboard.access.models import Team
from dashboard.common.paging import Cursor, CursorPage
from dashboard.common.viewer import Viewer
from dashboard.ledger.querysets import Filters, filtered

MOST_OPERATORS = 5


def _teams(viewer: Viewer) -> QuerySet[Team]:
    rows = Team.objects.prefetch_related("grants__source", "members")
    return rows if viewer.operator and viewer.source_id is None else rows.none()


def list_teams(viewer: Viewer, filters: Filters, cursor: Cursor) -> CursorPage[Team]:
    return cursor.page(filtered(_teams(viewer), filters))


def get_team(viewer: Viewer, pk: int) -> Team:
    return get_object_or_404(_teams(viewer), pk=pk)


def people_named(viewer: Viewer, names: list[str]) -> list[User]:
    return list(User.objects.filter(username__in=names)) if names and viewer.operator else []


def operators_to_ask() -> list[User]:
    """Returns the operators who signed in last, for somebody who needs to be put in a team."""
    operators = User.objects.filter(is_superuser=True, is_active=True)
    return list(operators.order_by(F("last_login").desc(nulls_last=True))[:MOST_OPERATORS])
