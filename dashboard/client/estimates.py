"""Puts an estimate from the API into words."""

import math
import time
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from dashboard.wording import estimate_notes, printable, roughly

Estimate = Mapping[str, Any]


def bounds(estimate: Estimate) -> tuple[float, float]:
    return datetime.fromisoformat(estimate["p50"]).timestamp(), datetime.fromisoformat(estimate["p90"]).timestamp()


def describe(estimate: Estimate, now: float) -> str:
    """Returns the estimate as one line. `now` is the source's time, which for an import lies in the past."""
    p50, p90 = bounds(estimate)
    latest = f"within {roughly(p90 - now)}"
    if p90 > time.time():
        day = "" if time.localtime(p90)[:3] == time.localtime()[:3] else "%Y-%m-%d "
        step, clock = (1, "%H:%M:%S") if p90 - now < 300 else (60, "%H:%M")
        latest = time.strftime(f"by {day}{clock}", time.localtime(math.ceil(p90 / step) * step))
    notes = estimate_notes(estimate["ahead"], estimate["basis"], estimate["scored"], estimate["within_p90"])
    return printable(f"Likely to start in about {roughly(p50 - now)}; 9 times in 10 {latest}. {notes}")


def has_moved(old: Estimate | None, new: Estimate | None, now: float) -> bool:
    """Says whether an estimate is worth printing again. Its times drift a little whenever it is worked out anew."""
    if old is None or new is None:
        return old is not new
    (before, _), (after, _) = bounds(old), bounds(new)
    return abs(after - before) > max(10, (after - now) / 4)
