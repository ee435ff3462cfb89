"""Keeps totals that never decrease, because Prometheus reads any decrease as a restart."""

from bisect import bisect_left
from collections.abc import Sequence

from django.db.models import Count, Max

from dashboard.delays.models import DelayTotal, FailureTotal
from dashboard.ledger import bulk
from dashboard.ledger.models import Source
from dashboard.retention.models import FailureRecord

# Stored rows refer to these by position.
BOUNDS = (0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 14400, 86400, float("inf"))
MOST_POOLS = 50
OTHER_POOLS = "(other)"


def observe(source: Source, delays: Sequence[tuple[str, str, float]]) -> None:
    """Adds delays, each a pool, a phase and seconds, to the histograms. The caller holds the source's lock."""
    if not delays:
        return
    pools = set(DelayTotal.objects.filter(source=source).values_list("pool", flat=True).distinct())
    sums: dict[tuple[str, str, int], tuple[int, float]] = {}
    for pool, phase, seconds in delays:
        if len(pools) < MOST_POOLS:
            pools.add(pool)
        key = pool if pool in pools else OTHER_POOLS, phase, bisect_left(BOUNDS, seconds)
        count, total = sums.get(key, (0, 0))
        sums[key] = count + 1, total + seconds
    bulk.execute(
        f"INSERT INTO {DelayTotal._meta.db_table} AS old (source_id, pool, phase, bucket, count, seconds) "
        "VALUES (%s, %s, %s, %s, %s, %s) ON CONFLICT (source_id, pool, phase, bucket) "
        "DO UPDATE SET count = old.count + excluded.count, seconds = old.seconds + excluded.seconds",
        [(source.pk, *key, *values) for key, values in sums.items()],
    )


def count_failures(source: Source) -> None:
    """Adds the failures that were stored since the last call. The caller holds the source's lock."""
    total = FailureTotal.objects.filter(source=source).first() or FailureTotal(source=source)
    stored = FailureRecord.objects.filter(source=source, pk__gt=total.last_id)
    new = stored.aggregate(count=Count("pk"), last=Max("pk"))
    if new["count"]:
        total.count, total.last_id = total.count + new["count"], new["last"]
        total.save()
