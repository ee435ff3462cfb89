"""Says why a valid limit may not do what its author expects. None is an error, since a node may be yet to join."""

from collections.abc import Iterable, Iterator

from dashboard.facts import GONE
from dashboard.ledger.models import NodeRecord
from dashboard.limits.held_room import places_first
from dashboard.limits.models import OPEN, Limit, LimitKind, Mode, Ticket
from dashboard.limits.shares import ObservedStart, covered_by

USE_READY = "A whywait run has started as soon as it is spawned. Give it --ready, or limit what is active."
KEEPS_ROOM_ON_NOMAD = (
    "On Nomad, held work keeps its reservation of CPU and memory, so the line of an active limit can block other work."
)
KEEPS_ROOM = (
    "Work that this limit holds is placed already, and keeps its reservation of CPU and memory while it waits. "
    "A long line can keep other work off the nodes."
)


def cautions_for(limit: Limit, others: Iterable[Limit], starts: Iterable[ObservedStart]) -> Iterator[str]:
    """`others` are the source's limits, and `starts` its latest allocations."""
    nodes = NodeRecord.objects.filter(source=limit.source_id).exclude(state=GONE)
    at_gate = Ticket.objects.filter(source=limit.source_id, stage__in=OPEN)
    if limit.node and not (named := set(nodes.filter(name=limit.node).values_list("pool", flat=True))):
        yield f"No node is named {limit.node}, so it covers nothing yet."
    elif limit.node and limit.pool and limit.pool not in named:
        yield f"Node {limit.node} is not in pool {limit.pool}, so it covers nothing."
    elif limit.pool and not (nodes.filter(pool=limit.pool).exists() or at_gate.filter(pool=limit.pool).exists()):
        yield f"No node is in pool {limit.pool}, and nothing at the gate names it, so it covers nothing yet."
    if any(other.pk != limit.pk and terms_of(other) == terms_of(limit) for other in others):
        yield "Another limit is just the same, and would still hold if this one were raised or removed."
    if limit.mode == Mode.ENFORCE and limit.kind == LimitKind.STARTING and limit.source.pushed:
        asked = [start for start in covered_by(limit, starts) if start.asked]
        if (instant := sum(start.instant for start in asked)) * 2 > len(asked):
            yield (
                f"It cannot hold work that starts at once, as {instant:,} of the last {len(asked):,} that asked did. "
                + USE_READY
            )


def reserves_room(limit: Limit) -> bool:
    """Says whether the limit keeps placed work waiting for as long as other work runs."""
    return places_first(limit.source) and (limit.kind, limit.mode) == (LimitKind.ACTIVE, Mode.ENFORCE)


def terms_of(limit: Limit) -> tuple[object, ...]:
    return limit.source_id, limit.kind, limit.per, limit.node, limit.work_filter, limit.max, limit.mode, limit.order
