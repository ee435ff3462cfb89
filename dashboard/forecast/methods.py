"""Applies the methods of estimating to a scene, now or at moments in its past."""

import time
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dashboard.forecast.backlog import with_backlog
from dashboard.forecast.record import FEWEST_TRIALS, Method, Trial, is_refuted, judge
from dashboard.forecast.scene import Scene, as_it_was
from dashboard.forecast.simulation import SimulatedEstimates, Simulations
from dashboard.forecast.survival import Floats, remaining_by_survival

EFFORT = 12_000  # An estimate simulates about this many copies in all.
LEAST_SECONDS = 0.5  # No scheduler starts waiting work much sooner than this.
# If the waits that a simulation cannot explain last longer than this share of those that it can, it is not preferred.
MINOR_DELAY = 0.25
MOMENTS = 24
TRIALS_PER_MOMENT = 8
REHEARSAL_EFFORT = 2000
REHEARSAL_SECONDS = 1
LARGEST_REHEARSED = 600  # A moment at which more copies ran or waited is not simulated.


class Bounds(NamedTuple):
    p50: float  # This and `p90` are in seconds from now.
    p90: float
    method: Method
    corrected: bool


def is_explained(trial: Trial) -> bool:
    return trial.bounds.get(Method.SIMULATION, (0, 0))[1] > LEAST_SECONDS


class Estimator:
    """Works out each method's answer for a scene when it is first asked for."""

    def __init__(self, scene: Scene, effort: int = EFFORT) -> None:
        self.scene, self.effort = scene, effort
        self.simulated: dict[Method, SimulatedEstimates] = {}

    @cached_property
    def survival(self) -> Floats:
        remaining = remaining_by_survival(self.scene, self.scene.waiters)
        # Without stints the waits are not for room or slots, so they do not stand behind one another.
        return with_backlog(self.scene, remaining) if self.scene.stints else remaining

    @cached_property
    def simulations(self) -> Simulations:
        return Simulations(self.scene)

    def remaining(self, method: Method) -> Floats:
        """Returns a row for each waiter of p50 and p90 in seconds from now, which is NaN without an estimate."""
        if method is Method.SURVIVAL:
            return np.maximum(self.survival, LEAST_SECONDS)
        if method not in self.simulated:
            self.simulated[method] = self.simulations.remaining(self.effort, in_order=method is Method.IN_ORDER)
        return np.maximum(self.simulated[method].remaining, LEAST_SECONDS)

    def best(self, trials: Sequence[Trial], methods: Sequence[Method]) -> list[Bounds | None]:
        """Returns each waiter's estimate by the method that has done best, corrected by that method's trials.

        Waits that the simulation explains by a lack of room are judged apart from the others. A scheduler may be
        slow to use free room, or hold work back by its own rules, and still be easy to predict when it is full.
        """
        best: list[Bounds | None] = [None] * len(self.scene.waiters)
        explained = np.zeros(len(best), bool)
        if Method.SIMULATION in methods:
            explained = self.remaining(Method.SIMULATION)[:, 1] > LEAST_SECONDS
        for_room = [trial for trial in trials if is_explained(trial)]
        methods = sorted(methods, key=lambda method: is_refuted(for_room, method))
        unexplained = [trial.waited for trial in trials if not is_explained(trial)]
        if explained.any() and len(unexplained) >= FEWEST_TRIALS:
            simulated = np.median(self.remaining(Method.SIMULATION)[explained, 0])
            if np.median(unexplained) > MINOR_DELAY * simulated:
                methods = sorted(methods, key=lambda method: method is not Method.SURVIVAL)
        for kind in set(explained.tolist()):
            judgement = judge([trial for trial in trials if is_explained(trial) == kind], methods)
            left = explained == kind
            for method in judgement.ranking:
                if left.any():
                    factors = judgement.factors[method]
                    own = np.maximum.accumulate(self.remaining(method) * factors, axis=1)
                    for row in np.flatnonzero(left & ~np.isnan(own[:, 0])):
                        best[row] = Bounds(float(own[row, 0]), float(own[row, 1]), method, bool((factors != 1).any()))
                    left &= np.isnan(own[:, 0])
        return best

    def answers(self, rows: Sequence[int], methods: Sequence[Method]) -> list[dict[Method, tuple[float, float]]]:
        """Returns what each of these methods says, uncorrected, about each of these waiters."""
        bounds = {method: self.remaining(method).take(rows, axis=0).tolist() for method in methods}
        return [
            {method: (own[n][0], own[n][1]) for method, own in bounds.items() if not np.isnan(own[n][0])}
            for n in range(len(rows))
        ]


def rehearse(scene: Scene, methods: Sequence[Method], cpu_seconds: float = REHEARSAL_SECONDS) -> list[Trial]:
    """Tries the methods at past moments, each with only what was known then, so that a new queue has a record."""
    # The earliest part of the history is left out, since copies that were running then may not be in it.
    spells = sorted(scene.spells, key=lambda spell: spell.until)[len(scene.spells) // 4 :]
    random, trials, deadline = np.random.default_rng(0), [], time.thread_time() + cpu_seconds
    for number in random.permutation(np.linspace(0, len(spells) - 1, min(MOMENTS, len(spells)), dtype=int)):
        spell = spells[number]
        past, outcomes = as_it_was(scene, random.uniform(spell.since, spell.until))
        estimator = Estimator(past, REHEARSAL_EFFORT)
        rows = random.permutation(len(past.waiters))[:TRIALS_PER_MOMENT].tolist()
        size = sum(stint.ended_at is None for stint in past.stints) + sum(waiter.copies for waiter in past.waiters)
        answers = estimator.answers(rows, methods if size <= LARGEST_REHEARSED else [Method.SURVIVAL])
        for row, bounds in zip(rows, answers, strict=True):
            placed_at = outcomes[past.waiters[row].id]
            trials.append(Trial(bounds, (placed_at or scene.now) - past.now, placed_at is not None, past.now))
        if time.thread_time() > deadline:
            break
    return trials
