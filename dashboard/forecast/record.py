"""Chooses among the methods by how well each has done on a queue, and corrects the chosen one's bounds."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from dashboard.forecast.survival import SHARES, SHORTEST, Floats, SurvivalCurve

FEWEST_TRIALS = 30
FEWEST_MOMENTS = 3  # Trials at this many moments can show that a simulation does not describe the scheduler.
HALF_TRUSTED_AT = 60  # With this many trials, half of the correction that they call for is made.
# A method displaces a preferred one if its loss is under this share of that one's. The survival curve assumes nothing
# about the scheduler, so once there is a record, a simulation has to do clearly better than it.
CLEARLY_BETTER, SURVIVAL_BETTER = 0.9, 1.15
LARGEST_FACTOR = 8


class Method(StrEnum):
    SIMULATION = "simulation"
    IN_ORDER = "in order"  # This simulates a scheduler that lets no copy pass another.
    SURVIVAL = "survival"


class Trial(Struct, array_like=True):
    """A trial is what each method said about one wait, uncorrected, beside what happened. Times are in seconds."""

    bounds: dict[Method, tuple[float, float]]
    waited: float
    started: bool  # If this is false, it was still waiting after `waited`.
    made_at: float


class Judgement(NamedTuple):
    ranking: list[Method]  # A wait gets its estimate from the first of these that has one.
    factors: dict[Method, Floats]  # These multiply a method's p50 and p90.


def judge(trials: Sequence[Trial], preferred: Sequence[Method]) -> Judgement:
    factors = {method: correction([t for t in trials if method in t.bounds], method) for method in preferred}

    def beats(rival: Method, other: Method) -> bool:
        shared = [trial for trial in trials if rival in trial.bounds and other in trial.bounds]
        if sum(trial.started for trial in shared) < FEWEST_TRIALS:
            return False
        margin = SURVIVAL_BETTER if rival is Method.SURVIVAL else CLEARLY_BETTER
        return loss(shared, rival, factors[rival]) < margin * loss(shared, other, factors[other])

    ranking: list[Method] = []
    for method in preferred:
        ranking.insert(next((n for n, other in enumerate(ranking) if beats(method, other)), len(ranking)), method)
    return Judgement(ranking, factors)


def is_refuted(trials: Sequence[Trial], simulation: Method) -> bool:
    """Says whether a simulation has done worse than the survival curve, before any correction.

    A correction that is fitted to a few trials can hide that a scheduler works in quite another way.
    """
    shared = [trial for trial in trials if simulation in trial.bounds and Method.SURVIVAL in trial.bounds]
    if len({trial.made_at for trial in shared if trial.started}) < FEWEST_MOMENTS:
        return False
    return loss(shared, simulation, np.ones(2)) > loss(shared, Method.SURVIVAL, np.ones(2))


def ratios(trials: Sequence[Trial], method: Method) -> tuple[Floats, NDArray[np.bool_]]:
    """Returns each trial's wait as multiples of its p50 and p90, and whether that wait is over."""
    bounds = np.maximum([trial.bounds[method] for trial in trials], SHORTEST)
    waited = np.maximum([trial.waited for trial in trials], SHORTEST)
    return waited[:, None] / bounds, np.array([trial.started for trial in trials])


def correction(trials: Sequence[Trial], method: Method) -> Floats:
    """Returns factors that move the bounds towards those that would have held half, and nine in ten, of the starts."""
    count = sum(trial.started for trial in trials)
    if count < FEWEST_TRIALS:
        return np.ones(2)
    multiples, started = ratios(trials, method)
    curves = [SurvivalCurve(column[started], column[~started]) for column in multiples.T]
    # A bound is left alone if chance explains its miss. Trials of one moment share their luck, so they count as one.
    chance = np.sqrt(SHARES * (1 - SHARES) / len({trial.made_at for trial in trials}))
    tolerated = np.clip(np.column_stack([SHARES - chance, SHARES + chance]), 0.1, 0.98)
    ranges = [curve.quantiles(np.zeros(1), shares)[0] for curve, shares in zip(curves, tolerated, strict=True)]
    needed = [np.clip(1, least, most) for least, most in ranges]
    factors: Floats = np.clip(needed, 1 / LARGEST_FACTOR, LARGEST_FACTOR) ** (count / (count + HALF_TRUSTED_AT))
    return factors


def loss(trials: Sequence[Trial], method: Method, factors: Floats) -> float:
    """Returns the quantile loss on a logarithmic scale. A wait that is still open can only show a bound to be early."""
    multiples, started = ratios(trials, method)
    errors = np.clip(np.log(multiples / factors), -4, 4)
    return float(np.mean(np.where(errors > 0, SHARES * errors, (SHARES - 1) * errors * started[:, None])))
