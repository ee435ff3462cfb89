"""Counts, when a wait for room is read, the waiting work that outranks it and the later work that was placed first.

These figures change with every placement, so they are never stored.
"""

from collections.abc import Collection

from django.db.models import Sum

from dashboard.facts import Evidence, Reason
from dashboard.ledger.models import AllocationRecord, WaitRecord
from dashboard.wording import counted

MOST_OVERTAKES = 1000


def outranking(wait: WaitRecord, priority: int) -> Evidence:
    rivals = WaitRecord.objects.filter(source=wait.source_id, reason=Reason.CAPACITY, ended_at=None, pool=wait.pool)
    copies = rivals.filter(work__priority__gt=priority).aggregate(copies=Sum("count"))["copies"]
    ahead = counted(copies, "waiting copy", "waiting copies") if copies else "no waiting work"
    verb = "outrank" if (copies or 0) > 1 else "outranks"
    return Evidence("known", f"Its priority is {priority}, and {ahead} in its pool {verb} it.")


def overtaking(wait: WaitRecord, priority: int, nodes: Collection[int], *, all_nodes: bool) -> list[Evidence]:
    """Counts placements on `nodes`, which could hold the work, of copies that were asked for after it was."""
    later = AllocationRecord.objects.filter(node__in=nodes, placed_at__gt=wait.since, wanted_at__gt=wait.since)
    priorities = list(later.exclude(work=wait.work_id).values_list("work__priority", flat=True)[:MOST_OVERTAKES])
    if not priorities:
        return []
    lower = sum(other < priority for other in priorities if other is not None)
    times = ("at least " if len(priorities) == MOST_OVERTAKES or not all_nodes else "") + counted(
        len(priorities), "time"
    )
    if lower == len(priorities):
        return [Evidence("known", f"Later work of lower priority has overtaken it {times}.")]
    share = f", {lower:,} of them with a lower priority" if lower else ""
    return [Evidence("known", f"Later work has overtaken it {times}{share}.")]
