"""`Loss` rows go with their waits, and the totals have a fixed size for each source."""

from collections.abc import Iterator
from typing import Any

from django.db.models import Q, QuerySet

from dashboard.delays.models import DAY, HOUR, MINUTE, ROLLUP_DAYS, SAMPLE_DAYS, Depth, Rollup, Sample
from dashboard.ledger.models import Source

# Finer roll-ups are kept for as long as a chart may read them, or a changed sample be taken out of them.
DAYS_KEPT = {MINUTE: 1, HOUR: SAMPLE_DAYS + 2, 6 * HOUR: SAMPLE_DAYS + 2, DAY: ROLLUP_DAYS}


def expired(now: float) -> Iterator[tuple[str, QuerySet[Any]]]:
    for source in Source.objects.all():
        its_now = now if source.frozen_at is None else source.frozen_at
        yield "delay samples", Sample.objects.filter(source=source, started_at__lt=its_now - SAMPLE_DAYS * DAY)
        for span, days in DAYS_KEPT.items():
            old = Q(source=source, span=span, start__lt=its_now - days * DAY - span)
            yield "delay roll-ups", Rollup.objects.filter(old)
            yield "queue roll-ups", Depth.objects.filter(old, by_job__in=[False, True])
