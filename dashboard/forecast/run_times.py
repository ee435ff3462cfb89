"""Draws how much longer a copy will run, from its job's past runs that lasted at least as long as it has."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

import numpy as np

from dashboard.forecast.scene import JobKey
from dashboard.forecast.survival import SHORTEST, Floats
from dashboard.simulate.model import Requirement

FEWEST_OF_A_KIND = 8  # With fewer past runs of the same name or size, all of the job's runs are used.
FEWEST_OF_A_JOB = 3
FEWEST_IN_ALL = 10
EVERY_JOB = "every job"


def kinds_of(job: JobKey, requirement: Requirement) -> Iterable[tuple[Hashable, int]]:
    """Returns the groups of runs that are like this one, the narrowest first, each with the runs that it needs."""
    family = job.namespace, job.family
    return (
        (job, FEWEST_OF_A_KIND),
        ((family, requirement.room), FEWEST_OF_A_KIND),
        (family, FEWEST_OF_A_JOB),
        (EVERY_JOB, FEWEST_IN_ALL),
    )


class RunTimes:
    def __init__(self, runs: Iterable[tuple[JobKey, Requirement, float]]) -> None:
        self.lengths: dict[Hashable, list[float]] = defaultdict(list)
        for job, requirement, length in runs:
            for kind, _ in kinds_of(job, requirement):
                self.lengths[kind].append(max(length, SHORTEST))

    def __len__(self) -> int:
        return len(self.lengths[EVERY_JOB])

    def kind_for(self, job: JobKey, requirement: Requirement) -> Hashable | None:
        kinds = kinds_of(job, requirement)
        return next((kind for kind, fewest in kinds if len(self.lengths.get(kind, ())) >= fewest), None)

    def draw(
        self, copies: Iterable[tuple[JobKey, Requirement, float]], rounds: int, random: np.random.Generator
    ) -> Floats:
        """Takes copies with the seconds that each has run, and returns a row for each round of the seconds left.

        A copy for which there is too little history gets infinity.
        """
        by_kind: dict[Hashable | None, list[int]] = defaultdict(list)
        elapsed = []
        for column, (job, requirement, seconds) in enumerate(copies):
            by_kind[self.kind_for(job, requirement)].append(column)
            elapsed.append(max(seconds, 0))
        drawn, ages = np.full((rounds, len(elapsed)), np.inf), np.array(elapsed)
        for kind, columns in by_kind.items():
            if kind is not None:
                drawn[:, columns] = draw_remaining(np.sort(self.lengths[kind]), ages[columns], rounds, random)
        return drawn


def draw_remaining(lengths: Floats, ages: Floats, rounds: int, random: np.random.Generator) -> Floats:
    """Draws among the longer runs. As one more choice, a copy outlasts them all, by as much as the longest differ."""
    first_longer = np.searchsorted(lengths, ages, "right")
    # Each round takes its own slice of every copy's distribution, so that a few rounds cover it evenly.
    slices = random.permuted(np.tile(np.arange(rounds)[:, None], len(ages)), axis=0)
    shares = (slices + random.random(slices.shape)) / rounds
    chosen = first_longer + (shares * (len(lengths) - first_longer + 1)).astype(np.intp)
    longest = np.log(lengths[-10:])
    spread = np.clip(np.mean(longest - longest[0]), 0.02, 0.8)
    overdue = np.maximum(ages - lengths[-1], 0)
    beyond = np.maximum(ages, lengths[-1]) + (spread * lengths[-1] + overdue) * random.lognormal(-0.3, 1, shares.shape)
    remaining: Floats = np.where(chosen < len(lengths), lengths.take(chosen, mode="clip"), beyond) - ages
    return remaining
