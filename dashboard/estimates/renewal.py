"""Decides which queues get a new forecast, so that a new wait soon has one and the total cost stays small."""

import logging
import time
from contextlib import suppress
from enum import IntEnum
from functools import lru_cache
from math import inf
from typing import NamedTuple

from django.db import InterfaceError, OperationalError
from django.db.models import OuterRef, Subquery

from dashboard.estimates import making
from dashboard.estimates.forecasts import OUT_OF_DATE
from dashboard.estimates.models import ForecastRecord
from dashboard.estimates.queues import OpenQueue, queue_sizes
from dashboard.forecast.methods import EFFORT
from dashboard.ledger.models import AllocationRecord, NodeChange, Source, WaitRecord
from dashboard.ledger.transactions import gate_pressure
from dashboard.limits.models import Change
from dashboard.transitions.models import PendingPush

log = logging.getLogger(__name__)
SHORTEST_REST, LONGEST_REST = 3, 30  # These are the seconds between forecasts while the ledger does not change.
GIVES_WAY_FOR = 60  # A forecast that gives way to the gate or a push is still renewed when it is this many seconds old.
CHEAP = 0.25  # New waits give way to a slow gate only if their queue's forecast takes more CPU seconds than this.
SOURCE_SHARE, SOURCE_BURST = 0.25, 4
LONGEST_RUN = 2  # After this many seconds a run ends, so that the next sees which queues are most urgent now.
ALLOCATIONS = AllocationRecord.objects.filter(source=OuterRef("pk"))
# Each of these is read from the end of an index, and one of them changes whenever a source's queues do.
MARKS = {
    "newest_wait": Subquery(WaitRecord.objects.filter(source=OuterRef("pk")).order_by("-id").values("id")[:1]),
    "newest_allocation": Subquery(ALLOCATIONS.order_by("-id").values("id")[:1]),
    "last_end": Subquery(ALLOCATIONS.filter(ended_at__gt=0).order_by("-ended_at").values("ended_at")[:1]),
    "node_change": Subquery(NodeChange.objects.order_by("-id").values("id")[:1]),
    "limit_change": Subquery(Change.objects.order_by("-id").values("id")[:1]),
}


class CpuBudget:
    """Lets work in this process use a share of a core on average, and save up for a burst of `most` seconds."""

    def __init__(self, share: float, most: float) -> None:
        self.share, self.most = share, most
        self.spent_until = -inf

    @property
    def left(self) -> float:
        return min((time.monotonic() - self.spent_until) * self.share, self.most)

    def spend(self, seconds: float) -> None:
        self.spent_until = time.monotonic() - (self.left - seconds) / self.share


class Urgency(IntEnum):
    FIRST_FORECAST = 0
    NEW_WAITS = 1
    QUEUE_MOVED = 2
    ROUTINE = 3  # Only time has passed, or other work has changed, or the queue is too long to follow closely.


class DueQueue(NamedTuple):
    urgency: Urgency
    queue: OpenQueue
    record: ForecastRecord


routine_budget = CpuBudget(0.02, 1)


@lru_cache(maxsize=1000)
def source_budget(source_id: int) -> CpuBudget:
    """Returns the budget for a source's changed queues. Each has its own, so a large source delays no other."""
    return CpuBudget(SOURCE_SHARE, SOURCE_BURST)


def due_queues() -> list[DueQueue]:
    """Returns the queues whose forecasts are due, the most urgent first. Each record has the state to store."""
    if not (sizes := queue_sizes()):
        return []
    marked = Source.objects.filter(pk__in={key.source_id for key in sizes}).annotate(**MARKS)
    sources = {source.pk: source for source in marked if not source.stale}
    stored = ForecastRecord.objects.filter(source__in=sources).defer("forecast_json", "rehearsal_json")
    records = {(record.source_id, record.reason, record.pool): record for record in stored}
    now, due = time.time(), []
    for key, size in sizes.items():
        if source := sources.get(key.source_id):
            queue, record = OpenQueue(source, key, list(size)), records.get(key) or ForecastRecord()
            marks = [getattr(source, name) for name in MARKS]
            state = f"{sorted(size.values())} / {marks}"
            if (urgency := urgency_of(queue, record, state, now)) is not None:
                if state != record.state:
                    record.state, record.changed_at, record.newest_wait = state, now, marks[0]
                due.append(DueQueue(urgency, queue, record))
    # Among equally urgent queues, a cheap one has its turn more often than a costly one.
    return sorted(due, key=lambda each: (each.urgency, each.record.cost / max(now - each.record.stored_at, 1)))


def urgency_of(queue: OpenQueue, record: ForecastRecord, state: str, now: float) -> Urgency | None:
    if record.pk is None:
        return Urgency.FIRST_FORECAST
    if state == record.state:
        # Time alone changes an estimate too, but less and less. An imported source's clock stands still.
        rest = min(max((now - record.changed_at) / 4, SHORTEST_REST), LONGEST_REST)
        return Urgency.ROUTINE if queue.source.frozen_at is None and now >= record.stored_at + rest else None
    if record.newest_wait is None:
        return Urgency.ROUTINE if now < record.stored_at + OUT_OF_DATE / 2 else Urgency.QUEUE_MOVED
    if queue.waits().filter(pk__gt=record.newest_wait).exists():
        return Urgency.NEW_WAITS
    # A pushed or imported source may send the history that a queue's estimates need after the waits themselves.
    history_may_follow = queue.source.pushed or queue.source.frozen_at is not None
    resized = state.partition("/")[0] != record.state.partition("/")[0]
    return Urgency.QUEUE_MOVED if resized or history_may_follow else Urgency.ROUTINE


def gives_way(due: DueQueue) -> bool:
    """Says whether a forecast is put off because the gate is slow, or because a large push is only partly applied."""
    if time.time() >= due.record.stored_at + GIVES_WAY_FOR:
        return False
    if gate_pressure.high and (due.urgency is not Urgency.NEW_WAITS or due.record.cost > CHEAP):
        return True
    return due.queue.source.pushed and PendingPush.objects.filter(source=due.queue.source).exists()


def renew_due() -> None:
    began = time.monotonic()
    for due in due_queues():
        urgency, queue, record = due
        budget = routine_budget if urgency is Urgency.ROUTINE else source_budget(queue.source.pk)
        # Half of a source's budget is kept for new waits.
        reserve = {Urgency.FIRST_FORECAST: -inf, Urgency.QUEUE_MOVED: budget.most / 2}.get(urgency, 0)
        if budget.left <= reserve or gives_way(due):
            continue
        # A queue that changes all the time gets fewer rounds of simulation, rather than later estimates.
        hurried = urgency is not Urgency.FIRST_FORECAST and source_budget(queue.source.pk).left < SOURCE_BURST * 3 / 4
        try:
            with suppress(Source.DoesNotExist):
                budget.spend(making.renew(queue, record, EFFORT // 4 if hurried else EFFORT))
        except (OperationalError, InterfaceError):
            raise
        except Exception:
            budget.spend(budget.most / 4)
            log.exception("The estimates of %s could not be made. Other queues still get theirs.", queue.key)
        if time.monotonic() > began + LONGEST_RUN:
            return
