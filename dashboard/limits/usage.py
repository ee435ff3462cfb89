"""Measures the use of each limit, and the share of work that asks the gate before it starts."""

import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from django.db.models import Count, F, Q, QuerySet, Sum, Value

from dashboard.common.viewer import Viewer
from dashboard.facts import GONE
from dashboard.ledger.models import AllocationRecord, NodeRecord, Source
from dashboard.limits.caps import Cap, applying
from dashboard.limits.models import DAY, GRANTED, OPEN, Limit, LimitKind, Mode, Per, Stage, Ticket

MOST_GAUGES = 6
STARTS_SAMPLED = 200
RUN_BY_SCHEDULER: dict[str, Any] = {
    LimitKind.STARTING.value: F("starting"),
    LimitKind.ACTIVE.value: F("starting") + F("held") + F("running"),
}


class Gauge(NamedTuple):
    label: str
    used: int
    max: int
    waiting: int = 0
    node: int | None = None


class GatedShare(NamedTuple):
    asked: int
    of: int


class ObservedStart(NamedTuple):
    node: str
    pool: str
    asked: bool


def counts(kind: str) -> dict[str, Count]:
    stages = [Stage.STARTING.value] if kind == LimitKind.STARTING else GRANTED
    return {"used": Count("id", filter=Q(stage__in=stages)), "waiting": Count("id", filter=Q(stage=Stage.WAITING))}


def gauges_of(limit: Limit) -> list[Gauge]:
    """Returns gauges for the limit's busiest nodes or pools.

    An enforced limit counts grants, and a watched limit counts everything that the scheduler runs.
    """
    enforced = limit.mode == Mode.ENFORCE
    rows: QuerySet[Any] = NodeRecord.objects.filter(source=limit.source_id).exclude(state=GONE)
    if enforced:
        rows = Ticket.objects.filter(source=limit.source_id, stage__in=OPEN)
    if limit.pool:
        rows = rows.filter(pool=limit.pool)
    if limit.node:
        rows = rows.filter(**{"node__name" if enforced else "name": limit.node})
    if limit.per == Per.NODE:
        return node_gauges(rows, limit.kind, limit.max)
    sums = counts(limit.kind) if enforced else {"used": Sum(RUN_BY_SCHEDULER[limit.kind], default=0)}
    if limit.per == Per.SOURCE:
        return [Gauge(limit.source.name, max=limit.max, **rows.aggregate(**sums))]
    busiest = rows.values("pool").annotate(**sums).order_by(*(f"-{name}" for name in reversed(sums)), "pool")
    return [Gauge(row.pop("pool") or "no pool", max=limit.max, **row) for row in busiest[:MOST_GAUGES]]


def node_gauges(rows: QuerySet[Any], kind: str, most: int | None) -> list[Gauge]:
    """Returns gauges for the busiest nodes. `rows` selects either tickets or nodes."""
    if rows.model is Ticket:
        rows = rows.exclude(node=None).values_list("node", "node__name", f"node__max_{kind}").annotate(**counts(kind))
        rows = rows.order_by("-waiting", "-used", "node__name")
    else:
        rows = rows.values_list("id", "name", f"max_{kind}").annotate(used=RUN_BY_SCHEDULER[kind], waiting=Value(0))
        rows = rows.order_by("-used", "name")
    return [
        Gauge(name, used, min(cap for cap in (most, own) if cap is not None), waiting, pk)
        for pk, name, own, used, waiting in rows[:MOST_GAUGES]
    ]


class AdvertisedCaps(NamedTuple):
    source: Source
    kind: str
    mode: str
    nodes: int
    gauges: list[Gauge]


def advertised_in(source: Source) -> list[AdvertisedCaps]:
    nodes = NodeRecord.objects.filter(source=source).exclude(state=GONE)
    found = []
    for kind, count in nodes.aggregate(**{kind: Count(f"max_{kind}") for kind in LimitKind.values}).items():
        if count and source.gate.enforces_node_limits:
            rows = Ticket.objects.filter(source=source, stage__in=OPEN, **{f"node__max_{kind}__isnull": False})
            found.append(AdvertisedCaps(source, kind, Mode.ENFORCE, count, node_gauges(rows, kind, None)))
        elif count:
            capped = nodes.filter(**{f"max_{kind}__isnull": False})
            found.append(AdvertisedCaps(source, kind, Mode.WATCH, count, node_gauges(capped, kind, None)))
    return found


def caps_on(node: NodeRecord) -> list[tuple[Cap, Gauge]]:
    """Returns each per-node cap that applies to the node, with the node's use of it."""
    caps = applying(node.source, Limit.objects.filter(source=node.source_id, per=Per.NODE), node, node.pool)
    found = []
    for cap in sorted(caps, key=lambda cap: (cap.kind != LimitKind.STARTING, cap.max)):
        label = str(cap.limit or f"{cap.max:,} {cap.kind}, advertised by the node")
        if cap.mode == Mode.ENFORCE:
            used = node.tickets.filter(stage__in=OPEN).aggregate(**counts(cap.kind))["used"]
        else:
            used = node.starting if cap.kind == LimitKind.STARTING else node.active
        found.append((cap, Gauge(label, used, cap.max)))
    return found


def observed_starts(viewer: Viewer, source: Source, node: NodeRecord | None = None) -> list[ObservedStart]:
    """Returns the latest allocations that ran, and whether each had asked the gate."""
    if node:
        samples = [node.allocations.order_by("-placed_at")]
    else:
        rows = AllocationRecord.objects.filter(source=source)
        samples = [
            rows.filter(ended_at=None).order_by("-id"),
            rows.filter(ended_at__isnull=False).order_by("-ended_at"),
        ]
    columns = ("key", "work", "node__name", "node__pool", "started_at", "work__namespace")
    since = time.time() - DAY
    latest = (row for sample in samples for row in sample.values_list(*columns)[:STARTS_SAMPLED])
    ran = [row for row in latest if (row[4] or 0) > since and viewer.sees(source.pk, row[5])]
    # A build that asks as a whole does so under a name that none of its steps has.
    field, column = ("allocation", 0) if source.gate.asks_per_allocation else ("work", 1)
    tickets = Ticket.objects.filter(**{f"{field}__in": {row[column] for row in ran}}).values_list("source", field)
    asked = {name for source_id, name in tickets if source_id == source.pk}
    return list({row[column]: ObservedStart(row[2], row[3], row[column] in asked) for row in ran}.values())


def share_of(seen: Iterable[ObservedStart], limit: Limit | None = None) -> GatedShare:
    covered = [one for one in seen if limit is None or (limit.node in ("", one.node) and limit.pool in ("", one.pool))]
    return GatedShare(sum(one.asked for one in covered), len(covered))
