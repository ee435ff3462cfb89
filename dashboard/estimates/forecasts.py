"""Defines the stored estimates of a queue, and turns them into a wait's estimate at the time of reading."""

from bisect import bisect_right
from functools import lru_cache

import msgspec
from msgspec import Struct

from dashboard.estimates.models import ForecastRecord
from dashboard.ledger.models.waits import StartEstimate

SOONEST = 1  # No time that is shown is fewer than this many seconds away.
# An estimate is dropped when it is this many seconds old and its p90 has passed, and at the second age in any case.
OUT_OF_DATE, TOO_OLD = 120, 900


class ForecastEntry(Struct, array_like=True, frozen=True, gc=False):
    p50: float  # This and `p90` are in seconds from when the forecast was made.
    p90: float
    ahead: int | None
    basis: str


class Forecast(Struct, omit_defaults=True):
    made_at: float = 0
    # These two cover the front of the queue, by id. None means that there is too little history.
    waits: dict[int, ForecastEntry | None] = {}
    tickets: dict[int, ForecastEntry | None] = {}
    # The rest is in segments, each with its negated priority and its first wait's id, in order.
    segments: list[tuple[int, int, ForecastEntry | None]] = []
    scored: int = 0
    within_p90: float | None = None

    def covers(self, wait: int, priority: int) -> bool:
        """A new wait joins a segment, unless its priority may put it in front of them all."""
        return wait in self.waits or (bool(self.segments) and -priority >= self.segments[0][0])

    def entry_for(self, wait: int, priority: int) -> ForecastEntry | None:
        if wait in self.waits:
            return self.waits[wait]
        before = bisect_right(self.segments, (-priority, wait), key=lambda segment: segment[:2])
        return self.segments[max(before - 1, 0)][2]

    def estimate(self, entry: ForecastEntry, now: float) -> StartEstimate:
        p50, p90 = not_passed(self.made_at + entry.p50, self.made_at + entry.p90, now)
        return StartEstimate(p50, p90, entry.ahead, entry.basis, self.scored, self.within_p90)


def not_passed(p50: float, p90: float, now: float) -> tuple[float, float]:
    """Moves on the bounds that have passed since they were worked out."""
    p90 = max(p90, now + 2 * SOONEST)
    return (p50 if p50 >= now + SOONEST else now + max((p90 - now) / 4, SOONEST)), p90


@lru_cache(maxsize=64)
def load_forecast(pk: int, stored_at: float) -> Forecast:
    """Returns a forecast, which is read and decoded once for each time that it is stored."""
    stored = ForecastRecord.objects.filter(pk=pk).values_list("forecast_json", flat=True).first()
    return msgspec.json.decode(stored or "{}", type=Forecast)
