"""Works out what led up to a failure, and what else was starting on its node.

The context is computed from the ledger's times when it is read, so it does not depend on the order in which facts
arrived. The sweep copies it into the failure shortly before those ledger rows are deleted.
"""

from collections import Counter

import msgspec
from django.db.models import Exists, Min, OuterRef, Q
from msgspec import Struct

from dashboard.facts import Reason
from dashboard.ledger import bulk
from dashboard.ledger.models import AllocationRecord, HoldRecord, Phase, WaitRecord
from dashboard.ledger.querysets import unindexed
from dashboard.retention.models import FailureRecord

MOST_WAITS = 30
MOST_NEIGHBOURS = 20
RECENT_PLACEMENTS = 2000  # This many of a node's latest allocations are searched for others that were starting.


class EarlierWait(Struct, frozen=True, order=True):
    since: float
    until: float
    reason: str
    verdict: str
    summary: str

    @property
    def length(self) -> float:
        return self.until - self.since


class Neighbour(Struct, frozen=True):
    namespace: str
    job: str
    name: str
    count: int


class FailureContext(Struct, frozen=True):
    label: str = ""
    placed_at: float | None = None
    started_at: float | None = None
    waits: tuple[EarlierWait, ...] = ()
    others_starting: int | None = None  # This is None if the allocation was never seen on a node.
    neighbours: tuple[Neighbour, ...] = ()


def of(failure: FailureRecord) -> FailureContext:
    if failure.circumstances_json:
        return msgspec.json.decode(failure.circumstances_json, type=FailureContext)
    placed = AllocationRecord.objects.filter(source=failure.source_id, key=failure.allocation).first()
    waits = waits_before(failure, placed)
    if placed is None:
        return FailureContext(waits=waits)
    others = others_starting_at(placed, failure.failed_at)
    most = sorted(others.items(), key=lambda pair: (-pair[1], pair[0]))[:MOST_NEIGHBOURS]
    neighbours = tuple(Neighbour(*names, count) for names, count in most)
    return FailureContext(placed.label, placed.placed_at, placed.started_at, waits, others.total(), neighbours)


def copy(failure: FailureRecord) -> None:
    FailureRecord.objects.filter(pk=failure.pk).update(circumstances_json=bulk.encoded(of(failure)), began_at=None)


def waits_before(failure: FailureRecord, placed: AllocationRecord | None) -> tuple[EarlierWait, ...]:
    """Returns the work's waits from when this copy was wanted until it was placed, and then those on its node."""
    end = failure.failed_at
    of_work = WaitRecord.objects.filter(work__source=failure.source_id, work__digest=failure.work_digest, since__lt=end)
    waits = of_work.alias(on=unindexed("node"))
    # A wait is shared by the work's copies, so each is cut to the span in which this copy can have been in it.
    spans: list[tuple[Q, float, float]] = [(Q(), 0, end)]
    if placed:
        at = min(placed.placed_at, end)
        unplaced = Q(derived=False) | Q(reason=Reason.LIMIT)
        wanted = placed.wanted_at
        if wanted is None:
            wanted = (
                waits.filter(not_ended_before(at), since__lte=at).aggregate(first=Min("waiting_since"))["first"] or at
            )
        here, started = Q(derived=True, on=placed.node_id), min(placed.started_at or end, end)
        spans = [(unplaced & (Q(on__isnull=True) | Q(on=placed.node_id)), wanted, at), (here, at, started)]
        spans.append((here & Q(reason__in=[Reason.RETRY_DELAY, Reason.NODE_UNREACHABLE]), started, end))
    found = [
        EarlierWait(max(wait.since, start), min(wait.ended_at or stop, stop), wait.reason, wait.verdict, wait.summary)
        for which, start, stop in spans
        for wait in waits.filter(which, not_ended_before(start), since__lt=stop).order_by("-since", "reason")[
            :MOST_WAITS
        ]
    ]
    return tuple(sorted(wait for wait in found if wait.length > 0)[-MOST_WAITS:])


def not_ended_before(time: float) -> Q:
    return Q(ended_at=None) | Q(ended_at__gte=time)


def others_starting_at(placed: AllocationRecord, time: float) -> Counter[tuple[str, str, str]]:
    """Counts, by work, the node's other allocations that were placed but not running, held or ended at that time."""
    on_node = AllocationRecord.objects.filter(node=placed.node_id, placed_at__lte=time).order_by("-placed_at")
    current = Q(Q(ended_at=None) | Q(ended_at__gt=time), work=OuterRef("work"), since__lte=time)
    at_the_gate = HoldRecord.objects.filter(current, allocation=OuterRef("key"))
    waits = WaitRecord.objects.alias(on=unindexed("node")).filter(current, on=placed.node_id, derived=True)
    others = (
        AllocationRecord.objects.filter(pk__in=on_node.values("pk")[:RECENT_PLACEMENTS])
        .filter(Q(started_at__gt=time) | Q(started_at=None) & ~Q(phase=Phase.RUNNING))
        .filter(Q(ended_at=None) | Q(ended_at__gt=time), ~Exists(at_the_gate))
        .filter(Exists(waits.filter(reason=Reason.STARTING)) | ~Exists(waits.exclude(reason=Reason.LIMIT)))
        .exclude(pk=placed.pk)
    )
    return Counter(others.values_list("work__namespace", "work__job", "work__name"))
