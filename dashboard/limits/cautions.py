"""Says why a valid limit may not do what its author expects. None is an error, since a node may be yet to join."""

from collections.abc import Iterable, Iterator
from typing import Any

from django.db.models import Q, QuerySet

from dashboard.common import patterns
from dashboard.facts import GONE
from dashboard.ledger.models import NodeRecord, WorkRecord
from dashboard.ledger.querysets import of_job, unindexed
from dashboard.limits.held_room import places_first
from dashboard.limits.models import GRANTED, OPEN, Limit, LimitKind, Mode, Order, Per, Ticket
from dashboard.limits.shares import ObservedStart, covered_by

RECENT_WORKS = 5000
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
    if (limit.namespace or limit.job) and not matches_work(limit):
        yield f"It covers nothing yet: whywait has seen no recent work{limit.describe_work(with_patterns=True)}."
    nodeless = at_gate.filter(limit.work_filter.condition(), stage__in=GRANTED, node=None)
    if (limit.per, limit.mode, limit.node) == (Per.NODE, Mode.ENFORCE, "") and nodeless.exists():
        yield "It cannot hold work that names no node, as some that has a slot did. Limit it per pool or source."
    # Work that waits for any node is compared across its pool, however few slots each node has.
    pooled = limit.per == Per.NODE and limit.source.gate.chooses_node
    if limit.order == Order.FAIR and not (limit.compares_namespaces or pooled):
        yield "Fair needs two or more slots that namespaces share, so this line goes by priority and then by age."
    if any(other.pk != limit.pk and terms_of(other) == terms_of(limit) for other in others):
        yield "Another limit is just the same, and would still hold if this one were raised or removed."
    if limit.mode == Mode.ENFORCE and limit.kind == LimitKind.STARTING and limit.source.pushed:
        asked = [start for start in covered_by(limit, starts) if start.asked]
        if (instant := sum(start.instant for start in asked)) * 2 > len(asked):
            yield (
                f"It cannot hold work that starts at once, as {instant:,} of the last {len(asked):,} that asked did. "
                + USE_READY
            )


def matches_work(limit: Limit) -> bool:
    """Says whether any work has the limit's namespace and job. Only an exact job has an index to look far back in."""
    found: QuerySet[Any]
    if limit.job and "*" not in limit.job:
        found = WorkRecord.objects.alias(origin=unindexed("source")).filter(of_job(limit.job), origin=limit.source_id)
    else:
        latest = WorkRecord.objects.filter(source=limit.source_id).order_by("-seen_at")
        found = WorkRecord.objects.filter(pk__in=latest.values("pk")[:RECENT_WORKS])
    if limit.job:
        found = found.filter(patterns.matching("parent", limit.job) | Q(patterns.matching("job", limit.job), parent=""))
    return found.filter(patterns.matching("namespace", limit.namespace or "*")).exists()


def reserves_room(limit: Limit) -> bool:
    """Says whether the limit keeps placed work waiting for as long as other work runs."""
    return places_first(limit.source) and (limit.kind, limit.mode) == (LimitKind.ACTIVE, Mode.ENFORCE)


def terms_of(limit: Limit) -> tuple[object, ...]:
    return limit.source_id, limit.kind, limit.per, limit.node, limit.work_filter, limit.max, limit.mode, limit.order
