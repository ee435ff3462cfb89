"""Measures how much slower a start is when others are starting on the same node."""

import numpy as np
from numpy.typing import NDArray

from dashboard.delays.models import CROWD_CLASSES
from dashboard.whatif.questions import CrowdEffect

Floats = NDArray[np.float64]
Integers = NDArray[np.intp]
FEWEST_STARTS = 5  # A class of crowds, or a job, needs this many starts to have a figure of its own.
LEAST_SLOWDOWN = 1.25
SHORTEST_START = 0.05
GOOD_ENOUGH = 0.9  # The suggested cap is the lowest that gets this share of the best rate of starts.


def crowds(nodes: Integers, begins: Floats, lengths: Floats) -> Floats:
    """Counts the starts on each start's node halfway through it, itself included, as the Delays page does."""
    begins = begins - begins.min()
    # Each node gets a stretch of time of its own, so that one search serves them all.
    begins = begins + nodes * ((begins + lengths).max() + 1)
    halfway = begins + lengths / 2
    begun, ended = (np.sort(times).searchsorted(halfway, "right") for times in (begins, begins + lengths))
    return np.asarray(np.maximum(begun - ended, 1), np.float64)


def means(groups: Integers, values: Floats) -> Floats:
    return np.bincount(groups, values) / np.bincount(groups)


class Slowdown:
    """Gives the factor by which a crowd lengthens a start. It assumes nothing beyond the crowds that were seen."""

    def __init__(self, sizes: Floats, factors: Floats) -> None:
        self.sizes, self.factors = sizes, factors

    def at(self, sizes: Floats) -> Floats:
        return np.interp(sizes, self.sizes, self.factors)

    @property
    def effect(self) -> CrowdEffect:
        rates = self.sizes / self.factors
        best = self.sizes[(rates >= GOOD_ENOUGH * rates.max()).argmax()]
        return CrowdEffect(round(self.sizes[-1]), round(float(self.factors[-1]), 1), round(best))


def measure_slowdown(jobs: Integers, sizes: Floats, lengths: Floats) -> Slowdown | None:
    """Fits a start's length as a factor for its job times one for its crowd. Returns None if crowds do not matter."""
    classes = np.searchsorted(CROWD_CLASSES, sizes)
    usable = lengths >= SHORTEST_START
    usable &= np.bincount(classes, usable)[classes] >= FEWEST_STARTS
    found, classes = np.unique(classes[usable], return_inverse=True)
    if len(found) < 2:
        return None
    jobs, logs = jobs[usable], np.log(lengths[usable])
    jobs = np.unique(np.where(np.bincount(jobs)[jobs] >= FEWEST_STARTS, jobs, -1), return_inverse=True)[1]
    of_job = np.zeros(len(logs))
    for _ in range(100):
        of_class = means(classes, logs - of_job)
        of_job = means(jobs, logs - of_class[classes])[jobs]
    # A larger crowd is never faster, so a dip is noise, and is evened out from both sides.
    rising = (np.maximum.accumulate(of_class) + np.minimum.accumulate(of_class[::-1])[::-1]) / 2
    error = (logs - of_job - of_class[classes]).std() * np.sqrt((1 / np.bincount(classes)[[0, -1]]).sum())
    if rising[-1] - rising[0] < max(np.log(LEAST_SLOWDOWN), 3 * error):
        return None
    return Slowdown(means(classes, sizes[usable]), np.exp(rising - rising[0]))
