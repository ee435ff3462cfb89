"""Reads how long a source's recent runs took, for a connector that has just connected and remembers none."""

from dashboard.facts import Outcome, WorkKey
from dashboard.ledger.models import AllocationRecord

LATEST = 20_000


def recent_successes(source_id: int) -> list[tuple[WorkKey, float]]:
    """Returns the seconds of each success, oldest first. A dispatch or launch is named by its parent."""
    ended = AllocationRecord.objects.filter(source=source_id, ended_at__isnull=False).order_by("-ended_at")
    names = "work__namespace", "work__parent", "work__job", "work__name"
    # The outcome is filtered in Python. In SQL, a source with few successes would have its whole history read.
    rows = list(ended.values_list(*names, "outcome", "started_at", "ended_at")[:LATEST])
    return [
        (WorkKey(namespace, parent or job, name), ended_at - started_at)
        for namespace, parent, job, name, outcome, started_at, ended_at in reversed(rows)
        if outcome == Outcome.SUCCEEDED and started_at is not None and ended_at is not None
    ]
