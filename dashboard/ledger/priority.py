"""Counts, when a wait for room is read, the waiting work that outranks it and the later work that was placed first.

These figures change with every placement, so they are never stored.
"""

from collections.abc import Callable, Collection

from django.db.models import Sum

from dashboard.explain.others import ANOTHER_TEAM
from dashboard.facts import Evidence, Reason
from dashboard.ledger.models import AllocationRecord, WaitRecord
from dashboard.wording import counted, listed

MOST_OVERTAKES = 1000


def outranking(wait: WaitRecord, priority: int, sees: Callable[[str], bool]) -> Evidence:
    """Counts only the copies that the reader may see. Of other teams' work, it says only that there is some."""
    rivals = WaitRecord.objects.filter(source=wait.source_id, reason=Reason.CAPACITY, ended_at=None, pool=wait.pool)
    sums = dict(rivals.filter(work__priority__gt=priority).values_list("namespace").annotate(Sum("count")))
    copies = sum(count for namespace, count in sums.items() if sees(namespace))
    parts = [counted(copies, "waiting copy", "waiting copies")] if copies else []
    parts += [] if all(map(sees, sums)) else [ANOTHER_TEAM]
    ahead, verb = listed(parts) or "no waiting work", "outrank" if copies > 1 or len(parts) > 1 else "outranks"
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
