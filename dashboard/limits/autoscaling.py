"""What the limits mean for an autoscaler."""

from collections import Counter

from django.db.models import Count, QuerySet

from dashboard.facts import RELIEVABLE
from dashboard.ledger.models import Source, WaitRecord
from dashboard.limits.models import GRANTED, Limit, LimitKind, Mode, Per, Stage, Ticket


def waiting_for_a_node(source: Source) -> dict[str, int]:
    """For each pool, how many in line new nodes would let through, beyond those that its queue already asks nodes for.

    Work that already has its node stays there, and no node lifts a limit on a whole pool or source.
    """
    if not source.gate.chooses_node:
        return {}
    tickets = Ticket.objects.filter(source=source)
    line = tickets.filter(stage=Stage.WAITING, node=None).exclude(pool="")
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
                share = pool if limit.per == Per.POOL else ""
                wanted[pool] = min(wanted[pool], max(limit.max - taken[share], 0))
                taken[share] += wanted[pool]
    queued = also_queued(line)
    return {pool: max(copies - queued[pool], 0) for pool, copies in wanted.items()}


def also_queued(line: QuerySet[Ticket]) -> Counter[str]:
    """A dispatcher may report a copy as waiting and ask the gate for it too. That is one copy."""
    queues = WaitRecord.objects.filter(
        work__in=line.values("work"), ended_at=None, derived=False, reason__in=RELIEVABLE
    )
    stated = {(work, pool): copies for work, pool, copies in queues.values_list("work", "pool", "count")}
    queued: Counter[str] = Counter()
    for work, pool, copies in line.values_list("work", "pool").annotate(Count("id")):
        queued[pool] += min(copies, stated.get((work, pool), 0))
    return queued


def slots_per_node(source: Source) -> list[tuple[str, int]]:
    """Each pool, or "" for all, and the most active allocations that a limit lets one of its nodes have."""
    return list(
        Limit.objects.filter(source=source, per=Per.NODE, kind=LimitKind.ACTIVE, node="").values_list("pool", "max")
    )
