"""Measures the share of work that asks the gate before it starts."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from dashboard.common.viewer import Viewer
from dashboard.ledger.models import AllocationRecord, NodeRecord, Source
from dashboard.limits.models import DAY, FAMILY, Limit, Ticket, TicketLabels

STARTS_SAMPLED = 200
INSTANT = 0.5  # Work that starts within this many seconds of its grant hardly holds a starting slot.


class GatedShare(NamedTuple):
    asked: int
    of: int


class ObservedStart(NamedTuple):
    node: str
    labels: TicketLabels
    asked: bool
    instant: bool


def observed_starts(viewer: Viewer, source: Source, node: NodeRecord | None = None) -> list[ObservedStart]:
    """Returns the latest allocations that ran, and whether each had asked the gate."""
    if not source.gate.applies:
        return []
    if node:
        samples = [node.allocations.order_by("-placed_at")]
    else:
        rows = AllocationRecord.objects.filter(source=source)
        samples = [
            rows.filter(ended_at=None).order_by("-id"),
            rows.filter(ended_at__isnull=False).order_by("-ended_at"),
        ]
    # A build that asks as a whole does so under a name that none of its steps has.
    field, column = ("allocation", "key") if source.gate.asks_per_allocation else ("work", "work")
    columns = (column, "started_at", "node__name", "node__pool", "work__namespace", FAMILY)
    since = time.time() - DAY
    latest = (row for sample in samples for row in sample.values_list(*columns)[:STARTS_SAMPLED])
    ran = {row[0]: row[1:] for row in latest if (row[1] or 0) > since and viewer.sees(source.pk, row[4])}
    tickets = Ticket.objects.filter(**{f"{field}__in": ran}, never_asked=False)
    found = tickets.values_list("source", field, "granted_at")
    grants = {name: granted_at for source_id, name, granted_at in found if source_id == source.pk}
    return [
        ObservedStart(name, TicketLabels(None, *labels), key in grants, started_at - (grants.get(key) or 0) < INSTANT)
        for key, (started_at, name, *labels) in ran.items()
    ]


def covered_by(limit: Limit, starts: Iterable[ObservedStart]) -> list[ObservedStart]:
    return [start for start in starts if limit.node in ("", start.node) and limit.covers_work(start.labels)]


def share_of(starts: Iterable[ObservedStart]) -> GatedShare:
    asked = [start.asked for start in starts]
    return GatedShare(sum(asked), len(asked))
