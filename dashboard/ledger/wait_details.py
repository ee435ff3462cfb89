"""Works out, when a wait is read, how well each node fits it and which work is in its way."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

import msgspec
from django.db.models import Count, Min, Q

from dashboard import facts
from dashboard.common.viewer import Viewer
from dashboard.explain import fit
from dashboard.explain.dialect import Dialect
from dashboard.explain.fit import ObstacleKind, PlacedAllocation
from dashboard.explain.room_bars import RoomBar, bars_of
from dashboard.explain.units import RESOURCES
from dashboard.ledger import node_history, priority, spreads
from dashboard.ledger.holders import HolderGroup, SizedHolder, for_reader, grouped, holder_of, size_of
from dashboard.ledger.models import AllocationRecord, DiagnosisRecord, NodeRecord, WaitRecord, WorkRecord
from dashboard.ledger.models.waits import Holder
from dashboard.ledger.models.work import digest_of
from dashboard.ledger.querysets import parts_open_during, unindexed
from dashboard.ledger.spreads import machine_of

MOST_HOLDERS = 100
MOST_NODES = 200
ABOUT_HOLDERS = (facts.Reason.CAPACITY, facts.Reason.PORT, facts.Reason.DISTINCT)


class NodeFit(NamedTuple):
    node: NodeRecord
    fits: bool  # The node could take a copy now.
    matches: bool  # The node could take a copy if it were empty.
    obstacles: list[str]
    bars: Sequence[RoomBar] = ()


class WaitDetails(NamedTuple):
    evidence: list[facts.Evidence]
    nodes: list[NodeFit]
    more_nodes: bool
    holders: list[SizedHolder]
    inferred: bool = False
    holder_groups: Sequence[HolderGroup] = ()
    at: float | None = None  # An ended wait's nodes and holders are those of this time.

    @property
    def has_bars(self) -> bool:
        return any(node.bars for node in self.nodes)


def details_of(viewer: Viewer, wait: WaitRecord, offset: int, limit: int, at: float | None = None) -> WaitDetails:
    """Takes a wait from `dashboard.waits.queries.load`. Nodes are returned a page at a time, the best fit first."""
    sees = partial(viewer.sees, wait.source_id)
    if wait.ended_at is None:
        at, diagnosis = None, wait.diagnosis
    else:
        at = at if at is not None and wait.since <= at < wait.ended_at else (wait.since + wait.ended_at) / 2
        diagnosis = past_diagnosis(wait)
    named = [*wait.holders, *named_holders(wait, at)]
    holders = [SizedHolder(holder.work, holder.node, holder.copies, holder.labels) for holder in named]
    if diagnosis is None:
        if at is not None and not holders and wait.reason == facts.Reason.CAPACITY:
            holders = holders_in_pool(viewer, wait, at)
        return with_holders(WaitDetails(wait.evidence, [], False, [], at=at), holders, "memory", sees)
    need, evidence, dialect = diagnosis.need, wait.evidence, wait.source.dialect
    if at is None:
        nodes = nodes_for(viewer, wait.source_id, diagnosis, offset, limit + 1)
    else:
        nodes = past_nodes(viewer, wait, need.node, at, offset, limit + 1)
    shown = nodes[:limit]
    machines = {node.pk: machine_of(node) for node in shown}
    rows = {row.key: row for row in placed_on(wait.source_id, machines, at) if row.key != need.replaces}
    for row in rows.values():
        machines[row.node_id].add(row.key, placed_allocation_of(row))
    spread = spread_of(wait.source_id, need, at, dialect)
    fits = []
    lacking: Counter[str] = Counter()
    for node in shown:
        machine = machines[node.pk]
        found = fit.obstacles(need, machine, spread, dialect)
        kind = fit.lowest(found)
        bars = bars_of(need, machine) if kind >= ObstacleKind.SIZE else []
        fits.append(NodeFit(node, not found, kind > ObstacleKind.STATE, [str(obstacle) for obstacle in found], bars))
        by_work: dict[facts.WorkKey, list[AllocationRecord]] = defaultdict(list)
        for key, allocation in machine.allocations.items():
            if fit.in_the_way(need, allocation, kind, machine.node.shape, dialect):
                by_work[allocation.work].append(rows[key])
        holders += [holder_of(node.name, copies) for copies in by_work.values()]
        lacking.update(str(each.subject) for each in found if kind is ObstacleKind.ROOM and each.subject in RESOURCES)
        if kind > ObstacleKind.STATE and at is None:
            evidence += [note for note in node.notes if note not in evidence]
    if wait.reason == facts.Reason.CAPACITY and need.priority is not None and at is None:
        matching = [each.node.pk for each in fits if each.matches]
        all_nodes = not offset and (len(nodes) <= limit or not fits[-1].matches)
        overtaken = priority.overtaking(wait, need.priority, matching, all_nodes=all_nodes)
        evidence = [*overtaken, priority.outranking(wait, need.priority, sees), *evidence]
    scarcest = max((dialect.scale.memory, *RESOURCES), key=lacking.__getitem__)
    return with_holders(
        WaitDetails(evidence, fits, len(nodes) > limit, [], need.inferred, at=at), holders, scarcest, sees
    )


def with_holders(
    details: WaitDetails, holders: list[SizedHolder], lacking: str, sees: Callable[[str], bool]
) -> WaitDetails:
    largest = sorted(for_reader(holders, sees), key=lambda holder: size_of(holder, lacking), reverse=True)
    return details._replace(holders=largest[:MOST_HOLDERS], holder_groups=grouped(largest, lacking)[:MOST_HOLDERS])


def past_diagnosis(wait: WaitRecord) -> facts.Diagnosis | None:
    """Returns the diagnosis if other work was in the wait's way. Only its need still says anything about the wait."""
    if wait.reason not in ABOUT_HOLDERS or not wait.diagnosis_key:
        return None
    row = DiagnosisRecord.objects.filter(source=wait.source_id, key=wait.diagnosis_key).first()
    return row.fact if row else None


