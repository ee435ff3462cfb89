"""Chooses nodes for work that names only a pool. The database does the choosing, since a pool may have thousands."""

import time
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from django.db.models import Count, Exists, F, Max, Min, OuterRef, Q, QuerySet
from django.db.models.functions import Coalesce
from django.db.models.lookups import GreaterThan

from dashboard.facts import GONE, READY
from dashboard.ledger import bulk
from dashboard.ledger.models import AllocationRecord, NodeRecord, Source
from dashboard.ledger.models.nodes import LEAST_BUSY_FIRST
from dashboard.limits.caps import Cap, SlotScope
from dashboard.limits.full_scopes import full_keys
from dashboard.limits.models import DAY, GRANTED, Limit, LimitKind, Mode, Per, Stage, Ticket

SILENT_AFTER = DAY  # A node is silent once it has had no report and no new allocation for this many seconds.
GRANT_COLUMNS = {LimitKind.STARTING.value: "granted_starting", LimitKind.ACTIVE.value: "granted"}


class ReadyNodes(NamedTuple):
    number: int
    caps: set[str]  # Each entry describes a per-node cap that some of the nodes have.


def ready_nodes(source: Source, pool: str) -> QuerySet[NodeRecord]:
    return NodeRecord.objects.filter(source=source, pool=pool, state=READY)


def least_busy(nodes: QuerySet[NodeRecord], most: int) -> list[NodeRecord]:
    """Returns the least busy nodes. Those that are silent come last, since an idle node may be idle for being dead."""
    since = time.time() - SILENT_AFTER
    given_work = AllocationRecord.objects.filter(node=OuterRef("pk"), placed_at__gt=since)
    heard = Q(GreaterThan(Coalesce("heard_at", "stated_at", 0.0), since)) | Exists(given_work)
    # Each of these two reads the start of an index, whereas one order over both would sort the whole pool.
    ids = nodes.order_by(*LEAST_BUSY_FIRST).values("id")
    found: QuerySet[Any] = NodeRecord.objects.filter(Q(pk__in=ids.filter(heard)[:most]) | Q(pk__in=ids[:most]))
    found = found.defer("shape_json", "notes_json").annotate(silent=~heard)
    return list(found.order_by("silent", *LEAST_BUSY_FIRST)[:most])


def free_nodes(source: Source, pool: str, limits: Iterable[Limit]) -> QuerySet[NodeRecord]:
    """Selects the ready nodes that are below their own caps, and below `limits`, which are per node."""
    nodes = ready_nodes(source, pool)
    for kind, used in GRANT_COLUMNS.items():
        nodes = nodes.filter(Q((f"max_{kind}", None)) | Q((f"{used}__lt", F(f"max_{kind}"))))
    for limit in limits:
        below = (
            ~Q(pk__in=full_keys(limit)) if limit.selects_work else Q((f"{GRANT_COLUMNS[limit.kind]}__lt", limit.max))
        )
        nodes = nodes.filter(below | ~Q(name=limit.node) if limit.node else below)
    return nodes


def is_only_a_name(source: Source, pool: str, limits: Collection[Limit]) -> bool:
    """Says whether the pool has no nodes to choose from and no limit per node, so is only a name to count under."""
    return not (limits or NodeRecord.objects.filter(source=source, pool=pool).exclude(state=GONE).exists())


def describe_ready_nodes(source: Source, pool: str, limits: Iterable[Limit]) -> ReadyNodes:
    bounds = {f"{kind}_{bound.name}": bound(f"max_{kind}") for kind in LimitKind.values for bound in (Min, Max)}
    found = ready_nodes(source, pool).aggregate(number=Count("*"), **bounds)
    caps = [Cap(limit.kind, limit.max, limit.mode, SlotScope(Per.NODE), limit) for limit in limits]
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
