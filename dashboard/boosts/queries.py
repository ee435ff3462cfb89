from dashboard.boosts.models import Boost
from dashboard.ledger.models import NodeRecord, WorkRecord

MOST_OPEN, MOST_PAST, MOST_ON_TIMELINE = 50, 10, 10


def of_node(node: NodeRecord) -> list[Boost]:
    """Those not yet ended, then the latest that have."""
    rows = Boost.objects.filter(source=node.source_id, node_key=node.key).order_by("-started_at")
    boosts = [*rows.filter(ended_at=None)[:MOST_OPEN], *rows.exclude(ended_at=None)[:MOST_PAST]]
    works = WorkRecord.objects.filter(source=node.source_id, digest__in={boost.work_digest for boost in boosts})
    by_digest = {work.digest: work for work in works}
    for boost in boosts:
        boost.work = by_digest.get(boost.work_digest)
    return boosts


def of_work(work: WorkRecord, since: float) -> list[Boost]:
    """The latest, oldest first."""
    rows = Boost.objects.filter(source=work.source_id, work_digest=work.digest, started_at__gte=since)
    return list(rows.order_by("-started_at")[:MOST_ON_TIMELINE])[::-1]


def last_end(work: WorkRecord, since: float) -> float:
    """How far a time axis must reach to hold `of_work`."""
    return max((boost.started_at + boost.length for boost in of_work(work, since)), default=since)
