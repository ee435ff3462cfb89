"""Keeps the pools and sizes that a node has had, and reads how nodes stood at a time in the past."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

import msgspec
from django.db.models import Case, Count, Exists, F, Min, OuterRef, Q, QuerySet, Subquery, TextField, Value, When
from django.db.models.functions import Coalesce

from dashboard import facts
from dashboard.explain.units import MIB, cpu_of
from dashboard.facts import GONE, READY, NodeSetup
from dashboard.ledger import bulk
from dashboard.ledger.models import AllocationRecord, NodeChange, NodeRecord

MOST_SETUPS = 100
FIRST_LISTING = 60  # Nodes that are seen within this many seconds of a source's first were there before whywait.
RESTARTED = "restarted"


class OfferedRoom(msgspec.Struct):
    """This is the part of a node's shape that says how much it can hold, which spares decoding every attribute."""

    room: facts.Room = facts.Room()
    devices: dict[str, int] = {}
    max_allocations: int = 0


def setups_in(earlier_json: str | None) -> list[NodeSetup]:
    return msgspec.json.decode(earlier_json, type=list[NodeSetup]) if earlier_json else []


def note(node: NodeRecord, fact: facts.Node) -> None:
    """Keeps what the fact is about to replace. The first pool or size that is reported also holds for earlier times."""
    if fact.history:
        node.first_seen_at, earlier = fact.history.first_seen_at, list(fact.history.earlier)
    elif node.stated_at is None:
        node.first_seen_at, earlier = fact.time, []
    else:
        old, new = msgspec.json.decode(node.shape_json, type=facts.Shape).room, fact.shape.room
        before = NodeSetup(fact.time, node.pool or fact.pool, cpu_of(old) or cpu_of(new), old.memory or new.memory)
        if before[1:] == (fact.pool, cpu_of(new), new.memory):
            return
        earlier = sorted([*setups_in(node.earlier_json), before])
    node.earlier_json = bulk.encoded(earlier[-MOST_SETUPS:]) if earlier else None


def pool_at(earlier: Sequence[NodeSetup], present: str, time: float) -> str:
    return next((setup.pool for setup in earlier if time < setup.until and setup.pool), present)


def pool_of_wait(earlier: Sequence[NodeSetup], present: str, ended_at: float | None) -> str:
    """A wait is listed under the pool that its node had when the wait ended, or has now."""
    return present if ended_at is None else pool_at(earlier, present, ended_at - 1e-6)


def pools_during(
    earlier: Sequence[NodeSetup], present: str, since: float, until: float
) -> Iterator[tuple[float, float, str]]:
    """Cuts a span of time at each move, and yields each part's start, end and pool."""
    for setup in earlier:
        if since < setup.until < until:
            yield since, setup.until, pool_at(earlier, present, since)
            since = setup.until
    yield since, until, pool_at(earlier, present, since)


def joined_after(source_id: int) -> float:
    """Returns the time after which a node's first sighting means that it joined."""
    nodes = NodeRecord.objects.filter(source=source_id, stated_at__isnull=False)
    found = nodes.aggregate(first=Min("first_seen_at"), undated=Count("id", filter=Q(first_seen_at=None)))
    return 0 if found["undated"] or found["first"] is None else float(found["first"]) + FIRST_LISTING


def state_at(time: float) -> Coalesce:
    """Returns an expression for the state that a node had. Every node begins as ready."""
    changes = NodeChange.objects.filter(node=OuterRef("pk")).exclude(state=RESTARTED)
    last = changes.filter(time__lte=time).order_by("-time", "-id").values("state")[:1]
    unchanged = Case(When(Exists(changes), then=Value(READY)), default=F("state"), output_field=TextField())
    return Coalesce(Subquery(last), unchanged)


def ready_spans(
    nodes: QuerySet[NodeRecord], since: float, until: float, joins_after: float
) -> Iterator[tuple[int, float, float, NodeSetup]]:
    """Yields each span of the window in which a node was ready: its id, start and end, and the pool and size it had.

    A node that was first seen no later than `joins_after` is taken to have been there all along.
    """
    nodes = nodes.filter(~Q(state=GONE) | Q(stated_at__gt=since))
    later = NodeChange.objects.filter(node__in=nodes, time__gt=since, time__lt=until).exclude(state=RESTARTED)
    states: defaultdict[int, list[tuple[float, str]]] = defaultdict(list)
    for pk, time, state in later.order_by("time", "id").values_list("node", "time", "state"):
        states[pk].append((time, state))
    columns = "id", "pool", "shape_json", "earlier_json", "first_seen_at", "state_then"
    rows = nodes.annotate(state_then=state_at(since)).values_list(*columns)
    for pk, pool, shape, earlier, first_seen_at, first_state in rows.iterator():
        room = msgspec.json.decode(shape, type=OfferedRoom).room
        setups = *setups_in(earlier), NodeSetup(until, pool, cpu_of(room), room.memory)
        joined = first_seen_at if first_seen_at and first_seen_at > joins_after else since
        for (start, state), (end, _) in pairwise([(since, first_state), *states[pk], (until, "")]):
            start = max(start, joined)
            for setup in setups:
                if state == READY and start < (last := min(end, setup.until)):
                    yield pk, start, last, setup._replace(pool=setup.pool or pool)
                    start = last


def nodes_at(source_id: int, time: float) -> QuerySet[NodeRecord]:
    """Selects the nodes that were listed at that time, each with its `state_then`."""
    used = AllocationRecord.objects.filter(node=OuterRef("pk"), placed_at__lte=time)
    there = Q(first_seen_at=None) | Q(first_seen_at__lte=max(time, joined_after(source_id))) | Exists(used)
    nodes: QuerySet[NodeRecord] = NodeRecord.objects.filter(there, source=source_id).annotate(state_then=state_at(time))
    return nodes.exclude(Q(state_then=GONE))


def turn_back(node: NodeRecord, time: float) -> NodeRecord:
    """Gives a node from `nodes_at` the state, pool and size that it had. It must not be saved afterwards."""
    earlier, shape = setups_in(node.earlier_json), node.shape
    node.state, node.pool = vars(node)["state_then"], pool_at(earlier, node.pool, time)
    if setup := next((setup for setup in earlier if time < setup.until and setup.memory), None):
        size = (
            {"millicores": setup.cpu, "memory_bytes": setup.memory * MIB}
            if shape.room.millicores
            else {"cpu": setup.cpu}
        )
        room = msgspec.structs.replace(shape.room, memory=setup.memory, **size)
        node.shape = msgspec.structs.replace(shape, room=room)
    return node
