"""Reads nodes, and what is placed on them."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from django.db.models import Case, Count, Min, Q, QuerySet, When
from django.shortcuts import get_object_or_404

from dashboard.client.nomad_versions import TOO_OLD
from dashboard.common.paging import Cursor, CursorPage, NumberedPage, numbered_page
from dashboard.common.text_search import contains
from dashboard.common.viewer import Viewer
from dashboard.explain.units import total_room
from dashboard.facts import GONE, Claim, Evidence, Room
from dashboard.ledger.models import AllocationRecord, NodeChange, NodeRecord, Phase, Source
from dashboard.ledger.querysets import Filters, filtered
from dashboard.ledger.search import MOST_WORDS

MOST_CHANGES = 10


class Reservation(NamedTuple):
    reserved: Room
    capacity: Room


class NodeSize(msgspec.Struct):
    """This is the only part of a node's shape that a reservation needs, which spares decoding every attribute."""

    room: Room = Room()


class OutdatedNodes(NamedTuple):
    """Counts a source's nodes that run one version of Nomad which is too old for the gate."""

    source: str
    note: str
    nodes: int
    example_id: int


def _nodes(viewer: Viewer) -> QuerySet[NodeRecord]:
    return viewer.shared(NodeRecord.objects.select_related("source"))


def list_nodes(viewer: Viewer, filters: Filters, cursor: Cursor) -> CursorPage[NodeRecord]:
    return cursor.page(filtered(_nodes(viewer).exclude(state=GONE), filters))


def outdated_nodes(viewer: Viewer, sources: Sequence[Source]) -> list[OutdatedNodes]:
    on_nomad = [source for source in sources if source.connector.identify]
    nodes = _nodes(viewer).filter(source__in=on_nomad, notes_json__contains=TOO_OLD).exclude(state=GONE)
    groups = nodes.values_list("source__name", "notes_json").annotate(Count("id"), Min("id"))
    return [
        OutdatedNodes(source, note.text, count, example)
        for source, notes, count, example in groups.order_by("source__name", "notes_json")
        for note in msgspec.json.decode(notes, type=list[Evidence])
    ]


def get_node(viewer: Viewer, pk: int) -> NodeRecord:
    """Returns a node even if its scheduler no longer lists it."""
    return get_object_or_404(_nodes(viewer), pk=pk)


def get_listed_node(viewer: Viewer, pk: int) -> NodeRecord:
    return get_object_or_404(_nodes(viewer).exclude(state=GONE), pk=pk)


def busiest_nodes(
    viewer: Viewer, sources: Sequence[Source] | None, pool: str, search: str, page: int
) -> NumberedPage[NodeRecord]:
    """Returns nodes, with the most starting first. If `sources` is None, the nodes of every source are included."""
    rows = _nodes(viewer).exclude(state=GONE)
    if sources is not None:
        rows = rows.filter(source__in=sources)
    if pool:
        rows = rows.filter(pool=pool)
    for word in search.split()[:MOST_WORDS]:
        rows = rows.filter(contains(("name", "pool"), word) | Q(state__iexact=word))
    return numbered_page(rows.order_by("-starting", "-held", "name", "id"), page)


def pool_names(viewer: Viewer, limit: int) -> list[str]:
    return list(_nodes(viewer).exclude(pool="").order_by("pool").values_list("pool", flat=True).distinct()[:limit])


def reservations(viewer: Viewer, nodes: Sequence[NodeRecord]) -> dict[int, Reservation]:
    """Returns how much of each node is reserved, by its id. A node whose scheduler gives no size is left out."""
    rooms = {node.pk: msgspec.json.decode(node.shape_json, type=NodeSize).room for node in nodes}
    sized = {pk: room for pk, room in rooms.items() if room.memory}
    used: dict[int, list[Room]] = {pk: [] for pk in sized}
    unfinished = viewer.shared(AllocationRecord.objects.filter(node__in=sized, ended_at=None))
    for pk, claim in unfinished.values_list("node", "claim_json"):
        used[pk].append(msgspec.json.decode(claim, type=Claim).room)
    return {pk: Reservation(total_room(used[pk]), capacity) for pk, capacity in sized.items()}


def allocations_on(viewer: Viewer, node: NodeRecord, page: int) -> NumberedPage[AllocationRecord]:
    """Returns the node's unfinished allocations, with those that are held or starting first."""
    stuck_first = Case(When(phase=Phase.HELD, then=0), When(phase=Phase.STARTING, then=1), default=2)
    rows = viewer.visible(node.allocations.filter(ended_at=None)).select_related("work")
    return numbered_page(rows.order_by(stuck_first, "placed_at", "id"), page)


def other_teams_on(viewer: Viewer, node: NodeRecord) -> Room | None:
    """Returns how much of the node is held by work that the viewer may not see, or None if there is no such work."""
    if not viewer.restricted:
        return None
    unfinished = viewer.shared(node.allocations.filter(ended_at=None))
    others = unfinished.exclude(pk__in=viewer.visible(unfinished).values("pk")).values_list("claim_json", flat=True)
    rooms = [msgspec.json.decode(claim, type=Claim).room for claim in others]
    return total_room(rooms) if rooms else None


def state_changes(
    viewer: Viewer, node: NodeRecord, since: float = 0, limit: int = MOST_CHANGES, until: float | None = None
) -> list[NodeChange]:
    """Returns the node's latest changes of state, newest first."""
    changes = viewer.shared(node.changes.all(), "node__source")
    changes = changes if until is None else changes.filter(time__lte=until)
    return list((changes.filter(time__gte=since) if since else changes).order_by("-time")[:limit])
