"""Reads a queue whose working is not known, so that only similar past waits can tell how long it takes."""

from django.db.models import Exists, OuterRef

from dashboard.estimates.queues import JOB_COLUMNS, OpenQueue, QueueScene, job_of
from dashboard.facts import Reason
from dashboard.forecast.record import Method
from dashboard.forecast.scene import Scene, Spell, Waiter
from dashboard.ledger.models import AllocationRecord, WaitRecord
from dashboard.simulate.model import Requirement

MOST_SPELLS = 1000
SEARCHED = 20_000  # History is looked for among this many of a source's latest rows, so a rare kind costs no more.
NOTHING = Requirement()


def search_from(model: type[WaitRecord | AllocationRecord], queue: OpenQueue) -> float:
    """Returns the earliest end that is searched for history."""
    ends = model.objects.filter(source=queue.source, ended_at__gt=0).order_by("-ended_at")
    return next(iter(ends.values_list("ended_at", flat=True)[SEARCHED : SEARCHED + 1]), 0) or 0


def past_spells(queue: OpenQueue) -> list[Spell]:
    ended = WaitRecord.objects.filter(source=queue.source, ended_at__gt=search_from(WaitRecord, queue))
    ended = ended.filter(reason=queue.key.reason)
    if queue.key.reason == Reason.CAPACITY:
        ended = ended.filter(Exists(AllocationRecord.objects.filter(work=OuterRef("work"))), pool__in=queue.wait_pools)
    rows = ended.order_by("-ended_at").values_list("since", "ended_at", *JOB_COLUMNS, named=True)[:MOST_SPELLS]
    return [Spell(job_of(row), NOTHING, row.since, end) for row in rows if (end := row.ended_at or 0) > row.since]


def read(queue: OpenQueue, now: float) -> QueueScene:
    waiters = [Waiter(r.id, job_of(r), NOTHING, r.waiting_since, r.counted_at, r.count) for r in queue.front()]
    scene = Scene(now, waiters, past_spells(queue) if waiters else ())
    return QueueScene(scene, [Method.SURVIVAL], [waiter.id for waiter in waiters], [None] * len(waiters))
