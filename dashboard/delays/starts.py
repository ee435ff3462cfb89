"""Counts how many allocations were starting on one node over time."""

from collections import Counter
from typing import NamedTuple

from dashboard.common.viewer import Viewer
from dashboard.delays import phases
from dashboard.delays.models import DAY
from dashboard.delays.selection import Window
from dashboard.ledger.models import NodeRecord, Phase

MOST_ALLOCATIONS = 10_000  # At most this many allocations are read, so a busier node's chart begins later.
NEEDED = ("node", "work_id", "key", "phase", "wanted_at", "placed_at", "started_at", "ended_at", "held")


class StartingSeries(NamedTuple):
    # Each item is the most that were starting at once in a step, or None if that step was not read.
    peaks: list[int | None]
    started: list[int | None]


def starts_on(viewer: Viewer, node: NodeRecord, window: Window) -> StartingSeries:
    """Reads allocations rather than samples, so it also counts those that never ran or are starting now."""
    rows = viewer.visible(node.allocations.only(*NEEDED))
    recent = list(
        rows.filter(placed_at__range=(window.start - DAY, window.edges[-1])).order_by("-placed_at")[:MOST_ALLOCATIONS]
    )
    known_from = recent[-1].placed_at if len(recent) == MOST_ALLOCATIONS else window.start
    still_starting = rows.filter(ended_at=None, started_at=None)[:MOST_ALLOCATIONS]
    allocations = list({*recent, *still_starting})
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
