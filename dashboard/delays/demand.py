"""What more nodes would relieve, pool by pool."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import starmap
from math import ceil
from typing import NamedTuple

import msgspec
from django.db.models import F, Max

from dashboard.explain.fit import copies_held
from dashboard.facts import RELIEVABLE, Need, Room
from dashboard.ledger.models import DiagnosisRecord, NodeRecord, Source, Tally

Slots = Sequence[tuple[str, int]]


class Demand(NamedTuple):
    source: str
    pool: str
    waiting: int = 0
    cpu: int = 0
    memory: int = 0
    nodes_wanted: int | None = 0


class DemandPart(NamedTuple):
    pool: str
    copies: int
    need: Need | None = None
    per_node: int | None = None


class DiagnosedNeed(msgspec.Struct, gc=False):
    """This is the part of a diagnosis that demand reads. There may be thousands, and their words are most of each."""

    need: Need
    relievable: bool = False
    copies_per_node: int | None = None


def queued(source: Source) -> Iterator[DemandPart]:
    tallies = Tally.objects.filter(source=source)
    diagnoses = DiagnosisRecord.objects.filter(source=source, key__in=tallies.values("diagnosis_key"))
    decode = msgspec.json.Decoder(DiagnosedNeed).decode
    known = {key: decode(fact) for key, fact in diagnoses.values_list("key", "fact_json")}
    for pool, reason, key, copies in tallies.values_list("pool", "reason", "diagnosis_key", "copies"):
        if key in known:
            if known[key].relievable:
                yield DemandPart(pool, copies, known[key].need, known[key].copies_per_node)
        elif reason in RELIEVABLE:
            yield DemandPart(pool, copies)


def newest_nodes(source: Source, pools: Collection[str]) -> dict[str, NodeRecord]:
    """What a new node of each pool would be like. One that has gone will do, so an emptied pool is sized too."""
    # Only a described node has a pool, so the index on pools is enough to find these.
    ids = NodeRecord.objects.filter(source=source, pool__in=set(pools) - {""}).values("pool").annotate(last=Max("id"))
    nodes = {node.pool: node for node in NodeRecord.objects.filter(pk__in=ids.values("last"))}
    # The sum keeps SQLite reading back from the last id, rather than sorting the source's nodes.
    described = NodeRecord.objects.alias(of=F("source") + 0).filter(of=source.pk).exclude(stated_at=None)
    if "" in pools and (newest := described.order_by("-id").first()):
        nodes[""] = newest
    return nodes


def size_for(part: DemandPart, node: NodeRecord | None, slots: Slots) -> int | None:
    if part.need and part.need.room != Room():
        return copies_held(part.need, node.shape) if node else None
    bounds = [node.max_active if node else None, *(most for pool, most in slots if pool in ("", part.pool))]
    return min((bound for bound in bounds if bound is not None), default=None)


def demand_of(source: Source, gated: Mapping[str, int], slots: Slots) -> list[Demand]:
    """Only pools that have some. `gated` and `slots` come from `limits.relief`."""
    parts = [part for part in (*queued(source), *starmap(DemandPart, gated.items())) if part.copies > 0]
    nodes = newest_nodes(source, {part.pool for part in parts if not part.per_node})
    pools = defaultdict(list)
    for part in parts:
        pools[part.pool].append(part._replace(per_node=part.per_node or size_for(part, nodes.get(part.pool), slots)))
    return [summed(source, pool, sized) for pool, sized in sorted(pools.items())]


def summed(source: Source, pool: str, parts: Sequence[DemandPart]) -> Demand:
    shares = [Fraction(part.copies, part.per_node) for part in parts if part.per_node]
    return Demand(
        source.name,
        pool,
        waiting=sum(part.copies for part in parts),
        cpu=sum(part.copies * part.need.room.cpu for part in parts if part.need),
        memory=sum(part.copies * part.need.room.memory for part in parts if part.need),
        nodes_wanted=ceil(sum(shares)) if len(shares) == len(parts) else None,
    )
