"""Divides the open waits that can be estimated into queues, each of which is estimated as a whole."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from django.db.models import Exists, OuterRef, Q, QuerySet, Sum
from django.db.models.functions import Coalesce

from dashboard.facts import GONE, Reason, Verdict
from dashboard.forecast.record import Method
from dashboard.forecast.scene import JobKey, Scene
from dashboard.ledger.models import NodeRecord, Source, Tally, WaitRecord
from dashboard.ledger.timeline import RANKS

FRONT = 1000  # This many waits at the front of a queue get estimates of their own.
JOB_COLUMNS = ("work__namespace", "work__job", "work__parent", "work__name")


def is_estimated(reason: str, verdict: str) -> bool:
    """A wait for capacity is not certain to clear while later work overtakes it, but a simulation allows for that."""
    return verdict == Verdict.CLEARS or (reason == Reason.CAPACITY and verdict == Verdict.UNKNOWN)


class QueueKey(NamedTuple):
    """Waits for capacity have a queue for each pool that has nodes. Any other waits share one for each reason."""

    source_id: int
    reason: str
    pool: str


class OpenQueue(NamedTuple):
    source: Source
    key: QueueKey
    wait_pools: Collection[str]  # Its waits name these pools.

    def waits(self) -> QuerySet[WaitRecord]:
        ranks = [RANKS[verdict] for verdict in Verdict if is_estimated(self.key.reason, verdict)]
        waits = WaitRecord.objects.filter(source=self.source, reason=self.key.reason, rank__in=ranks)
        waits = waits.filter(ended_at=None, due_at=None)
        return waits.filter(pool__in=self.wait_pools) if self.key.reason == Reason.CAPACITY else waits

    def front(self, *columns: str) -> list[Any]:
        """Returns the first waits, by priority and then by age, as named tuples."""
        ordered = (
            self.waits().alias(priority=Coalesce("work__priority", 0)).order_by("-priority", "waiting_since", "id")
        )
        common = "id", "work_id", "count", "waiting_since", "counted_at", *JOB_COLUMNS
        return list(ordered.values_list(*common, *columns, named=True)[:FRONT])


class QueueScene(NamedTuple):
    """Holds a scene, with what is needed to store its estimates. The lists are in the order of its waiters."""

    scene: Scene
    methods: Sequence[Method]  # The preferred one is first.
    wait_ids: Sequence[int | None]  # A ticket has no wait of its own if it is not the first of that wait's.
    ahead: Sequence[int | None]
    simulated: str = ""  # This names what is simulated, for the basis.
    of_tickets: bool = False  # The waiters' ids are those of tickets at the gate.


def job_of(row: Any) -> JobKey:
    return JobKey(row.work__namespace, row.work__parent or row.work__job, row.work__name)


def queue_sizes() -> dict[QueueKey, dict[str, tuple[int, int]]]:
    """Returns each open queue's numbers of waits and copies, by the pool that the waits name."""
    nodes = NodeRecord.objects.filter(source=OuterRef("source"), pool=OuterRef("pool")).exclude(state=GONE)
    estimated = Q(verdict=Verdict.CLEARS) | Q(reason=Reason.CAPACITY, verdict=Verdict.UNKNOWN)
    tallies = Tally.objects.filter(estimated, waits__gt=0).annotate(has_nodes=Exists(nodes))
    sizes: dict[QueueKey, dict[str, tuple[int, int]]] = defaultdict(dict)
    sums = tallies.values_list("source", "reason", "pool", "has_nodes").annotate(Sum("waits"), Sum("copies"))
    for source_id, reason, pool, has_nodes, waits, copies in sums:
        sizes[QueueKey(source_id, reason, pool if has_nodes and reason == Reason.CAPACITY else "")][pool] = (
            waits,
            copies,
        )
    return sizes
