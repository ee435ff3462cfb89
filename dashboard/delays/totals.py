"""Keeps totals that never decrease, because Prometheus reads any decrease as a restart."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dashboard.delays.models import Sample, Total
from dashboard.ledger import bulk
from dashboard.ledger.models import Source

# Stored rows refer to these by position.
BOUNDS = (0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 14400, 86400, float("inf"))
MOST_POOLS, MOST_NAMESPACES = 50, 200
OTHER = "(other)"  # This label sums the pools or namespaces that are past their bound.


class TotalKey(NamedTuple):
    metric: str
    namespace: str = ""
    pool: str = ""
    phase: str = ""
    bucket: int = 0


def labels_for(source: Source, metric: str, column: str, names: Iterable[str], most: int) -> dict[str, str]:
    """Maps each name to its label. The first names to be seen get their own, so that no series ever moves."""
    named = set(Total.objects.filter(source=source, metric=metric).values_list(column, flat=True).distinct())
    labels = {}
    for name in names:
        if len(named) < most:
            named.add(name)
        labels[name] = name if name in named else OTHER
    return labels


def namespace_labels(source: Source, namespaces: Iterable[str]) -> dict[str, str]:
    return labels_for(source, Total.Metric.NAMESPACE_FAILURES, "namespace", namespaces, MOST_NAMESPACES)


def add(source: Source, observed: dict[TotalKey, list[float]]) -> None:
    """Adds the number of each row's observations to its count, and their sum to its seconds."""
    key = ", ".join(("source_id", *TotalKey._fields))
    bulk.execute(
        f"INSERT INTO {Total._meta.db_table} AS old ({key}, count, seconds) VALUES (%s, %s, %s, %s, %s, %s, %s, %s) "
        f"ON CONFLICT ({key}) DO UPDATE SET count = old.count + excluded.count, "
        "seconds = old.seconds + excluded.seconds",
        [(source.pk, *row, len(seconds), sum(seconds)) for row, seconds in observed.items()],
    )


def observe(source: Source, delays: Sequence[tuple[Sample, str]]) -> None:
    """Adds these phases of these samples to the histograms. The caller holds the source's lock."""
    if not delays:
        return
    pools = labels_for(source, Total.Metric.DELAYS, "pool", (sample.pool for sample, _ in delays), MOST_POOLS)
    namespaces = namespace_labels(source, (sample.namespace for sample, _ in delays))
    observed: defaultdict[TotalKey, list[float]] = defaultdict(list)
    for sample, phase in delays:
        seconds, namespace = getattr(sample, phase), namespaces[sample.namespace]
        bucket = bisect_left(BOUNDS, seconds)
        observed[TotalKey(Total.Metric.DELAYS, pool=pools[sample.pool], phase=phase, bucket=bucket)].append(seconds)
        if phase == "total":
            observed[TotalKey(Total.Metric.NAMESPACE_DELAYS, namespace, bucket=bucket)].append(seconds)
            # A counter that begins at zero lets Prometheus see the namespace's first failure as an increase.
            observed[TotalKey(Total.Metric.NAMESPACE_FAILURES, namespace)] = []
    add(source, observed)


def count_failures(source: Source, namespaces: Sequence[str]) -> None:
    """Counts one failure for each item. The caller holds the source's lock."""
    labels = namespace_labels(source, namespaces)
    observed: defaultdict[TotalKey, list[float]] = defaultdict(list)
    for namespace in namespaces:
        observed[TotalKey(Total.Metric.FAILURES)].append(0)
        observed[TotalKey(Total.Metric.NAMESPACE_FAILURES, labels[namespace])].append(0)
    add(source, observed)
