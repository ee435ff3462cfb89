"""Keeps the totals of open waits and of each node's allocations, by comparing a batch's rows before and after."""

from collections import Counter
from collections.abc import Iterable

from dashboard.ledger import bulk
from dashboard.ledger.models import AllocationRecord, NodeRecord, Phase, Source, Tally, WaitRecord

Group = tuple[str, str, str, str]  # A group is a pool, a reason, a verdict and a diagnosis key.
Sums = tuple[Counter[Group], Counter[Group]]  # The first counts waits and the second copies.
PHASES = [Phase.STARTING.value, Phase.HELD.value, Phase.RUNNING.value]


def group_of(row: WaitRecord | Tally) -> Group:
    return row.pool, row.reason, row.verdict, row.diagnosis_key


def of_waits(rows: Iterable[WaitRecord]) -> Sums:
    waits: Counter[Group] = Counter()
    copies: Counter[Group] = Counter()
    for wait in rows:
        if wait.ended_at is None:
            waits[group_of(wait)] += 1
            copies[group_of(wait)] += wait.count
    return waits, copies


def adjust_waits(source: Source, before: Sums, after: Sums) -> None:
    deltas = {
        group: delta
        for group in before[0].keys() | after[0].keys()
        if any(delta := (after[0][group] - before[0][group], after[1][group] - before[1][group]))
    }
    if not deltas:
        return
    table = bulk.Table(Tally, fixed=("source_id", "pool", "reason", "verdict", "diagnosis_key"))
    rows = Tally.objects.filter(source=source, diagnosis_key__in={group[3] for group in deltas})
    stored = {group_of(row): row for row in table.track(rows)}
    for group, (waits, copies) in deltas.items():
        pool, reason, verdict, key = group
        row = stored.get(group) or table.add(
            Tally(source_id=source.pk, pool=pool, reason=reason, verdict=verdict, diagnosis_key=key)
        )
        row.waits += waits
        row.copies += copies
    table.drop([row for row in table.rows() if not row.waits])
    table.save()


def of_allocations(rows: Iterable[AllocationRecord]) -> Counter[tuple[int, str]]:
    return Counter((row.node_id, row.phase) for row in rows if row.ended_at is None)


def adjust_nodes(before: Counter[tuple[int, str]], after: Counter[tuple[int, str]]) -> None:
    nodes = sorted({node for node, _ in before.keys() | after.keys()})
    deltas = [(*(after[node, phase] - before[node, phase] for phase in PHASES), node) for node in nodes]
    bulk.update(NodeRecord, PHASES, [delta for delta in deltas if any(delta[:-1])], add=True)
