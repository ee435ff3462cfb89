"""Selects the expired delay samples and roll-ups.

`Loss` rows are deleted with their waits, and the totals and rankings have a fixed size for each source.
"""

from collections.abc import Iterator
from typing import Any

from django.db.models import Q, QuerySet

from dashboard.delays.models import DAY, KEPT_FOR, SAMPLE_DAYS, Block, Depth, Rollup, Sample
from dashboard.ledger.models import Source


def expired(now: float) -> Iterator[tuple[str, QuerySet[Any]]]:
    for source in Source.objects.all():
        source_now = now if source.frozen_at is None else source.frozen_at
        yield "delay samples", Sample.objects.filter(source=source, started_at__lt=source_now - SAMPLE_DAYS * DAY)
        yield "sample blocks", Block.objects.filter(source=source, start__lt=source_now - (SAMPLE_DAYS + 1) * DAY)
        for span, seconds in KEPT_FOR.items():
            old = Q(source=source, span=span, start__lt=source_now - seconds - span)
            yield "delay roll-ups", Rollup.objects.filter(old)
            yield "queue roll-ups", Depth.objects.filter(old, by_job__in=[False, True])
