"""How many allocations were starting on one node over time."""

from collections import Counter
from typing import NamedTuple

from dashboard.delays import phases
from dashboard.delays.models import DAY
from dashboard.delays.selection import Window
from dashboard.ledger.models import NodeRecord, Phase

MOST = 10_000  # Allocations read. On a busier node the chart begins later.
NEEDED = ("node", "work_id", "key", "phase", "wanted_at", "placed_at", "started_at", "ended_at", "held")


class StartingSeries(NamedTuple):
    peaks: list[int | None]  # The most at once in each step; None where it was not read.
    started: list[int | None]


def starts_on(node: NodeRecord, window: Window) -> StartingSeries:
    """Unlike samples, this counts those that never ran, and those that are starting now."""
    rows = node.allocations.only(*NEEDED)
    recent = list(rows.filter(placed_at__gte=window.start - DAY).order_by("-placed_at")[:MOST])
    known_from = recent[-1].placed_at if len(recent) == MOST else window.start
    stuck = rows.filter(ended_at=None, started_at=None)[:MOST]
    allocations = list({*recent, *stuck})
    holds = phases.holds_of(node.source, allocations)
    changes = []
    for row in allocations:
        until = row.started_at or row.ended_at or (window.end if row.phase == Phase.STARTING else None)
        if until and (starting := phases.split(row, holds[row.key], until).starting):
            changes += [(round(until - starting, 3), 1), (round(until, 3), -1)]
    changes.sort(reverse=True)
    started = Counter(row.started_at // window.step * window.step for row in allocations if row.started_at)
    level, found = 0, StartingSeries([], [])
    for start in window.starts:
        while changes and changes[-1][0] <= start:
            level += changes.pop()[1]
        peak = level
        while changes and changes[-1][0] < start + window.step:
            level += changes.pop()[1]
            peak = max(peak, level)
        found.peaks.append(peak if start >= known_from else None)
        found.started.append(started[start] if start >= known_from else None)
    return found
