"""Keeps totals that never decrease, because Prometheus reads any decrease as a restart."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence

from django.db.models import Model

from dashboard.delays.models import DelayTotal, FailureTotal, NamespaceDelayTotal, NamespaceFailureTotal, Sample
from dashboard.ledger import bulk
from dashboard.ledger.models import Source
from dashboard.retention.models import FailureRecord

# Stored rows refer to these by position.
BOUNDS = (0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 14400, 86400, float("inf"))
MOST_POOLS, MOST_NAMESPACES = 50, 200
OTHER = "(other)"  # This label sums the pools or namespaces that are past their bound.


def labels_for(names: Iterable[str], stored: Iterable[str], most: int) -> dict[str, str]:
    """Maps each name to its label. The first names to be seen get their own, so that no series ever moves."""
    named, labels = set(stored), {}
    for name in names:
        if len(named) < most:
            named.add(name)
        labels[name] = name if name in named else OTHER
    return labels


def add_to_buckets(
    source: Source, model: type[Model], columns: str, delays: Iterable[tuple[tuple[str, ...], float]]
) -> None:
    """Adds delays to the model's histograms. Each has the values of `columns`, and its seconds."""
    sums: dict[tuple[object, ...], tuple[int, float]] = {}
    for labels, seconds in delays:
        key = *labels, bisect_left(BOUNDS, seconds)
        count, total = sums.get(key, (0, 0))
        sums[key] = count + 1, total + seconds
    rows = [(source.pk, *key, *values) for key, values in sums.items()]
    bulk.execute(
        f"INSERT INTO {model._meta.db_table} AS old (source_id, {columns}, bucket, count, seconds) "
        f"VALUES ({', '.join(['%s'] * len(rows[0]))}) ON CONFLICT (source_id, {columns}, bucket) "
        "DO UPDATE SET count = old.count + excluded.count, seconds = old.seconds + excluded.seconds",
        rows,
    )


def observe(source: Source, delays: Sequence[tuple[Sample, str]]) -> None:
    """Adds these phases of these samples to the histograms. The caller holds the source's lock."""
    if not delays:
        return
    stored = DelayTotal.objects.filter(source=source).values_list("pool", flat=True).distinct()
    pools = labels_for((sample.pool for sample, _ in delays), stored, MOST_POOLS)
    by_pool = (((pools[sample.pool], phase), getattr(sample, phase)) for sample, phase in delays)
    add_to_buckets(source, DelayTotal, "pool, phase", by_pool)
    if started := [sample for sample, phase in delays if phase == "total"]:
        # A counter that begins at zero lets Prometheus see the namespace's first failure as an increase.
        labels = count_by_namespace(source, dict.fromkeys((sample.namespace for sample in started), 0))
        add_to_buckets(source, NamespaceDelayTotal, "namespace", (((labels[s.namespace],), s.total) for s in started))


def count_by_namespace(source: Source, failures: dict[str, int]) -> dict[str, str]:
    """Adds to each namespace's count of failures, and returns the labels under which they were counted."""
    stored = set(NamespaceFailureTotal.objects.filter(source=source).values_list("namespace", flat=True))
    labels = labels_for(failures, stored, MOST_NAMESPACES)
    sums: Counter[str] = Counter()
    for namespace, count in failures.items():
        sums[labels[namespace]] += count
    bulk.execute(
        f"INSERT INTO {NamespaceFailureTotal._meta.db_table} AS old (source_id, namespace, count) VALUES (%s, %s, %s) "
        "ON CONFLICT (source_id, namespace) DO UPDATE SET count = old.count + excluded.count",
        [(source.pk, label, count) for label, count in sums.items() if count or label not in stored],
    )
    return labels


def count_failures(source: Source) -> None:
    """Adds the failures that were stored since the last call. The caller holds the source's lock."""
    total = FailureTotal.objects.filter(source=source).first() or FailureTotal(source=source)
    stored = FailureRecord.objects.filter(source=source, pk__gt=total.last_id)
    # Grouping in SQL could lead SQLite to the index on the namespace, and so through every stored failure.
    if new := dict(stored.order_by("pk").values_list("pk", "namespace")):
        total.count, total.last_id = total.count + len(new), max(new)
        total.save()
        count_by_namespace(source, Counter(new.values()))
