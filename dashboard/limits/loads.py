"""Measures the use of each limit. An enforced limit counts grants, and a watched one all that the scheduler runs."""

from collections.abc import Collection
from typing import Any, NamedTuple

from django.db.models import Count, Exists, F, OuterRef, Q, QuerySet, Sum

from dashboard.common.viewer import READER, Viewer
from dashboard.facts import GONE
from dashboard.ledger.models import AllocationRecord, NodeRecord, Source
from dashboard.ledger.models.work import Phase
from dashboard.limits.caps import SCOPE_COLUMNS, Cap
from dashboard.limits.models import FAMILY, HOLDING, OPEN, Limit, LimitKind, Mode, Per, Stage, Ticket, TicketEnding

MOST_GAUGES = 6
RUN_BY_SCHEDULER: dict[str, Any] = {
    LimitKind.STARTING.value: F("starting"),
    LimitKind.ACTIVE.value: F("starting") + F("held") + F("running"),
}
Slotless = dict[str, list[int]]  # For each kind of limit, these tickets' work would count if it had a slot.


class Gauge(NamedTuple):
    label: str
    used: int
    max: int
    waiting: int = 0
    node: int | None = None
    slotless: int = 0  # This many more run without a slot.


class AdvertisedCaps(NamedTuple):
    source: Source
    kind: str
    mode: str
    nodes: int
    gauges: list[Gauge]


def still_running() -> Q:
    """Selects the tickets that were bypassed or freed, and whose allocation has not ended."""
    return Q(ending__in=(TicketEnding.BYPASSED, TicketEnding.FREED)) & Q(Exists(own_allocation().filter(ended_at=None)))


def own_allocation() -> QuerySet[AllocationRecord]:
    return AllocationRecord.objects.filter(source=OuterRef("source"), key=OuterRef("allocation"))


def slotless_in(source_ids: Collection[int]) -> Slotless:
    later = Ticket.objects.filter(allocation=OuterRef("allocation"), work=OuterRef("work"), pk__gt=OuterRef("pk"))
    rows = Ticket.objects.filter(still_running(), ~Exists(later))
    rows = rows.annotate(starts=Exists(own_allocation().filter(phase=Phase.STARTING)))
    # The source is filtered in Python. In SQL, that would make SQLite scan an index of all the source's tickets.
    found = {pk: starts for pk, source, starts in rows.values_list("id", "source", "starts") if source in source_ids}
    return {LimitKind.ACTIVE.value: list(found), LimitKind.STARTING.value: [pk for pk in found if found[pk]]}


def counted_tickets(source_id: int, slotless: list[int]) -> QuerySet[Ticket]:
    return Ticket.objects.filter(Q(source=source_id, stage__in=OPEN) | Q(pk__in=slotless, source=source_id))


def ticket_sums(kind: str) -> dict[str, Any]:
    stages = {"waiting": [Stage.WAITING], "used": HOLDING[kind], "slotless": [Stage.CLOSED]}
    return {name: Count("id", filter=Q(stage__in=stage)) for name, stage in stages.items()}


def watched_allocations(limit: Limit) -> QuerySet[Any]:
    """Selects what a watched limit counts, with the same labels as a ticket has."""
    rows = AllocationRecord.objects.filter(source=limit.source_id, ended_at=None)
    rows = rows.filter(phase=Phase.STARTING) if limit.kind == LimitKind.STARTING else rows
    return rows.annotate(pool=F("node__pool"), namespace=F("work__namespace"), job=FAMILY).filter(limit.condition())


