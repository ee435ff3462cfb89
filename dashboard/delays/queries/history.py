"""Reads how long work has waited, for the Delays page, a node's chart and the API."""

import time
from typing import TYPE_CHECKING, NamedTuple

from django.db.models import Sum

from dashboard.common.viewer import Viewer
from dashboard.delays.oldest import oldest_waits, tallies_of
from dashboard.delays.queues import Queues, queues
from dashboard.delays.selection import RANGES, Selection, Window
from dashboard.delays.starts import StartingSeries, starts_on
from dashboard.ledger.models import AllocationRecord, NodeRecord, WaitRecord
from dashboard.waits.queries import waits_by_id

if TYPE_CHECKING:  # That module imports NumPy, which is large, so it is loaded only when somebody asks for a figure.
    from dashboard.delays.percentiles import DelayDistribution, Summary

MOST_OLDEST = 5
OVERDUE = 30  # A start that has had no sample for this many seconds shows that measuring is behind.


class DelayHistory(NamedTuple):
    spread: "DelayDistribution"
    queues: Queues
    behind: bool  # Some starts have not been measured yet.


class StillWaiting(NamedTuple):
    copies: int
    oldest: list[WaitRecord]


def percentiles_by_phase(
    viewer: Viewer, selection: Selection, since: float | None, until: float | None
) -> "dict[str, Summary]":
    from dashboard.delays import percentiles

    return percentiles.by_phase(selection.visible_to(viewer), since, until)


def delay_history(viewer: Viewer, selection: Selection, window: Window) -> DelayHistory:
    from dashboard.delays import percentiles

    selection = selection.visible_to(viewer)
    return DelayHistory(percentiles.spread(selection, window), queues(selection, window), is_behind(viewer, selection))


def is_behind(viewer: Viewer, selection: Selection) -> bool:
    unmeasured = viewer.visible(AllocationRecord.objects.filter(source__in=selection.sources, sampled=False))
    return unmeasured.filter(started_at__lt=time.time() - OVERDUE).exists()


def default_range(viewer: Viewer, selection: Selection) -> str:
    """Returns the shortest range that shows the last day's starts, since a new or imported source has only minutes."""
    sources = selection.visible_to(viewer).sources
    end = max((source.now for source in sources), default=0)
    for name, shorter in (("24h", "6h"), ("6h", "1h")):
        span = end - RANGES[name].length, end - RANGES[shorter].length
        if any(Selection([source], viewer=viewer).samples(*span).exists() for source in sources):
            return name
    return "1h"


def still_waiting(viewer: Viewer, selection: Selection) -> StillWaiting:
    """Returns the work that has not started. It is in no percentile yet, and may have waited longest of all."""
    selection = selection.visible_to(viewer)
    if selection.job or selection.node:
        waits = selection.among(WaitRecord.objects.filter(ended_at=None))
        copies = waits.aggregate(copies=Sum("count"))["copies"]
        ids = list(waits.order_by("waiting_since", "id").values_list("id", flat=True)[:MOST_OLDEST])
    else:
        copies = tallies_of(selection).aggregate(copies=Sum("copies"))["copies"]
        candidates = sorted(oldest_waits(selection, MOST_OLDEST), key=lambda wait: (-wait.age, wait.id))
        ids = [wait.id for wait in candidates[:MOST_OLDEST]]
    clocks = {source.pk: source.now for source in selection.sources}
    oldest = sorted(waits_by_id(viewer, ids), key=lambda wait: wait.waiting_since - clocks[wait.source_id])
    return StillWaiting(copies or 0, oldest)


def starting_over_time(viewer: Viewer, node: NodeRecord, window: Window) -> StartingSeries:
    return starts_on(viewer, node, window) if viewer.sees_source(node.source_id) else StartingSeries([], [])
