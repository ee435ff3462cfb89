"""Estimates from how long similar waits lasted, given that they had already lasted as long as this one."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dashboard.forecast.scene import Scene, Spell, Waiter

Floats = NDArray[np.float64]
SHARES = np.array([0.5, 0.9])
SHORTEST = 0.001
FEWEST_SPELLS = 10
FEWEST_ALIKE = 5
TRUSTED_FROM = 15  # With this many longer waits, a narrow group counts as much as the wider one that contains it.
FURTHEST_BEYOND = 3  # There is no estimate for a wait that is this many times as old as the longest that ended.


class SurvivalCurve:
    """A Kaplan-Meier curve counts a wait that is still open as lasting at least as long as it has.

    Beyond the longest observation, it goes on as a power law that is fitted to the longest ten.
    """

    def __init__(self, finished: ArrayLike, unfinished: ArrayLike = ()) -> None:
        self.finished = np.sort(np.maximum(np.asarray(finished, float), SHORTEST))
        still_open = np.sort(np.asarray(unfinished, float))
        at_risk = np.arange(len(self.finished), 0, -1) + len(still_open) - np.searchsorted(still_open, self.finished)
        # Counting one more at risk leaves the next wait its chance of being the longest yet.
        hazards = np.cumsum(np.log1p(1 / at_risk))
        logs = np.log(self.finished)
        spread = float(np.clip(np.mean(logs[-10:] - logs[-10:][0]), 0.05, 0.8))
        # The curve is linear in the logarithm of time. The last point stands for the power law.
        self.logs = np.concatenate([[logs[0] - spread], logs, [logs[-1] + 40 * spread]])
        self.hazards = np.concatenate([[0], hazards, [hazards[-1] + 40]])

    def quantiles(self, ages: Floats, shares: Floats = SHARES) -> Floats:
        """Returns for each age a row of the total lengths that these shares of such waits stay within."""
        survived = np.interp(np.log(np.maximum(ages, SHORTEST)), self.logs, self.hazards)
        lengths: Floats = np.exp(np.interp(survived[:, None] - np.log1p(-shares), self.hazards, self.logs))
        return lengths

    def longer_than(self, ages: Floats) -> NDArray[np.intp]:
        return len(self.finished) - np.searchsorted(self.finished, ages, "right")


def groups_of(wait: Waiter | Spell) -> Iterable[Hashable]:
    """Returns the groups of waits that are like this one, from the widest to the narrowest."""
    size = tuple(int(amount).bit_length() for amount in wait.requirement.room), wait.requirement.priority
    return "all", size, (size, wait.job.namespace, wait.job.family)


def remaining_by_survival(scene: Scene, waiters: Sequence[Waiter]) -> Floats:
    """Returns a row for each of these waiters of p50 and p90 in seconds from now, which is NaN without an estimate.

    It starts with the widest group's answer, and moves that towards the answer of each narrower group.
    """
    logs = np.full((len(waiters), 2), np.nan)
    if len(scene.spells) < FEWEST_SPELLS:
        return logs
    finished: dict[Hashable, list[float]] = defaultdict(list)
    unfinished: dict[Hashable, list[float]] = defaultdict(list)
    members: dict[tuple[int, Hashable], list[int]] = defaultdict(list)
    for spell in scene.spells:
        for group in groups_of(spell):
            finished[group].append(spell.until - spell.since)
    for waiter in scene.waiters:
        for group in groups_of(waiter):
            unfinished[group].append(scene.now - waiter.stalled_at)
    for row, waiter in enumerate(waiters):
        for level, group in enumerate(groups_of(waiter)):
            members[level, group].append(row)
    all_ages = np.array([max(scene.now - waiter.stalled_at, 0) for waiter in waiters])
    for (level, group), rows in sorted(members.items(), key=lambda item: item[0][0]):
        if len(finished[group]) < FEWEST_ALIKE:
            continue
        curve, ages = SurvivalCurve(finished[group], unfinished[group]), all_ages[rows]
        own = np.log(np.maximum(curve.quantiles(ages) - ages[:, None], SHORTEST))
        count = curve.longer_than(ages)
        if level == 0:
            logs[rows] = np.where(ages[:, None] > FURTHEST_BEYOND * curve.finished[-1], np.nan, own)
        else:
            logs[rows] += (own - logs[rows]) * (count / (count + TRUSTED_FROM))[:, None]
    remaining: Floats = np.exp(logs)
    return remaining
