"""The list of nodes, and the page of one."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from django.db.models import Case, Q, When
from django.shortcuts import get_object_or_404

from dashboard.facts import GONE, Claim, Room
from dashboard.ledger.models import AllocationRecord, NodeRecord, Phase
from dashboard.ledger.search import MOST_WORDS
from dashboard.web.formats import percent
from dashboard.web.pages import Context, PageRequest, live_page, paged


class Meter(NamedTuple):
    label: str
    amounts: str
    percent: str


def meter(label: str, unit: str, used: int, total: int) -> Meter:
    """The figures are formatted here because a page has a hundred meters, and a template takes far longer over each."""
    return Meter(label, f"{used:,} of {total:,} {unit}", percent(used, total))


class NodeSize(msgspec.Struct):
    """This is the part of a node's shape that a meter needs, which spares decoding every attribute."""

    room: Room = Room()


def meters(nodes: Sequence[NodeRecord]) -> dict[int, list[Meter]]:
    """Reserved against capacity, for the nodes whose scheduler tells their size."""
    rooms = {node.pk: msgspec.json.decode(node.shape_json, type=NodeSize).room for node in nodes}
    sized = {pk: room for pk, room in rooms.items() if room.memory}
    used = {pk: [0, 0, 0] for pk in sized}
    for pk, claim in AllocationRecord.objects.filter(node__in=sized, ended_at=None).values_list("node", "claim_json"):
        room = msgspec.json.decode(claim, type=Claim).room
        used[pk] = [used[pk][0] + room.cpu, used[pk][1] + room.memory, used[pk][2] + room.disk]
    return {
        pk: [
            meter("CPU", "MHz", used[pk][0], total.cpu),
            meter("Memory", "MB", used[pk][1], total.memory),
            meter("Disk", "MB", used[pk][2], total.disk),
        ]
        for pk, total in sized.items()
    }


@live_page("nodes", "ledger", "limits")
def nodes(visit: PageRequest) -> Context:
    rows = NodeRecord.objects.exclude(state=GONE).select_related("source")
    if visit.text("source"):
        rows = rows.filter(source__in=visit.chosen_sources)
    if visit.text("pool"):
        rows = rows.filter(pool=visit.text("pool"))
    for word in visit.text("q").split()[:MOST_WORDS]:
        rows = rows.filter(Q(name__icontains=word) | Q(pool__icontains=word) | Q(state__iexact=word))
    found = paged(rows.order_by("-starting", "-held", "name", "id"), visit)
    by_node = meters(found.rows)
    links = {pool: pool_link(visit, pool) for pool in {node.pool for node in found.rows}}
    return {"nodes": found, "rows": [(node, links[node.pool], by_node.get(node.pk, [])[:2]) for node in found.rows]}


def pool_link(visit: PageRequest, pool: str) -> str:
    query = visit.query.copy()
    query["pool"] = pool
    query.pop("page", None)
    return f"?{query.urlencode()}"


@live_page("node", "ledger", "limits", "boosts")
def node(visit: PageRequest, pk: int) -> Context:
    node = get_object_or_404(NodeRecord.objects.select_related("source"), pk=pk)
    stuck_first = Case(When(phase=Phase.HELD, then=0), When(phase=Phase.STARTING, then=1), default=2)
    allocations = node.allocations.filter(ended_at=None).select_related("work").order_by(stuck_first, "placed_at", "id")
    return {
        "node": node,
        "meters": meters([node]).get(node.pk, []),
        "allocations": paged(allocations, visit),
        "changes": node.changes.order_by("-time")[:10],
        "attributes": sorted(node.shape.attributes.items()),
    }
