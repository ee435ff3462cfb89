"""Keeps one sample for each allocation that has run, and the roll-ups in step with the samples."""

from bisect import bisect_right
from collections import defaultdict
from math import inf
from operator import itemgetter
from typing import Any

from django.db.models import Q

from dashboard.delays import blocks, concurrent_starts, phases, rollups, totals
from dashboard.delays.models import DAY, PHASES, SAMPLE_DAYS, Sample
from dashboard.ledger import bulk, node_history, sampling
from dashboard.ledger.models import AllocationRecord, Source, WaitRecord

NODE_POOLS = ("node__pool", "node__earlier_json")
NEEDED = ("work_id", "node_id", "key", "wanted_at", "placed_at", "started_at", "held", "work__namespace", *NODE_POOLS)


def horizon(source: Source) -> float:
    """Returns the earliest start time that is still measured.

    An older sample may have been deleted and yet be in a roll-up, so it is neither added nor subtracted.
    """
    return source.now - SAMPLE_DAYS * DAY


def pool_then(allocation: Any) -> str:
    earlier = node_history.setups_in(allocation.node__earlier_json)
    return node_history.pool_at(earlier, allocation.node__pool, allocation.started_at)


def pools_wanted(allocations: list[Any]) -> dict[int, str]:
    """Maps each allocation on a node with no pool to the pool that its work was waiting for when it was placed."""
    without_pool = [row for row in allocations if not pool_then(row) and row.wanted_at is not None]
    if not without_pool:
        return {}
    times = [row.placed_at for row in without_pool]
    waits = WaitRecord.objects.filter(
        work__in={row.work_id for row in without_pool}, derived=False, since__lte=max(times)
    )
    waits = waits.filter(Q(ended_at=None) | Q(ended_at__gte=min(times))).exclude(pool="").order_by("since", "id")
    stated = defaultdict(list)
    for work, since, until, pool in waits.values_list("work", "since", "ended_at", "pool"):
        stated[work].append((since, inf if until is None else until, pool))
    pools = {}
    for row in without_pool:
        begun = bisect_right(stated[row.work_id], row.placed_at, key=itemgetter(0))
        if begun and row.placed_at <= (wait := stated[row.work_id][begun - 1])[1]:
            pools[row.id] = wait[2]
    return pools


def measure(source: Source, allocations: list[Any]) -> list[Sample]:
    oldest = horizon(source)
    ran = [row for row in allocations if row.started_at is not None and row.started_at >= oldest]
    holds, pools = phases.holds_of(source, ran), pools_wanted(ran)
    return [
        Sample(
            source_id=source.pk,
            allocation_id=row.id,
            work_id=row.work_id,
            node_id=row.node_id,
            namespace=row.work__namespace,
            pool=pool_then(row) or pools.get(row.id, ""),
            started_at=row.started_at,
            block=row.id // blocks.SIZE,
            **phases.split(row, holds[row.key], row.started_at)._asdict(),
        )
        for row in ran
    ]


def catch_up(source: Source) -> None:
    """Measures one batch of changed or deleted allocations. The caller holds the source's lock."""
    allocations = sampling.take(source, AllocationRecord, *NEEDED)
    new = measure(source, allocations)
    old = list(Sample.objects.filter(allocation__in=[row.id for row in allocations]))
    old += Sample.objects.filter(source=source, allocation=None)[: sampling.batch_size()]
    if not allocations and not old:
        return
    Sample.objects.filter(pk__in=[sample.pk for sample in old]).delete()
    oldest = horizon(source)
    withdrawn = [sample for sample in old if sample.started_at >= oldest]

    crowd_of = concurrent_starts.recount(withdrawn, new)
    reclassified = Sample.objects.in_bulk(crowd_of).values()
    bulk.update(Sample, ["crowd"], [(crowd, pk) for pk, crowd in crowd_of.items()])
    bulk.insert(Sample, new)
    blocks.save(source, withdrawn, new)

    changes = rollups.RollupChanges(source)
    for sample in withdrawn:
        changes.count(sample, -1)
    for sample in new:
        changes.count(sample, 1)
    for sample in reclassified:
        changes.count(sample, -1)
        sample.crowd = crowd_of[sample.pk]
        changes.count(sample, 1)
    changes.save()

    seen = {(sample.allocation_id, phase) for sample in old for phase in PHASES if getattr(sample, phase) is not None}
    unseen = [(sample, phase) for sample in new for phase in PHASES if (sample.allocation_id, phase) not in seen]
    totals.observe(source, [(sample, phase) for sample, phase in unseen if getattr(sample, phase) is not None])
