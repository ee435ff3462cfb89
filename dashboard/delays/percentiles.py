"""Computes nearest-rank percentiles, exactly from samples and to within 2% from roll-ups.

NumPy is large, so this module is imported only when somebody asks for a figure.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from django.db.models import QuerySet
from numpy.typing import NDArray

from dashboard.delays.models import CROWD_CLASSES, DAY, PHASES, Block, Rollup, Sample
from dashboard.delays.rollups import BUCKETS, SERIES
from dashboard.delays.samples import horizon
from dashboard.delays.selection import Selection, Window, beginning

PERCENTS = (50, 95, 99, 100)
CELL = np.dtype([("cell", "<u2"), ("count", "<u4"), ("milliseconds", "<i8")])
RECORD = np.dtype([(name, "<f8") for name in ("started_at", *PHASES)])
Array = NDArray[Any]


class Summary(NamedTuple):
    size: int = 0
    p50: float | None = None
    p95: float | None = None
    p99: float | None = None
    max: float | None = None


class DelayDistribution(NamedTuple):
    phases: dict[str, Summary]
    steps: dict[str, list[Summary]]
    crowds: list[Summary]  # These summarise the `starting` phase for each class of concurrent starts.
    exact: bool


def ranks(size: int) -> list[int]:
    return [-(-percent * size // 100) for percent in PERCENTS]


def of_values(values: Array) -> Summary:
    known = np.sort(values[~np.isnan(values)])
    return Summary(len(known), *(float(known[rank - 1]) for rank in ranks(len(known)))) if len(known) else Summary()


def of_histograms(counts: Array, milliseconds: Array) -> list[Summary]:
    """Returns a summary of each row, which is one histogram. A bucket's value is the mean of its samples."""
    summaries = []
    for running, count, total in zip(counts.cumsum(axis=1), counts, milliseconds, strict=True):
        size = int(running[-1])
        found = running.searchsorted(ranks(size))
        summaries.append(Summary(size, *(total[found] / count[found] / 1000).tolist()) if size else Summary())
    return summaries


def columns(samples: QuerySet[Sample], *names: str) -> Array:
    return np.fromiter(samples.values_list(*names).iterator(10_000), [(name, "f8") for name in names])


def by_phase(selection: Selection, since: float | None = None, until: float | None = None) -> dict[str, Summary]:
    """Returns exact percentiles for the allocations that started at or after `since` and before `until`."""
    if selection.names_work or selection.node:
        table = columns(selection.samples(since, until), *PHASES)
        return {phase: of_values(table[phase]) for phase in PHASES}
    parts = list(from_blocks(selection, since, until))
    return {phase: of_values(np.concatenate([[], *(part[phase] for part in parts)])) for phase in PHASES}


def from_blocks(selection: Selection, since: float | None, until: float | None) -> Iterator[Array]:
    for source in selection.sources:
        first, last = max(beginning(source, since, until), horizon(source)), np.inf if until is None else until
        rows = Block.objects.filter(selection.in_pool, source=source, start__gte=first // DAY * DAY)
        for packed in (rows if until is None else rows.filter(start__lte=until)).values_list("records", flat=True):
            table = np.frombuffer(packed, RECORD)
            within = (table["started_at"] >= first) & (table["started_at"] < last)
            yield table if within.all() else table.compress(within)


def spread(selection: Selection, window: Window) -> DelayDistribution:
    return from_samples(selection, window.edges) if selection.names_work else from_rollups(selection, window)


def from_samples(selection: Selection, bounds: Sequence[float]) -> DelayDistribution:
    """Summarises the starts from the first of the bounds to the last, and those between each two neighbours."""
    table = columns(selection.samples(bounds[0], bounds[-1]), "started_at", "crowd", *PHASES)
    table = table[table["started_at"].argsort()]
    steps = [table[first:last] for first, last in pairwise(table["started_at"].searchsorted(bounds))]
    classes = np.searchsorted(CROWD_CLASSES, table["crowd"])
    return DelayDistribution(
        {phase: of_values(table[phase]) for phase in PHASES},
        {phase: [of_values(step[phase]) for step in steps] for phase in PHASES},
        [of_values(table["starting"][classes == crowd]) for crowd in range(len(CROWD_CLASSES) + 1)],
        exact=True,
    )


def from_rollups(selection: Selection, window: Window) -> DelayDistribution:
    rows = Rollup.objects.filter(selection.in_pool, source__in=selection.sources, span=window.span)
    packed = defaultdict(list)
    for start, blob in rows.filter(start__range=(window.start, window.edges[-1] - 1)).values_list("start", "cells"):
        packed[start // window.step * window.step].append(blob)
    whole = np.zeros((2, SERIES, BUCKETS))
    steps = []
    for start in window.starts:
        if start not in packed:
            steps.append([Summary()] * len(PHASES))
            continue
        cells = np.frombuffer(b"".join(packed.pop(start)), CELL)
        indexes = cells["cell"].astype(np.intp)
        sums = [np.bincount(indexes, cells[name], SERIES * BUCKETS) for name in ("count", "milliseconds")]
        step = np.reshape(sums, whole.shape)
        whole += step
        steps.append(of_histograms(*step[:, : len(PHASES)]))
    summaries = of_histograms(*whole)
    return DelayDistribution(
        dict(zip(PHASES, summaries, strict=False)),
        {phase: [step[series] for step in steps] for series, phase in enumerate(PHASES)},
        summaries[len(PHASES) :],
        exact=False,
    )
