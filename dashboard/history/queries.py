"""Reads a window of the past, or one moment of it, for the Delays page and the API."""

import time
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

from django.db.models import Count, F, Min
from django.db.models.functions import Floor

from dashboard.common.viewer import Viewer
from dashboard.delays.selection import Selection
from dashboard.history import reserved
from dashboard.history.changes import PastChange, changes_in
from dashboard.history.periods import INSTANT, Period
from dashboard.history.reserved import MeanHeld, PoolUse
from dashboard.history.rows import MOST_ROWS, WindowTooLarge, of_named_work
from dashboard.history.waiting import WaitingFigures, read_waiting, waits_in
from dashboard.ledger.expiry import KEEP_HISTORY
from dashboard.ledger.models import WaitRecord
from dashboard.retention.models import FailureRecord
from dashboard.waits.queries import waits_by_id

if TYPE_CHECKING:  # That module imports NumPy, which is large, so it is loaded only when somebody asks for a figure.
    from dashboard.delays.percentiles import DelayDistribution, Summary

MOST_FAILURE_GROUPS = 8


class WindowTotals(NamedTuple):
    waiting: WaitingFigures
    reserved: dict[str, list[MeanHeld]]  # This has the means by namespace, and by job.
    changes: list[PastChange]


class ListedWait(NamedTuple):
    wait: WaitRecord
    copies: float  # At most this many copies waited at once.
    lost: float  # This is copies times seconds, within the window.


class FailureCounts(NamedTuple):
    steps: list[int]
    groups: list[tuple[str, str, int, int]]  # Each item is a job, a cause, a count and the id of the first.

    @property
    def total(self) -> int:
        return sum(self.steps)


class EarlierWindow(NamedTuple):
    waiting: WaitingFigures
    total: "Summary"
    failures: int


class Review(NamedTuple):
    period: Period
    waiting: WaitingFigures
    worst: list[ListedWait]
    spread: "DelayDistribution"
    pools: list[PoolUse]
    pools_at_worst: list[PoolUse]  # These are the pools as they stood at `waiting.worst_time`.
    failures: FailureCounts
    changes: list[PastChange]
    before: EarlierWindow | None  # This is None if that window is too large, or no longer kept.


class MomentInWindow(NamedTuple):
    time: float
    waiting: WaitingFigures
    waits: list[ListedWait]
    pools: list[PoolUse]


def current_time(selection: Selection) -> float:
    return max((source.now for source in selection.sources), default=time.time())


def kept_since(selection: Selection) -> float:
    """Returns the earliest time for which every source still has its waits and allocations."""
    return current_time(selection) - KEEP_HISTORY


def window_totals(viewer: Viewer, selection: Selection, period: Period) -> WindowTotals:
    """Raises `WindowTooLarge`, as the functions below do, before it reads any row."""
    selection = selection.visible_to(viewer)
    waits = waits_in(selection, period, MOST_ROWS)
    spans = reserved.held_spans(selection, reserved.allocations_in(selection, period, MOST_ROWS, others=False))
    waiting = read_waiting(selection, period, waits)
    means = {name: reserved.means_by(name, chain(*spans.values()), period) for name in ("namespace", "job")}
    sized = {
        name: [mean for mean in rows if mean.memory or mean.cpu or mean.millicores] for name, rows in means.items()
    }
    return WindowTotals(waiting, sized, changes_in(selection, period, waiting))


def review_of(
    viewer: Viewer, selection: Selection, period: Period, most_rows: int, *, stack: str, measure: str
) -> Review:
    """`most_rows` limits the waits and the allocations. `stack` and `measure` say how each pool's use is shown."""
    from dashboard.delays import percentiles

    selection = selection.visible_to(viewer)
    waits, allocations = (
        waits_in(selection, period, most_rows),
        reserved.allocations_in(selection, period, most_rows, others=True),
    )
    waiting = read_waiting(selection, period, waits)
    return Review(
        period,
        waiting,
        listed_waits(viewer, waiting),
        percentiles.from_samples(selection, period.edges),
        reserved.pool_uses(selection, period, allocations, stack, measure),
        pools_in(selection, instant(selection, waiting.worst_time), stack, measure) if waiting.total else [],
        failures_in(selection, period),
        changes_in(selection, period, waiting),
        earlier_window(selection, period.before, most_rows),
    )


def earlier_window(selection: Selection, period: Period, most_rows: int) -> EarlierWindow | None:
    from dashboard.delays import percentiles

    if (waiting := waiting_during(selection.viewer, selection, period, most_rows)) is None:
        return None
    total = percentiles.from_samples(selection, period).phases["total"]
    return EarlierWindow(waiting, total, failures_in(selection, period).total)


def instant(selection: Selection, at: float) -> Period:
    present = current_time(selection)
    return Period(at, at + INSTANT) if at + INSTANT <= present else Period(present - INSTANT, present)


def pools_in(selection: Selection, period: Period, stack: str, measure: str) -> list[PoolUse]:
    allocations = reserved.allocations_in(selection, period, MOST_ROWS, others=True)
    return reserved.pool_uses(selection, period, allocations, stack, measure)


def moment_of(viewer: Viewer, selection: Selection, at: float, *, stack: str, measure: str) -> MomentInWindow:
    selection = selection.visible_to(viewer)
    period = instant(selection, at)
    waiting = read_waiting(selection, period, waits_in(selection, period, MOST_ROWS))
    pools = pools_in(selection, period, stack, measure)
    return MomentInWindow(period.since, waiting, listed_waits(viewer, waiting), pools)


def waiting_during(viewer: Viewer, selection: Selection, period: Period, most_rows: int) -> WaitingFigures | None:
    """Returns None if the window has more than `most_rows` waits, or begins before those that are kept."""
    selection = selection.visible_to(viewer)
    if period.since < kept_since(selection):
        return None
    try:
        return read_waiting(selection, period, waits_in(selection, period, most_rows))
    except WindowTooLarge:
        return None


def listed_waits(viewer: Viewer, waiting: WaitingFigures) -> list[ListedWait]:
    waits = {wait.pk: wait for wait in waits_by_id(viewer, [each.pk for each in waiting.worst])}
    return [ListedWait(waits[each.pk], each.most, each.lost) for each in waiting.worst if each.pk in waits]


def failures_in(selection: Selection, period: Period) -> FailureCounts:
    rows = FailureRecord.objects.filter(of_named_work(selection, ""), source__in=selection.sources)
    rows = rows.filter(**{name: value for name in ("pool", "node") if (value := getattr(selection, name))})
    rows = selection.viewer.visible(rows).filter(failed_at__gte=period.since, failed_at__lt=period.until)
    steps = [0] * (len(period.edges) - 1)
    by_step = rows.annotate(step=Floor((F("failed_at") - period.since) / period.step))
    for step, count in by_step.values_list("step").annotate(Count("id")):
        steps[min(int(step), len(steps) - 1)] += count
    kinds = rows.values("likeness").annotate(count=Count("id"), first=Min("id")).order_by("-count", "first")
    counts = dict(kinds.values_list("first", "count")[:MOST_FAILURE_GROUPS])
    firsts = FailureRecord.objects.filter(pk__in=counts).values_list("parent", "job", "cause", "id")
    groups = [(parent or job, cause, counts[pk], pk) for parent, job, cause, pk in firsts]
    return FailureCounts(steps, sorted(groups, key=lambda group: (-group[2], group[3])))
