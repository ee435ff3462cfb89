"""Allows, in a survival curve's estimate, for how many copies of the same job are before this one.

A burst from one job drains at that job's own pace, often under a cap or a fair share that no event shows. Past waits
from quieter times then say little. The constants were fitted to two logs of real clusters.
"""

from collections import defaultdict
from collections.abc import Sequence
from math import inf

import numpy as np

from dashboard.forecast.scene import Scene, Spell
from dashboard.forecast.survival import SHORTEST, Floats

PACE_FROM = 50  # A job's pace is taken from this many of its latest waits.
MARGINS = np.array([1.5, 3])  # Copies leave in clumps, so p50 and p90 are these multiples of the time at an even pace.
P50_WEIGHT = 0.4
HALF_TRUSTED_AT = 2  # With this many past waits, a job's pace has half of its weight in p50.
# Where waits all last about as long, their order does not matter. These ratios of their p90 to their p10 give the pace
# none of its weight, and all of it.
NARROW, WIDE = 3, 10


def pace_of(spells: Sequence[Spell], stalled: Sequence[float], now: float) -> float:
    """Returns the seconds for which a job had something waiting, for each of its copies that left the queue."""
    spells = sorted(spells, key=lambda spell: spell.until)
    latest, busy = spells[-PACE_FROM:], 0.0
    counted_until = spells[-PACE_FROM - 1].until if len(spells) > PACE_FROM else -inf
    for since, until in sorted([*((s.since, s.until) for s in latest), *((since, now) for since in stalled)]):
        busy += max(until - max(since, counted_until), 0)
        counted_until = max(counted_until, until)
    return busy / (len(latest) + 1)


def with_backlog(scene: Scene, remaining: Floats) -> Floats:
    """Takes and returns a row of p50 and p90 for each of the scene's waiters."""
    if np.isnan(remaining).all():
        return remaining
    rows_of, spells_of = defaultdict(list), defaultdict(list)
    for row, waiter in enumerate(scene.waiters):
        rows_of[waiter.job[:2]].append(row)
    for spell in scene.spells:
        spells_of[spell.job[:2]].append(spell)
    at_pace, trust = np.zeros(len(remaining)), np.zeros(len(remaining))
    for job, rows in rows_of.items():
        pace = pace_of(spells_of[job], [scene.waiters[row].stalled_at for row in rows], scene.now)
        copies = np.array([scene.waiters[row].copies for row in rows])
        at_pace[rows] = pace * (np.cumsum(copies) - copies + 1)
        trust[rows] = len(spells_of[job]) / (len(spells_of[job]) + HALF_TRUSTED_AT)
    logs = np.log(remaining)
    shifts = np.log(np.maximum(at_pace, SHORTEST)[:, None] * MARGINS) - logs
    shifts = np.column_stack([shifts[:, 0] * trust * P50_WEIGHT, np.maximum(shifts[:, 1], 0)])
    short, long = np.quantile([max(spell.until - spell.since, SHORTEST) for spell in scene.spells], [0.1, 0.9])
    weight = np.interp(long / short, [NARROW, WIDE], [0, 1])
    bounds: Floats = np.maximum.accumulate(np.exp(logs + shifts * weight), axis=1)
    return bounds
