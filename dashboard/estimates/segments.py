"""Estimates the part of a long queue that lies behind its front, in a bounded number of segments."""

from collections.abc import Collection
from itertools import accumulate

import numpy as np
from django.db.models import Avg, F, Max, Min, Sum
from django.db.models.functions import Coalesce

from dashboard.estimates.forecasts import ForecastEntry
from dashboard.estimates.queues import OpenQueue, QueueScene
from dashboard.forecast.methods import Estimator
from dashboard.forecast.record import Method
from dashboard.forecast.scene import JobKey, Waiter
from dashboard.forecast.survival import FEWEST_SPELLS, remaining_by_survival
from dashboard.simulate.model import Requirement

SEGMENTS = 200
MOST_SEGMENTS = 2000  # Each priority has segments of its own, up to this many in all.
PACE_FROM = 200
SLOWER = 1.5  # Over the time that a long queue takes, its pace may well fall by this factor.


def segments_of(
    queue: OpenQueue, read: QueueScene, estimator: Estimator, front: Collection[int]
) -> list[tuple[int, int, ForecastEntry | None]]:
    rest = queue.waits().exclude(pk__in=list(front))
    ids = rest.aggregate(first=Min("id"), last=Max("id"))
    if ids["first"] is None:
        return []
    width = (ids["last"] - ids["first"]) // SEGMENTS + 1
    grouped = rest.annotate(priority=Coalesce("work__priority", 0), segment=F("id") / width)
    sums = grouped.values_list("priority", "segment").annotate(Min("id"), Sum("count"), Avg("counted_at"))
    rows = list(sums.order_by("-priority", "segment")[:MOST_SEGMENTS])
    entries: list[ForecastEntry | None] = [None] * len(rows)
    if read.ahead[0] is None:
        stand_ins = [Waiter(0, JobKey("", "", ""), Requirement(), row[4], row[4]) for row in rows]
        basis = f"Based on {len(read.scene.spells):,} similar waits and how long this one has lasted."
        bounds = remaining_by_survival(read.scene, stand_ins).tolist()
        entries = [None if np.isnan(p50) else ForecastEntry(p50, p90, None, basis) for p50, p90 in bounds]
    elif pace := pace_of(read, estimator):
        in_front = sum(w.copies for w, wait_id in zip(read.scene.waiters, read.wait_ids, strict=True) if wait_id)
        for number, (before, row) in enumerate(
            zip(accumulate((r[3] for r in rows), initial=in_front), rows, strict=False)
        ):
            ahead = before + row[3] // 2
            basis = f"Based on the pace of the queue, with roughly {round(ahead, -2):,} copies ahead."
            entries[number] = ForecastEntry(ahead * pace[0], ahead * max(pace[1], SLOWER * pace[0]), None, basis)
    return [(-row[0], row[2], entry) for row, entry in zip(rows, entries, strict=True)]


def pace_of(read: QueueScene, estimator: Estimator) -> list[float] | None:
    """Returns p50 and p90 of the seconds that the queue takes for each copy: as simulated, or else as last seen."""
    if (simulated := estimator.simulated.get(Method.SIMULATION)) and simulated.pace:
        return simulated.pace
    ends = sorted(spell.until for spell in read.scene.spells)[-PACE_FROM:]
    return [(read.scene.now - ends[0]) / len(ends)] * 2 if len(ends) >= FEWEST_SPELLS else None
