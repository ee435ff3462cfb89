"""Turns a census, which lists all that is open in a source, into facts that close everything else."""

from collections.abc import Iterator

from dashboard import facts
from dashboard.facts import GONE, Fact, Outcome, WorkKey
from dashboard.ledger.bulk import batches
from dashboard.ledger.models import AllocationRecord, NodeRecord, WaitRecord, WorkRecord


def absences(source_id: int, census: facts.Census) -> Iterator[Fact]:
    time = census.time
    unfinished = AllocationRecord.objects.filter(source=source_id, ended_at=None)
    for ids in batches([pk for pk, key in unfinished.values_list("id", "key") if key not in census.allocations]):
        for row in AllocationRecord.objects.filter(pk__in=ids).select_related("work", "node"):
            yield facts.Allocation(
                row.work.key,
                row.key,
                row.node.key,
                time,
                row.placed_at,
                ended_at=time,
                outcome=Outcome.GONE,
                label=row.label,
                claim=row.claim,
            )
    queued = WaitRecord.objects.filter(source=source_id, ended_at=None, derived=False)
    rows = queued.order_by("counted_at").values_list("work__namespace", "work__job", "work__name", "counted_at")
    last_counted = {WorkKey(namespace, job, name): counted_at for namespace, job, name, counted_at in rows}
    stops: dict[tuple[str, str], list[float]] = {}
    for namespace, job, stopped_at in census.stops:
        stops.setdefault((namespace, job), []).append(stopped_at)
    for key in sorted(last_counted.keys() - census.queues):
        yield facts.Queue(key, min([time, *(at for at in stops.get(key[:2], ()) if at >= last_counted[key])]))
    if census.works is not None:
        for work in WorkRecord.objects.filter(source=source_id, ended_at=None, reference__gt=""):
            if work.key not in census.works:
                yield facts.Work(work.key, time, work.parent, work.reference, ended=True)
    listed = NodeRecord.objects.filter(source=source_id).exclude(state=GONE)
    for ids in batches([pk for pk, key in listed.values_list("id", "key") if key not in census.nodes]):
        for node in NodeRecord.objects.filter(pk__in=ids):
            yield facts.Node(node.key, node.name, time, node.pool, GONE, node.shape)
