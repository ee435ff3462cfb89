"""Decides which queues get a new forecast, so that a new wait soon has one and the total cost stays small."""

import logging
import time
from contextlib import suppress
from typing import NamedTuple

from django.db import InterfaceError, OperationalError
from django.db.models import OuterRef, Subquery

from dashboard.estimates import making
from dashboard.estimates.models import ForecastRecord
from dashboard.estimates.queues import OpenQueue, queue_sizes
from dashboard.ledger.models import AllocationRecord, NodeChange, Source, WaitRecord
from dashboard.ledger.transactions import gate_pressure
from dashboard.limits.models import Change

log = logging.getLogger(__name__)
# A queue rests for this many times as long as its forecast took, which bounds its share of a core.
REST, REST_WITH_NEW_WAITS = 10, 1
SHORTEST_REST, LONGEST_REST = 3, 30
LONGEST_RUN, LONGEST_ROUTINE = 2, 0.2  # A run begins no forecast, and no routine one, after this many seconds.
ALLOCATIONS = AllocationRecord.objects.filter(source=OuterRef("pk"))
# Each of these is read from the end of an index, and one of them changes whenever a source's queues do.
MARKS = {
    "newest_wait": Subquery(WaitRecord.objects.filter(source=OuterRef("pk")).order_by("-id").values("id")[:1]),
    "newest_allocation": Subquery(ALLOCATIONS.order_by("-id").values("id")[:1]),
    "last_end": Subquery(ALLOCATIONS.filter(ended_at__gt=0).order_by("-ended_at").values("ended_at")[:1]),
    "node_change": Subquery(NodeChange.objects.order_by("-id").values("id")[:1]),
    "limit_change": Subquery(Change.objects.order_by("-id").values("id")[:1]),
}


class DueQueue(NamedTuple):
    routine: bool  # Every wait in the queue already has an estimate.
    queue: OpenQueue
    record: ForecastRecord


def due_renewals() -> list[DueQueue]:
    """Returns the queues whose forecasts are due, the most urgent first. Each record has the state to store."""
    if not (sizes := queue_sizes()):
        return []
    marked = Source.objects.filter(pk__in={key.source_id for key in sizes}).annotate(**MARKS)
    sources = {source.pk: source for source in marked}
    stored = ForecastRecord.objects.filter(source__in=sources).defer("forecast_json", "rehearsal_json")
    records = {(record.source_id, record.reason, record.pool): record for record in stored}
    now, due = time.time(), []
    for key, size in sizes.items():
        if (source := sources.get(key.source_id)) is None or source.stale:
            continue
        queue, record = OpenQueue(source, key, list(size)), records.get(key) or ForecastRecord()
        age, marks = now - record.stored_at, [getattr(source, name) for name in MARKS]
        state = repr((sum(w for w, _ in size.values()), sum(c for _, c in size.values()), marks))
        if state == record.state:
            # Time alone changes an estimate too, but less and less. An imported source's clock stands still.
            rest = max(REST * record.cost, (now - record.changed_at) / 4, SHORTEST_REST)
            wanted, routine = source.frozen_at is None and age >= min(rest, LONGEST_REST), True
        else:
            routine = record.newest_wait is None or not queue.waits().filter(pk__gt=record.newest_wait).exists()
            wanted = age >= min((REST if routine else REST_WITH_NEW_WAITS) * record.cost, LONGEST_REST)
            record.state, record.changed_at, record.newest_wait = state, now, marks[0]
        if wanted and not (gate_pressure.high and age < LONGEST_REST):
            due.append(DueQueue(routine and age < 2 * LONGEST_REST, queue, record))
    return sorted(due, key=lambda renewal: (renewal.routine, renewal.record.stored_at))


def renew_due() -> None:
    began = time.monotonic()
    for number, (routine, queue, record) in enumerate(due_renewals()):
        if number and time.monotonic() > began + (LONGEST_ROUTINE if routine else LONGEST_RUN):
            return
        try:
            with suppress(Source.DoesNotExist):
                making.renew(queue, record)
        except (OperationalError, InterfaceError):
            raise
        except Exception:
            log.exception("The estimates of %s could not be made. Other queues still get theirs.", queue.key)