def gauges_of(viewer: Viewer, limit: Limit, slotless: Slotless) -> list[Gauge]:
    """Returns gauges for the limit's busiest scopes. A team gets none for another team's namespace, job or pool."""
    rows: QuerySet[Any]
    if limit.mode == Mode.ENFORCE:
        rows = counted_tickets(limit.source_id, slotless[limit.kind]).filter(limit.condition())
        sums = ticket_sums(limit.kind)
    elif limit.selects_work:
        rows, sums = watched_allocations(limit), {"used": Count("id")}
    else:
        rows = NodeRecord.objects.filter(limit.work_filter.condition(), source=limit.source_id).exclude(state=GONE)
        if limit.per == Per.NODE:
            rows = viewer.shared(rows)
            return node_gauges(rows.filter(name=limit.node) if limit.node else rows, limit.kind, limit.max)
        sums = {"used": Sum(RUN_BY_SCHEDULER[limit.kind], default=0)}
    if limit.per == Per.SOURCE:
        return [Gauge(limit.source.name, max=limit.max, **rows.aggregate(**sums))]
    columns = SCOPE_COLUMNS[limit.per]
    rows = viewer.visible(rows) if "namespace" in columns else viewer.shared(rows)
    if limit.per == Per.NODE:
        columns = ("node__name", "node", f"node__max_{limit.kind}")
    gauges = []
    for row in rows.values(*columns).annotate(**sums).order_by(*(f"-{s}" for s in sums), *columns)[:MOST_GAUGES]:
        names = [row.pop(column) for column in columns]
        if limit.per != Per.NODE:
            gauges.append(Gauge(" / ".join(names) or "no pool", max=limit.max, **row))
        else:
            own = None if limit.selects_work else names[2]
            gauges.append(Gauge(names[0], max=limit.max if own is None else min(limit.max, own), node=names[1], **row))
    return gauges


def node_gauges(nodes: QuerySet[Any], kind: str, most: int | None) -> list[Gauge]:
    """Returns gauges of all that the scheduler runs on the busiest of these nodes."""
    rows = nodes.values_list("id", "name", f"max_{kind}").annotate(used=RUN_BY_SCHEDULER[kind])
    return [
        Gauge(name, used, min(cap for cap in (most, own) if cap is not None), node=pk)
        for pk, name, own, used in rows.order_by("-used", "name")[:MOST_GAUGES]
    ]


def advertised_in(source: Source, slotless: Slotless, viewer: Viewer = READER) -> list[AdvertisedCaps]:
    """Returns the caps that the source's nodes advertise. Idle nodes follow the busy ones, so that each is seen."""
    nodes = viewer.shared(NodeRecord.objects.filter(source=source)).exclude(state=GONE)
    found = []
    for kind, count in nodes.aggregate(**{kind: Count(f"max_{kind}") for kind in LimitKind.values}).items():
        capped, own = nodes.filter(**{f"max_{kind}__isnull": False}), f"node__max_{kind}"
        if count and source.gate.enforces_node_limits:
            rows = counted_tickets(source.pk, slotless[kind]).filter(**{f"{own}__isnull": False})
            busiest: QuerySet[Any] = rows.values_list("node", "node__name", own).annotate(**ticket_sums(kind))
            gauges = [
                Gauge(name, used, most, waiting, pk, more)
                for pk, name, most, waiting, used, more in busiest.order_by("-waiting", "-used", "node__name")[
                    :MOST_GAUGES
                ]
            ]
            idle = capped.exclude(pk__in=[gauge.node for gauge in gauges]).order_by("name")[: MOST_GAUGES - len(gauges)]
            gauges += [
                Gauge(name, 0, most, node=pk) for pk, name, most in idle.values_list("id", "name", f"max_{kind}")
            ]
            found.append(AdvertisedCaps(source, kind, Mode.ENFORCE, count, gauges))
        elif count:
            found.append(AdvertisedCaps(source, kind, Mode.WATCH, count, node_gauges(capped, kind, None)))
    return found


def gauge_on(node: NodeRecord, cap: Cap, slotless: Slotless) -> Gauge:
    """Returns the node's use of one of its caps."""
    gauge = Gauge(str(cap.limit or f"{cap.max:,} {cap.kind}, advertised by the node"), 0, cap.max)
    if cap.mode == Mode.ENFORCE:
        rows = Ticket.objects.filter(Q(node=node, stage__in=OPEN) | Q(node=node, pk__in=slotless[cap.kind]))
        sums = rows.filter(cap.scope.only.condition()).aggregate(**ticket_sums(cap.kind))
        return gauge._replace(used=sums["used"], slotless=sums["slotless"])
    if cap.limit and cap.limit.selects_work:
        return gauge._replace(used=watched_allocations(cap.limit).filter(node=node).count())
    return gauge._replace(used=node.starting if cap.kind == LimitKind.STARTING else node.active)
