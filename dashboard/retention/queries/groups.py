"""Groups the latest failures that are alike, so that a crash loop takes one row of the Failures page."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from django.db.models import F, Q, QuerySet

from dashboard.common.ids import ID_PATTERN
from dashboard.common.paging import ROWS, NumberedPage
from dashboard.common.viewer import Viewer
from dashboard.ledger.models import Source
from dashboard.ledger.querysets import Filters, of_job, unindexed
from dashboard.retention.models import FailureRecord
from dashboard.retention.queries.failures import failures_by_id
from dashboard.retention.search import NEWEST_FIRST, in_window, search_failures

GROUPED_AT_ONCE = 2000  # With this bound, grouping costs the same however many failures are kept.
MOST_CHOICES = 200
EXACT_FILTERS = ("namespace", "name", "node", "pool")
POSITION = re.compile(rf"(-?[0-9]{{1,12}}(?:\.[0-9]{{1,20}})?)_({ID_PATTERN})")  # A position is a time and an id.


@dataclass
class FailureGroup:
    latest_id: int
    since: float = 0
    count: int = 0
    pinned: int = 0
    names: set[str] = field(default_factory=set)
    nodes: set[str] = field(default_factory=set)
    latest: FailureRecord | None = None


class GroupedFailures(NamedTuple):
    groups: NumberedPage[FailureGroup]
    total: int  # This many failures were grouped.
    kinds: int  # They made this many groups.
    earlier: str  # If there are more failures, this value of the filter `from` selects them.
    logs_since: float | None  # If this is set, the search left out logs of earlier failures.


class FailureChoices(NamedTuple):
    jobs: list[str]
    nodes: list[str]


def failure_choices(viewer: Viewer) -> FailureChoices:
    """Returns the jobs and nodes of the latest failures, to suggest in the page's filters."""
    rows = viewer.visible(FailureRecord.objects.order_by(*NEWEST_FIRST)).values_list("parent", "job", "node")
    latest = list(rows[:GROUPED_AT_ONCE])
    jobs, nodes = dict.fromkeys(row[0] or row[1] for row in latest), dict.fromkeys(row[2] for row in latest if row[2])
    return FailureChoices(sorted(list(jobs)[:MOST_CHOICES]), sorted(list(nodes)[:MOST_CHOICES]))


def grouped_failures(viewer: Viewer, sources: Sequence[Source] | None, filters: Filters, page: int) -> GroupedFailures:
    """Returns a page of groups, newest first. With the filter `like` or `pinned`, each failure is its own group."""
    columns = "id", "failed_at", "likeness", "pinned", "name", "node"
    rows, logs_since = search_failures(viewer, _selected(viewer, sources, filters), filters.get("q", ""))
    window = list(rows.order_by(*NEWEST_FIRST).values_list(*columns)[: GROUPED_AT_ONCE + 1])
    one_by_one = "like" in filters or "pinned" in filters
    groups: dict[int, FailureGroup] = {}
    for pk, failed_at, likeness, pinned, name, node in window[:GROUPED_AT_ONCE]:
        if (key := pk if one_by_one else likeness) not in groups:
            groups[key] = FailureGroup(pk)
        group = groups[key]
        group.since, group.count, group.pinned = failed_at, group.count + 1, group.pinned + pinned
        group.names.add(name)
        group.nodes.update([node] if node else [])
    start = (page - 1) * ROWS
    shown = {group.latest_id: group for group in list(groups.values())[start : start + ROWS]}
    for latest in failures_by_id(viewer, shown):
        shown[latest.pk].latest = latest
    return GroupedFailures(
        groups=NumberedPage([group for group in shown.values() if group.latest], page, len(groups) > start + ROWS),
        total=min(len(window), GROUPED_AT_ONCE),
        kinds=len(groups),
        earlier=f"{window[-1][1]!r}_{window[-1][0]}" if len(window) > GROUPED_AT_ONCE else "",
        logs_since=logs_since,
    )


def _selected(viewer: Viewer, sources: Sequence[Source] | None, filters: Filters) -> QuerySet[FailureRecord]:
    rows = viewer.visible(FailureRecord.objects.filter(**{n: filters[n] for n in EXACT_FILTERS if n in filters}))
    if sources is not None:
        has_narrower_index = filters.keys() & {"job", "node", "like", "pinned"}
        rows = rows.alias(origin=unindexed("source") if has_narrower_index else F("source"))
        rows = rows.filter(origin__in=[source.pk for source in sources])
    if "job" in filters:
        rows = rows.filter(of_job(filters["job"]))
    if "pinned" in filters:
        rows = rows.filter(pinned=True)
    if like := filters.get("like"):
        rows = rows.filter(likeness=int(like)) if re.fullmatch(ID_PATTERN, like) else rows.none()
    if position := POSITION.fullmatch(filters.get("from", "")):
        failed_at, pk = float(position[1]), int(position[2])
        rows = rows.filter(Q(failed_at__lt=failed_at) | Q(pk__lte=pk), failed_at__lte=failed_at)
    return rows.filter(in_window(filters))