def past_nodes(viewer: Viewer, wait: WaitRecord, key: str, at: float, offset: int, limit: int) -> list[NodeRecord]:
    nodes = viewer.shared(node_history.nodes_at(wait.source_id, at))
    nodes = (nodes.filter(key=key) if key else nodes).alias(elsewhere=~Q(pool=wait.pool))
    return [
        node_history.turn_back(node, at) for node in nodes.order_by("elsewhere", "name", "id")[offset : offset + limit]
    ]


def unfinished_at(at: float | None) -> Q:
    return Q(ended_at=None) if at is None else Q(Q(ended_at=None) | Q(ended_at__gt=at), placed_at__lte=at)


def placed_on(source_id: int, nodes: Collection[int], at: float | None) -> list[AllocationRecord]:
    """Returns the nodes' unfinished allocations, or those that were unfinished at a time in the past."""
    rows = AllocationRecord.objects.select_related("work")
    parts = [rows.filter(node__in=nodes, ended_at=None)]
    if at is not None:
        # The index by node would read each node's whole history.
        ended = rows.alias(on=unindexed("node")).filter(source=source_id, on__in=nodes)
        parts = [parts[0].filter(placed_at__lte=at), *parts_open_during(ended, "placed_at", at, at + 1e-6)[1:]]
    return sorted(chain(*parts), key=attrgetter("id"))


def holders_in_pool(viewer: Viewer, wait: WaitRecord, at: float) -> list[SizedHolder]:
    """Returns the work that was in the wait's pool, which is all that can be said without knowing its need."""
    nodes = viewer.shared(NodeRecord.objects.filter(source=wait.source_id))
    names = {
        pk: name
        for pk, name, pool, earlier in nodes.values_list("id", "name", "pool", "earlier_json")
        if wait.node_id in (None, pk)
        and wait.pool in ("", node_history.pool_at(node_history.setups_in(earlier), pool, at))
    }
    copies = defaultdict(list)
    for row in placed_on(wait.source_id, list(names)[:MOST_NODES], at):
        copies[row.node_id, row.work_id].append(row)
    return [holder_of(names[node], rows) for (node, _), rows in copies.items()]


def placed_allocation_of(row: AllocationRecord) -> PlacedAllocation:
    waiting = row.waiting
    stuck = (waiting.reason, waiting.verdict) if waiting and waiting.verdict is not facts.Verdict.CLEARS else None
    return PlacedAllocation(row.work.key, row.claim, False, row.work.parent, row.wanted_at, stuck)


def nodes_for(viewer: Viewer, source_id: int, diagnosis: facts.Diagnosis, offset: int, limit: int) -> list[NodeRecord]:
    present = viewer.shared(NodeRecord.objects.filter(source=source_id)).exclude(state=facts.GONE)
    if diagnosis.need.node:
        return list(present.filter(key=diagnosis.need.node)[offset:])
    nearest = sorted(present.filter(key__in=diagnosis.nearest), key=lambda node: diagnosis.nearest.index(node.key))
    page = nearest[offset : offset + limit]
    start = max(offset - len(nearest), 0)
    others = present.exclude(key__in=diagnosis.nearest).order_by("name", "source")
    return page + list(others[start : start + limit - len(page)])


def spread_of(source_id: int, need: facts.Need, at: float | None, dialect: Dialect) -> fit.Spread:
    placed = AllocationRecord.objects.filter(unfinished_at(at), source=source_id)
    present = NodeRecord.objects.filter(source=source_id).exclude(state=facts.GONE)
    return spreads.spread_of(need, placed, present if at is None else node_history.nodes_at(source_id, at), dialect)


def named_holders(wait: WaitRecord, at: float | None) -> list[Holder]:
    keys: Sequence[facts.WorkKey] = msgspec.json.decode(wait.holders_json, type=list[facts.WorkKey])
    works = WorkRecord.objects.filter(source=wait.source_id, digest__in=[digest_of(key) for key in keys[:MOST_HOLDERS]])
    running = AllocationRecord.objects.filter(unfinished_at(at), work__in=works).values_list("work")
    placements = {work: (node, count) for work, node, count in running.annotate(Min("node__name"), Count("id"))}
    return [Holder(work, *placements.get(work.pk, ("", 1))) for work in works.order_by("id")]
