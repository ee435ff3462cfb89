"""Works out how much of the line at the gate more nodes would let through, for an autoscaler."""

from collections import Counter, defaultdict

from django.db.models import Count, QuerySet

from dashboard.common.viewer import Viewer
from dashboard.facts import RELIEVABLE
from dashboard.ledger.models import Source, WaitRecord
from dashboard.limits.models import Limit, LimitKind, Per, Stage, Ticket, TicketLabels
from dashboard.limits.slot_usage import SlotUsage


def waiting_for_a_node(viewer: Viewer, source: Source) -> dict[str, int]:
    """Returns, for each pool, how many waiting tickets new nodes would let through.

    Copies that the pool's queue already counts are left out. So is work that already has its node, and work behind a
    limit that is not per node, which no new node lifts.
    """
    if not source.gate.chooses_node:
        return {}
    tickets = Ticket.objects.filter(source=source)
    line = viewer.visible(tickets.filter(stage=Stage.WAITING, node=None).exclude(pool=""))
    usage = SlotUsage(source)
    groups = line.values_list(*usage.label_columns).annotate(Count("id")).order_by("pool")
    waiting = {TicketLabels(*labels): count for *labels, count in groups}
    if not waiting:
        return {}
    usage.count({cap.scope for labels in waiting for cap in usage.caps(None, labels)})
    wanted: dict[str, int] = defaultdict(int)
    for labels, count in waiting.items():
        caps = usage.caps(None, labels)
        admitted = max(min([count, *(cap.max - usage.used[cap.scope, cap.kind] for cap in caps)]), 0)
        usage.add(usage.counted, labels, Stage.STARTING, True, admitted)
        wanted[labels.pool] += admitted
    queued = also_queued(line)
    return {pool: max(copies - queued[pool], 0) for pool, copies in wanted.items()}


def also_queued(line: QuerySet[Ticket]) -> Counter[str]:
    """Counts, by pool, the copies that a dispatcher both reports as waiting and asks the gate for."""
    queues = WaitRecord.objects.filter(
        work__in=line.values("work"), ended_at=None, derived=False, reason__in=RELIEVABLE
    )
    stated = {(work, pool): copies for work, pool, copies in queues.values_list("work", "pool", "count")}
    queued: Counter[str] = Counter()
    for work, pool, copies in line.values_list("work", "pool").annotate(Count("id")):
        queued[pool] += min(copies, stated.get((work, pool), 0))
    return queued


def slots_per_node(source: Source) -> list[tuple[str, int]]:
    """Returns the pool ("" for all) and the maximum of each limit on the active allocations per node."""
    return list(
        Limit.objects.filter(
            source=source, per=Per.NODE, kind=LimitKind.ACTIVE, node="", namespace="", job=""
        ).values_list("pool", "max")
    )
