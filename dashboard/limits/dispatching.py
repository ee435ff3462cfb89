"""Chooses nodes for work that names only a pool. The database does the choosing, since a pool may have thousands."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from django.db.models import Count, F, Max, Min, Q, QuerySet

from dashboard.facts import GONE, READY
from dashboard.ledger import bulk
from dashboard.ledger.models import NodeRecord, Source
from dashboard.ledger.models.nodes import LEAST_BUSY_FIRST
from dashboard.limits.caps import Cap, SlotScope
from dashboard.limits.models import GRANTED, Limit, LimitKind, Mode, Per, Stage, Ticket

GRANT_COLUMNS = {LimitKind.STARTING.value: "granted_starting", LimitKind.ACTIVE.value: "granted"}


class ReadyNodes(NamedTuple):
    number: int
    caps: set[str]  # Each entry describes a per-node cap that some of the nodes have.


def ready_nodes(source: Source, pool: str) -> QuerySet[NodeRecord]:
    return NodeRecord.objects.filter(source=source, pool=pool, state=READY)


def per_node_limits(limits: Iterable[Limit], pool: str) -> list[Limit]:
    return [limit for limit in limits if limit.per == Per.NODE and limit.pool in ("", pool)]


def least_busy(nodes: QuerySet[NodeRecord], most: int) -> list[NodeRecord]:
    return list(nodes.defer("shape_json", "notes_json").order_by(*LEAST_BUSY_FIRST)[:most])


def free_nodes(source: Source, pool: str, limits: Iterable[Limit]) -> QuerySet[NodeRecord]:
    """Selects the ready nodes that are below their own caps and the enforced `limits`."""
    nodes = ready_nodes(source, pool)
    for kind, used in GRANT_COLUMNS.items():
        nodes = nodes.filter(Q((f"max_{kind}", None)) | Q((f"{used}__lt", F(f"max_{kind}"))))
    for limit in per_node_limits(limits, pool):
        below = Q((f"{GRANT_COLUMNS[limit.kind]}__lt", limit.max))
        nodes = nodes.filter(below | ~Q(name=limit.node) if limit.node else below)
    return nodes


def is_only_a_name(source: Source, pool: str, limits: Iterable[Limit]) -> bool:
    """Says whether the pool has no nodes to choose from, and so is only a name to count work under."""
    nodes = NodeRecord.objects.filter(source=source, pool=pool).exclude(state=GONE)
    return not (per_node_limits(limits, pool) or nodes.exists())


def describe_ready_nodes(source: Source, pool: str, limits: Iterable[Limit]) -> ReadyNodes:
    bounds = {f"{kind}_{bound.name}": bound(f"max_{kind}") for kind in LimitKind.values for bound in (Min, Max)}
    found = ready_nodes(source, pool).aggregate(number=Count("*"), **bounds)
    caps = [
        Cap(limit.kind, limit.max, limit.mode, SlotScope(Per.NODE), limit) for limit in per_node_limits(limits, pool)
    ]
    own = [(name.partition("_")[0], found[name]) for name in bounds if found[name] is not None]
    caps += [Cap(kind, most, Mode.ENFORCE, SlotScope(Per.NODE)) for kind, most in own]
    return ReadyNodes(found["number"], set(map(str, caps)))


def recount_grants(node_ids: Collection[int]) -> None:
    """Brings the nodes' counts of grants up to date, in the transaction that changed their tickets."""
    for ids in bulk.batches(sorted(node_ids)):
        granted, starting, unplaced = Counter[int](), Counter[int](), Counter[int]()
        grants = Ticket.objects.filter(node__in=ids, stage__in=GRANTED)
        for node, stage, placed, count in grants.values_list("node", "stage", "placed").annotate(copies=Count("*")):
            granted[node] += count
            starting[node] += count * (stage == Stage.STARTING)
            unplaced[node] += count * (not placed)
        rows = [(granted[pk], starting[pk], unplaced[pk], pk) for pk in ids]
        bulk.update(NodeRecord, ["granted", "granted_starting", "granted_unplaced"], rows)
