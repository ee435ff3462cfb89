"""Reads failures. Every `FailureRecord` that is returned has its `expires_at`."""

from collections.abc import Iterable
from typing import NamedTuple

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404
from msgspec.structs import replace

from dashboard.common.paging import Cursor, CursorPage
from dashboard.common.viewer import Viewer
from dashboard.explain.others import ANOTHER_TEAM
from dashboard.ledger.models import NodeRecord, WorkRecord
from dashboard.ledger.old_sentences import without_names
from dashboard.ledger.querysets import Filters, filtered
from dashboard.retention import failure_context
from dashboard.retention.failure_context import FailureContext, Neighbour
from dashboard.retention.models import FailureRecord, RetentionRule, Tail
from dashboard.retention.rules import RetentionPolicy
from dashboard.retention.search import NEWEST_FIRST, in_window, search_failures

MOST_LINKS = 5
LARGE_COLUMNS = ("events_json", "circumstances_json")


class FailureLink(NamedTuple):
    """This is as much of a failure as another page needs in order to link to it."""

    pk: int
    cause: str
    node: str
    failed_at: float


class FailureDetails(NamedTuple):
    failure: FailureRecord
    context: FailureContext
    logs: list[Tail]  # This is empty if the viewer may not read logs.
    may_read_logs: bool


class RelatedToFailure(NamedTuple):
    alike: list[FailureLink]
    replacement: FailureLink | None  # This is set if the allocation that replaced it failed too.
    work: WorkRecord | None
    node: NodeRecord | None


def _failures(viewer: Viewer) -> QuerySet[FailureRecord]:
    return viewer.visible(FailureRecord.objects.select_related("source"))


def _with_expiry(stored: Iterable[FailureRecord]) -> list[FailureRecord]:
    failures = list(stored)
    rules = list(RetentionRule.objects.all()) if failures else []
    policies = {source: RetentionPolicy(source, rules) for source in {failure.source for failure in failures}}
    for failure in failures:
        failure.expires_at = policies[failure.source].expiry_of(failure)
    return failures


def _links(rows: QuerySet[FailureRecord]) -> list[FailureLink]:
    return list(map(FailureLink._make, rows.values_list(*FailureLink._fields)[:MOST_LINKS]))


def list_failures(viewer: Viewer, filters: Filters, cursor: Cursor) -> CursorPage[FailureRecord]:
    return find_failures(viewer, filters, cursor)[0]


def find_failures(viewer: Viewer, filters: Filters, cursor: Cursor) -> tuple[CursorPage[FailureRecord], float | None]:
    """Also returns the time before which the search left logs out, if it did."""
    exact = {name: value for name, value in filters.items() if name not in ("q", "since", "until")}
    rows = filtered(_failures(viewer), exact).filter(in_window(filters))
    found = search_failures(viewer, rows, filters.get("q", ""))
    page = cursor.page(found.rows.defer(*LARGE_COLUMNS))
    return page._replace(rows=_with_expiry(page.rows)), found.logs_since


def get_failure(viewer: Viewer, pk: int) -> FailureRecord:
    return _with_expiry([get_object_or_404(_failures(viewer), pk=pk)])[0]


def failures_by_id(viewer: Viewer, ids: Iterable[int]) -> list[FailureRecord]:
    return _with_expiry(_failures(viewer).filter(pk__in=ids).defer(*LARGE_COLUMNS))


def details_of(viewer: Viewer, failure: FailureRecord) -> FailureDetails:
    """Returns what led up to a failure, and its logs with those of the failed task first."""
    may_read_logs = viewer.for_logs().sees(failure.source_id, failure.namespace)
    tails = list(failure.tails.all()) if may_read_logs else []
    tails.sort(key=lambda tail: (tail.task != failure.task, tail.task, tail.stream))
    context = failure_context.of(failure)
    if viewer.restricted:
        context = _without_other_teams(viewer, failure.source_id, context)
    return FailureDetails(failure, context, tails, may_read_logs)


def _without_other_teams(viewer: Viewer, source_id: int, context: FailureContext) -> FailureContext:
    """Merges the neighbours that the viewer may not see into one, which has no name."""
    neighbours = [other for other in context.neighbours if viewer.sees(source_id, other.namespace)]
    if hidden := sum(other.count for other in context.neighbours if other not in neighbours):
        neighbours.append(Neighbour("", ANOTHER_TEAM, "", hidden))
    waits = tuple(replace(wait, summary=without_names(wait.summary)) for wait in context.waits)
    return replace(context, waits=waits, neighbours=tuple(neighbours))


def related_to(viewer: Viewer, failure: FailureRecord) -> RelatedToFailure:
    source = failure.source_id
    others = _failures(viewer).filter(source=source)
    replacements = _links(others.filter(allocation=failure.replacement)) if failure.replacement else []
    return RelatedToFailure(
        alike=_links(others.filter(likeness=failure.likeness).exclude(pk=failure.pk).order_by(*NEWEST_FIRST)),
        replacement=next(iter(replacements), None),
        work=WorkRecord.objects.filter(source=source, digest=failure.work_digest).first(),
        node=NodeRecord.objects.filter(source=source, key=failure.node_key).defer("shape_json").first(),
    )


def latest_failures_of(viewer: Viewer, work: WorkRecord) -> list[FailureLink]:
    return _links(_failures(viewer).filter(source=work.source_id, work_digest=work.digest).order_by(*NEWEST_FIRST))
