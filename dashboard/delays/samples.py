"""Keeps one sample for each allocation that has run, and the roll-ups in step with the samples."""

from typing import Any

from dashboard.delays import blocks, crowds, phases, rollups, totals
from dashboard.delays.models import DAY, PHASES, SAMPLE_DAYS, Sample
from dashboard.ledger import bulk, sampling
from dashboard.ledger.models import Allocation, Source

NEEDED = ("work_id", "node_id", "key", "wanted_at", "placed_at", "started_at", "held", "node__pool")


def horizon(source: Source) -> float:
    """What is older may have been swept and yet be in a roll-up, so it is neither added nor taken out."""
    return source.now - SAMPLE_DAYS * DAY


def measure(source: Source, allocations: list[Any]) -> list[Sample]:
    oldest = horizon(source)
    ran = [row for row in allocations if row.started_at is not None and row.started_at >= oldest]
    holds = phases.holds_of(source, ran)
    return [
        Sample(
            source_id=source.pk,
            allocation_id=row.id,
            work_id=row.work_id,
            node_id=row.node_id,
            pool=row.node__pool,
            started_at=row.started_at,
            block=row.id // blocks.SIZE,
            **phases.split(row, holds[row.key], row.started_at)._asdict(),
        )
        for row in ran
    ]


def catch_up(source: Source) -> None:
    """Does one batch. The caller holds the source's lock."""
    allocations = sampling.take(source, Allocation, *NEEDED)
    new = measure(source, allocations)
    old = list(Sample.objects.filter(allocation__in=[row.id for row in allocations]))
    old += Sample.objects.filter(source=source, allocation=None)[: bulk.BATCH]
    if not allocations and not old:
        return
    Sample.objects.filter(pk__in=[sample.pk for sample in old]).delete()
    oldest = horizon(source)
    withdrawn = [sample for sample in old if sample.started_at >= oldest]

    reach = crowds.reach_of([*withdrawn, *new])
    neighbours = list(crowds.overlapping(reach))
    before = [sample.crowd for sample in neighbours]
    crowds.recount([*neighbours, *new], reach)
    moved = [(sample, crowd) for sample, crowd in zip(neighbours, before, strict=True) if sample.crowd != crowd]
    bulk.update(Sample, ["crowd"], [(sample.crowd, sample.pk) for sample, _ in moved])
    bulk.insert(Sample, new)
    blocks.save(source, withdrawn, new)

    changes = rollups.Changes(source)
    for sample in withdrawn:
        changes.count(sample, -1)
    for sample in new:
        changes.count(sample, 1)
    for sample, crowd in moved:
        changes.count(sample, 1)
        sample.crowd = crowd
        changes.count(sample, -1)
    changes.save()

    seen = {(sample.allocation_id, phase) for sample in old for phase in PHASES if getattr(sample, phase) is not None}
    unseen = [(sample, phase) for sample in new for phase in PHASES if (sample.allocation_id, phase) not in seen]
    totals.observe(source, [(s.pool, p, seconds) for s, p in unseen if (seconds := getattr(s, p)) is not None])
