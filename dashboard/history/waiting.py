"""Works out how many copies waited during a window, and the time that they lost."""

from collections import defaultdict
from collections.abc import Iterator
from heapq import nlargest
from itertools import pairwise
from typing import Any, NamedTuple

from dashboard.delays.selection import Selection
from dashboard.facts import Reason
from dashboard.history.periods import Period, StepSums
from dashboard.history.rows import SourceRows, of_named_work, open_in
from dashboard.ledger import counts, node_history
from dashboard.ledger.models import WaitRecord

GROUPINGS = ("reason", "namespace", "job", "pool", "node")
NEEDED = (
    *("id", "work_id", "node_id", "derived", "reason", "pool", "waiting_since", *counts.COLUMNS),
    *("node__name", "node__pool", "work__namespace", "work__job", "work__parent"),
)
MOST_WAITS = 20


class Peak(NamedTuple):
    copies: float
    time: float


class WaitInWindow(NamedTuple):
    lost: float
    most: float  # At most this many copies waited within the window.
    pk: int


class WaitingFigures(NamedTuple):
    lost: dict[str, list[tuple[str, float]]]  # Each of `GROUPINGS` has names with their copy-seconds, the most first.
    depth: dict[str, list[float]]  # Each reason has the mean number of copies in each step.
    peaks: list[Peak]  # Each step has one.
    waits: int
    worst: list[WaitInWindow]
    approximate: bool
    # Each source id, namespace and job maps to when each of its works began to wait, if that was in the window.
    arrivals: dict[tuple[int, str, str], dict[int, float]]

    @property
    def peak(self) -> Peak:
        return max(self.peaks, key=lambda peak: peak.copies)

    @property
    def worst_time(self) -> float:
        """Returns the peak of the step in which most copies waited for capacity, or else the window's peak."""
        depths = self.depth.get(Reason.CAPACITY)
        return (self.peaks[depths.index(max(depths))] if depths else self.peak).time

    @property
    def total(self) -> float:
        return sum(seconds for _, seconds in self.lost["reason"])


def waits_in(selection: Selection, period: Period, most: int) -> list[SourceRows]:
    rows = selection.viewer.visible(WaitRecord.objects.filter(of_named_work(selection)))
    return open_in(rows, selection, period, most, start="since", pool="pool", noun="waits")


def spans_with_pools(wait: Any, rows: SourceRows) -> Iterator[tuple[float, float, str, float]]:
    earlier = rows.moved.get(wait.node_id) if wait.derived else None
    for start, end, copies in counts.spans_of(wait, *rows.period):
        parts = (
            node_history.pools_during(earlier, wait.node__pool, start, end) if earlier else [(start, end, wait.pool)]
        )
        for first, last, pool in parts:
            yield first, last, pool, copies


def read_waiting(selection: Selection, period: Period, found: list[SourceRows]) -> WaitingFigures:
    sums: defaultdict[tuple[str, ...], float] = defaultdict(float)
    depth: defaultdict[str, StepSums] = defaultdict(lambda: StepSums(period))
    changes: defaultdict[float, float] = defaultdict(float)
    arrivals: defaultdict[tuple[int, str, str], dict[int, float]] = defaultdict(dict)
    waits, approximate = [], False
    for rows in found:
        for wait in rows.read(*NEEDED):
            job, lost, most = wait.work__parent or wait.work__job, 0.0, 0.0
            for start, end, pool, copies in spans_with_pools(wait, rows):
                if selection.pool in ("", pool):
                    seconds = copies * (end - start)
                    sums[wait.reason, wait.work__namespace, job, pool, wait.node__name or ""] += seconds
                    depth[wait.reason].add(start, end, copies)
                    changes[start] += copies
                    changes[end] -= copies
                    lost, most = lost + seconds, max(most, copies)
                    approximate |= isinstance(copies, float)
            if lost:
                waits.append(WaitInWindow(lost, most, wait.id))
                if wait.waiting_since >= period.since:
                    works = arrivals[rows.source.pk, wait.work__namespace, job]
                    works[wait.work_id] = min(wait.waiting_since, works.get(wait.work_id, period.until))
    ranked = {grouping: largest_first(sums, position) for position, grouping in enumerate(GROUPINGS)}
    ranked["node"] = [row for row in ranked["node"] if row[0]]
    means = {reason: depth[reason].means() for reason, _ in ranked["reason"]}
    worst = nlargest(MOST_WAITS, waits, key=lambda wait: (wait.lost, wait.most, -wait.pk))
    return WaitingFigures(ranked, means, peaks_of(changes, period), len(waits), worst, approximate, arrivals)


def largest_first(sums: dict[tuple[str, ...], float], position: int) -> list[tuple[str, float]]:
    totals: defaultdict[str, float] = defaultdict(float)
    for names, seconds in sums.items():
        totals[names[position]] += seconds
    return sorted(
        ((name, round(total, 6)) for name, total in totals.items() if total), key=lambda row: (-row[1], row[0])
    )


def peaks_of(changes: dict[float, float], period: Period) -> list[Peak]:
    """Returns the most copies that waited in each step, and when they first did."""
    times, level, peaks = sorted(changes, reverse=True), 0.0, []
    for start, end in pairwise(period.edges):
        while times and times[-1] <= start:
            level = round(level + changes[times.pop()], 9)
        peak = Peak(round(level, 3), start)
        while times and times[-1] < end:
            level = round(level + changes[time := times.pop()], 9)
            if round(level, 3) > peak.copies:
                peak = Peak(round(level, 3), time)
        peaks.append(peak)
    return peaks
