"""Works out how much of the line at the gate more nodes would let through, for an autoscaler."""

from collections import Counter

from django.db.models import Count, QuerySet

from dashboard.common.viewer import Viewer
from dashboard.facts import RELIEVABLE
from dashboard.ledger.models import Source, WaitRecord
from dashboard.limits.models import GRANTED, Limit, LimitKind, Mode, Per, Stage, Ticket


def waiting_for_a_node(viewer: Viewer, source: Source) -> dict[str, int]:
    """Returns, for each pool, how many waiting tickets new nodes would let through.

    Copies that the pool's queue already counts are left out. So is work that already has its node, and work behind a
    limit on a whole pool or source, which no new node lifts.
    """
    if not source.gate.chooses_node:
        return {}
    tickets = Ticket.objects.filter(source=source)
    line = viewer.visible(tickets.filter(stage=Stage.WAITING, node=None).exclude(pool=""))
    wanted = dict(line.values_list("pool").annotate(Count("id")).order_by("pool"))
    if not wanted:
        return {}
    grants = list(tickets.filter(stage__in=GRANTED).values_list("pool", "stage").annotate(Count("id")))
    limits = Limit.objects.filter(source=source, mode=Mode.ENFORCE).exclude(per=Per.NODE)
    for limit in sorted(limits, key=lambda limit: limit.per == Per.SOURCE):
        taken: Counter[str] = Counter()
        for pool, stage, count in grants:
            if limit.kind == LimitKind.ACTIVE or stage == Stage.STARTING:
                taken[pool if limit.per == Per.POOL else ""] += count
        for pool in wanted:
            if limit.covers(None, pool):
                counted_under = pool if limit.per == Per.POOL else ""
                wanted[pool] = min(wanted[pool], max(limit.max - taken[counted_under], 0))
                taken[counted_under] += wanted[pool]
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
        Limit.objects.filter(source=source, per=Per.NODE, kind=LimitKind.ACTIVE, node="").values_list("pool", "max")
    )
