"""Works out, pool by pool, how much waiting work more nodes would let run."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from fractions import Fraction
from math import ceil
from typing import NamedTuple

import msgspec
from django.db.models import Max, OuterRef, Subquery

from dashboard.common.viewer import Viewer
from dashboard.explain.dialect import Dialect
from dashboard.explain.fit import copies_held
from dashboard.facts import RELIEVABLE, Room
from dashboard.ledger.models import DiagnosisRecord, NodeRecord, Source
from dashboard.ledger.querysets import unindexed, waiting_copies
from dashboard.limits import autoscaling
from dashboard.limits.held_room import DiagnosedNeed, HeldRoom

NO_ROOM = Room()


class Demand(NamedTuple):
    source: str
    pool: str
    waiting: int = 0
    cpu: int = 0
    memory: int = 0
    nodes_wanted: int | None = 0
    millicores: int = 0


class NeededRoom(msgspec.Struct, frozen=True, gc=False):
    room: Room = NO_ROOM


class DiagnosedRoom(msgspec.Struct, gc=False):
    """Holds the part of a diagnosis that demand reads. There may be thousands, so the rest is not decoded."""

    need: NeededRoom
    relievable: bool = False
    copies_per_node: int | None = None


class DemandPart(NamedTuple):
    """A part is some copies in one pool that all ask for the same."""

    copies: int
    room: Room = NO_ROOM
    per_node: int | None = None  # A new node would hold this many, if the diagnosis says.
    diagnosis_json: str = ""


def demand_of(viewer: Viewer, source: Source) -> list[Demand]:
    """Returns a row for each pool that has demand."""
    if not viewer.sees_source(source.pk):
        return []
    pools = _queued(viewer, source)
    for pool, copies in autoscaling.waiting_for_a_node(viewer, source).items():
        if copies > 0:
            pools[pool].append(DemandPart(copies))
    slots = autoscaling.slots_per_node(source)
    nodes = _newest_nodes(source, [pool for pool, parts in pools.items() if not all(part.per_node for part in parts)])
    return [
        _total(source, pool, parts, nodes.get(pool), [most for where, most in slots if where in ("", pool)])
        for pool, parts in sorted(pools.items())
    ]


def _queued(viewer: Viewer, source: Source) -> defaultdict[str, list[DemandPart]]:
    diagnoses = DiagnosisRecord.objects.filter(source=source, key=OuterRef("diagnosis_key"))
    tallies = waiting_copies(viewer, source, "pool", "reason", "diagnosis_key").filter(total__gt=0)
    tallies = tallies.annotate(fact=Subquery(diagnoses.values("fact_json")))
    decode = msgspec.json.Decoder(DiagnosedRoom).decode
    pools = defaultdict(list)
    despite_held_room = HeldRoom(source).wanting_nodes(viewer)
    columns = "pool", "reason", "diagnosis_key", "total", "fact"
    for pool, reason, key, copies, fact in tallies.order_by("pool", "diagnosis_key").values_list(*columns):
        if fact is None:
            if reason in RELIEVABLE:
                pools[pool].append(DemandPart(copies))
        elif (diagnosis := decode(fact)).relievable and (wanted := despite_held_room.get((pool, reason, key), copies)):
            pools[pool].append(DemandPart(wanted, diagnosis.need.room, diagnosis.copies_per_node, fact))
    return pools


def _newest_nodes(source: Source, pools: Collection[str]) -> dict[str, NodeRecord]:
    """Returns the node that each pool's new nodes should resemble. A removed node will do, so an empty pool has one."""
    # Only a described node has a pool, so the index on pools is enough to find these.
    ids = NodeRecord.objects.filter(source=source, pool__in=set(pools) - {""}).values("pool").annotate(last=Max("id"))
    nodes = {node.pool: node for node in NodeRecord.objects.filter(pk__in=ids.values("last"))}
    # Without the source's index, SQLite reads back from the last id rather than sorting the source's nodes.
    described = NodeRecord.objects.alias(origin=unindexed("source")).filter(origin=source.pk).exclude(stated_at=None)
    if "" in pools and (newest := described.order_by("-id").first()):
        nodes[""] = newest
    return nodes


def _copies_per_node(part: DemandPart, node: NodeRecord | None, slots: Sequence[int], dialect: Dialect) -> int | None:
    if part.room != NO_ROOM:
        return (
            copies_held(msgspec.json.decode(part.diagnosis_json, type=DiagnosedNeed).need, node.shape, dialect)
            if node
            else None
        )
    return min((bound for bound in (node.max_active if node else None, *slots) if bound is not None), default=None)


def _total(
    source: Source, pool: str, parts: Sequence[DemandPart], node: NodeRecord | None, slots: Sequence[int]
) -> Demand:
    # Fractions are slow to add, so copies that share a denominator are added first. Zero stands for an unknown one.
    by_size: Counter[int] = Counter()
    cpu = memory = millicores = 0
    for part in parts:
        by_size[part.per_node or _copies_per_node(part, node, slots, source.dialect) or 0] += part.copies
        cpu += part.copies * part.room.cpu
        memory += part.copies * part.room.memory
        millicores += part.copies * part.room.millicores
    nodes_wanted = None if 0 in by_size else ceil(sum(Fraction(copies, size) for size, copies in by_size.items()))
    return Demand(source.name, pool, by_size.total(), cpu, memory, nodes_wanted, millicores)
