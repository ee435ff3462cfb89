"""Works out, when a wait is read, how well each node fits it and which work is in its way."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from django.db.models import Count, Min

from dashboard import facts
from dashboard.explain import fit
from dashboard.explain.fit import Machine, ObstacleKind, PlacedAllocation
from dashboard.ledger.models import AllocationRecord, NodeRecord, WaitRecord, WorkRecord
from dashboard.ledger.models.waits import Holder
from dashboard.ledger.models.work import digest_of

MOST_HOLDERS = 100


class NodeFit(NamedTuple):
    node: NodeRecord
    fits: bool  # The node could take a copy now.
    matches: bool  # The node could take a copy if it were empty.
    obstacles: list[str]


class WaitDetails(NamedTuple):
    evidence: list[facts.Evidence]
    nodes: list[NodeFit]
    more_nodes: bool
    holders: list[Holder]
    inferred: bool = False


def details_of(wait: WaitRecord, offset: int, limit: int) -> WaitDetails:
    """Takes a wait from `dashboard.waits.queries.load`. Nodes are returned a page at a time, the best fit first."""
    evidence, holders = wait.evidence, [*wait.holders, *named_holders(wait)] if wait.ended_at is None else []
    if wait.diagnosis is None:
        return WaitDetails(evidence, [], False, holders)
    need = wait.diagnosis.need
    nodes = nodes_for(wait.source_id, wait.diagnosis, offset, limit + 1)
    shown = nodes[:limit]
    machines = {node.pk: machine_of(node) for node in shown}
    works: dict[facts.WorkKey, WorkRecord] = {}
    labels: dict[tuple[int, facts.WorkKey], set[str]] = defaultdict(set)
    unfinished = AllocationRecord.objects.filter(node__in=machines, ended_at=None).exclude(key=need.replaces)
    for row in unfinished.select_related("work"):
        machines[row.node_id].add(row.key, PlacedAllocation(row.work.key, row.claim))
        works[row.work.key] = row.work
        labels[row.node_id, row.work.key].add(row.label)
    spread = spread_of(wait.source_id, need)
    fits = []
    for node in shown:
        found = fit.obstacles(need, machines[node.pk], spread)
        kind = fit.lowest(found)
        fits.append(NodeFit(node, not found, kind > ObstacleKind.STATE, [str(obstacle) for obstacle in found]))
        allocations = machines[node.pk].allocations.values()
        blocking = Counter(allocation.work for allocation in allocations if fit.in_the_way(need, allocation, kind))
        for key, count in blocking.most_common():
            holders.append(Holder(works[key], node.name, count, sorted(labels[node.pk, key] - {""})[:10]))
        evidence += node.notes if kind > ObstacleKind.STATE else []
    return WaitDetails(evidence, fits, len(nodes) > limit, holders[:MOST_HOLDERS], need.inferred)


def nodes_for(source_id: int, diagnosis: facts.Diagnosis, offset: int, limit: int) -> list[NodeRecord]:
    present = NodeRecord.objects.filter(source=source_id).exclude(state=facts.GONE)
    if diagnosis.need.node:
        return list(present.filter(key=diagnosis.need.node)[offset:])
    nearest = sorted(present.filter(key__in=diagnosis.nearest), key=lambda node: diagnosis.nearest.index(node.key))
    page = nearest[offset : offset + limit]
    start = max(offset - len(nearest), 0)
    others = present.exclude(key__in=diagnosis.nearest).order_by("name", "source")
    return page + list(others[start : start + limit - len(page)])


def machine_of(node: NodeRecord) -> Machine:
    return Machine(facts.Node(node.key, node.name, node.stated_at or 0, node.pool, node.state, node.shape))


def spread_of(source_id: int, need: facts.Need) -> fit.Spread:
    """Counts the job's copies on all nodes, not only those on this page."""
    machines: dict[int, Machine] = {}
    for distinct in need.distinct[:1]:
        copies = AllocationRecord.objects.filter(
            source=source_id, ended_at=None, work__namespace=distinct.namespace, work__job=distinct.job
        )
        for row in copies.exclude(key=need.replaces).select_related("work", "node"):
            machine = machines.get(row.node_id) or machines.setdefault(row.node_id, machine_of(row.node))
            machine.add(row.key, PlacedAllocation(row.work.key, facts.Claim()))
    return fit.spread_of(need, machines.values())


def named_holders(wait: WaitRecord) -> list[Holder]:
    keys: Sequence[facts.WorkKey] = msgspec.json.decode(wait.holders_json, type=list[facts.WorkKey])
    works = WorkRecord.objects.filter(source=wait.source_id, digest__in=[digest_of(key) for key in keys[:MOST_HOLDERS]])
    running = AllocationRecord.objects.filter(work__in=works, ended_at=None).values_list("work")
    placements = {work: (node, count) for work, node, count in running.annotate(Min("node__name"), Count("id"))}
    return [Holder(work, *placements.get(work.pk, ("", 1))) for work in works.order_by("id")]
