"""Selects the ledger's rows that are past their retention. An open row never is."""

from collections.abc import Iterator
from typing import Any

from django.db.models import CASCADE, Exists, OuterRef, Q, QuerySet

from dashboard.facts import GONE
from dashboard.ledger.models import (
    AllocationRecord,
    DiagnosisRecord,
    HoldRecord,
    JobAliasRecord,
    NodeChange,
    NodeRecord,
    Source,
    SourceChange,
    Tally,
    WaitRecord,
    WorkRecord,
)

KEEP_HISTORY = 30 * 86400
KEEP_UNUSED_ALIAS = 86400


def expired(now: float) -> Iterator[tuple[str, QuerySet[Any]]]:
    """Yields the rows to delete. Works and nodes come last, so that deleting them cascades to little else."""
    for source in Source.objects.all():
        clock = now if source.frozen_at is None else source.frozen_at
        cutoff = clock - KEEP_HISTORY
        yield "waits", WaitRecord.objects.filter(source=source, ended_at__lt=cutoff)
        yield "allocations", AllocationRecord.objects.filter(source=source, ended_at__lt=cutoff)
        yield "holds", HoldRecord.objects.filter(source=source, ended_at__lt=cutoff)
        yield "node changes", NodeChange.objects.filter(node__source=source, time__lt=cutoff)
        changes = SourceChange.objects.filter(source=source, time__lt=cutoff)
        yield "job versions and stale times", changes.exclude(until__gte=cutoff)
        # The need in a diagnosis tells which work was in the way of a wait that has ended.
        diagnoses = DiagnosisRecord.objects.filter(source=source, time__lt=cutoff)
        yield "diagnoses", diagnoses.exclude(Exists(Tally.objects.filter(source=source, diagnosis_key=OuterRef("key"))))
        aliases = JobAliasRecord.objects.filter(source=source, time__lt=clock - KEEP_UNUSED_ALIAS)
        of_its_job = WorkRecord.objects.filter(job=OuterRef("job")).filter(
            Exists(WaitRecord.objects.filter(work=OuterRef("pk"), ended_at=None))
        )
        yield "job aliases", aliases.filter(Q(time__lt=cutoff) | ~Exists(of_its_job))
        works = WorkRecord.objects.filter(Q(ended_at=None) | Q(ended_at__lt=cutoff), source=source, seen_at__lt=cutoff)
        yield "works", unused(works, cutoff)
        # A pushed source never reports that a node has gone, so a node that stays down counts as gone.
        left = Q(state__in=[GONE, "down"] if source.pushed else [GONE], stated_at__lt=cutoff)
        yield "nodes", unused(NodeRecord.objects.filter(left | Q(stated_at=None), source=source), cutoff)


def unused(candidates: QuerySet[Any], cutoff: float) -> QuerySet[Any]:
    """Selects those of the works or nodes that no open or recent ledger row refers to.

    A row in another app always counts as a use, because that app expires its own rows.
    """
    if not candidates.exists():  # The full query has many subqueries, and is slow to build and to plan.
        return candidates.none()
    condition = Q()
    for relation in candidates.model._meta.get_fields(include_hidden=True):
        other = relation.related_model
        if getattr(relation, "on_delete", None) is not CASCADE or not isinstance(other, type):
            continue
        rows = other._base_manager.filter(**{relation.remote_field.name: OuterRef("pk")})  # type: ignore[attr-defined]
        if other in (WaitRecord, AllocationRecord, HoldRecord):
            rows = rows.filter(Q(ended_at=None) | Q(ended_at__gte=cutoff))
        elif other is NodeChange:
            rows = rows.filter(time__gte=cutoff)
        condition &= Q(~Exists(rows))
    return candidates.filter(condition)
