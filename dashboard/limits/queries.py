"""Reads limits, tickets and the state of the gate for a viewer."""

import time
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from django.db.models import Count, Q, QuerySet
from django.shortcuts import get_object_or_404

from dashboard.common.paging import ROWS, Cursor, CursorPage, NumberedPage, numbered_page
from dashboard.common.text_search import contains
from dashboard.common.viewer import Viewer
from dashboard.ledger.models import NodeRecord, Source
from dashboard.ledger.queries.nodes import OutdatedNodes, outdated_nodes
from dashboard.ledger.querysets import WORK_COLUMNS, Filters, filtered
from dashboard.ledger.search import MOST_WORDS, containing, read_search
from dashboard.limits import caps, loads, shares
from dashboard.limits.cautions import cautions_for
from dashboard.limits.lines import in_turn_order
from dashboard.limits.models import (
    DAY,
    GRANTED,
    OPEN,
    Change,
    Limit,
    LimitKind,
    Mode,
    Order,
    Per,
    Stage,
    Ticket,
    TicketEnding,
    TicketLabels,
)
from dashboard.limits.queue_positions import QueuePosition, positions_of
from dashboard.limits.transaction import tickets

MOST_HOLDERS = 25
MOST_RECENT = 10
Waiters = NumberedPage[tuple[Ticket, QueuePosition]]


class GateOverview(NamedTuple):
    limits: list[tuple[Limit, list[loads.Gauge], shares.GatedShare, list[str]]]  # The texts are cautions.
    advertised: list[loads.AdvertisedCaps]
    stages: dict[str, int]  # This counts the open tickets in each stage.
    share: shares.GatedShare
    line: Waiters
    holders: NumberedPage[Ticket]
    bypass_count: int  # This counts the work that started without a grant in the last day.
    bypasses: list[Ticket]
    changes: list[Change]
    never_asked: list[tuple[str, int]]  # This counts, by source, the bypasses whose gate task never reached the gate.
    outdated: list[OutdatedNodes]
    without_gate: list[Source]
    has_gate: bool


class NodeGate(NamedTuple):
    caps: list[tuple[caps.Cap, loads.Gauge]]
    own_caps: list[tuple[str, int]]  # The node advertises these.
    line: Waiters
    holders: NumberedPage[Ticket]
    share: shares.GatedShare


def _limits(viewer: Viewer) -> QuerySet[Limit]:
    return viewer.applicable(Limit.objects.select_related("source"))


def _tickets(viewer: Viewer) -> QuerySet[Ticket]:
    return viewer.visible(tickets().select_related("source"))


def list_limits(viewer: Viewer, filters: Filters, cursor: Cursor) -> CursorPage[Limit]:
    return cursor.page(filtered(_limits(viewer), filters))


def get_limit(viewer: Viewer, pk: int) -> Limit:
    return get_object_or_404(_limits(viewer), pk=pk)


def list_tickets(viewer: Viewer, filters: Filters, cursor: Cursor) -> CursorPage[Ticket]:
    return cursor.page(filtered(_tickets(viewer), filters, **WORK_COLUMNS))


def find_ticket(viewer: Viewer, pk: int) -> Ticket | None:
    return _tickets(viewer).filter(pk=pk).first()


def is_another_teams(viewer: Viewer, source_id: int, allocation: str) -> bool:
    """Says whether work that the viewer may not see has a place or a grant under this name."""
    if not viewer.restricted:
        return False
    named = Q(allocation=allocation) | Q(allocation__startswith=f"{allocation}~")
    owners = Ticket.objects.filter(named, source=source_id, closed_at=None).values_list("work__namespace", flat=True)
    return not all(viewer.sees(source_id, namespace) for namespace in owners)


def gate_overview(viewer: Viewer, sources: Sequence[Source], search: str, page: int) -> GateOverview:
    """Returns the state of these sources' gates. The search narrows only the line and the holders."""
    sources = [source for source in sources if viewer.sees_source(source.pk)]
    matches = _tickets(viewer).filter(source__in=sources)
    if words := search.split()[:MOST_WORDS]:
        in_names = Q(
            *(containing(word, "work__") | contains(("node__name", "pool", "allocation"), word) for word in words)
        )
        matches = matches.filter(in_names | read_search(viewer, search).works("work__"))
    own = viewer.visible(Ticket.objects.filter(source__in=sources))
    stages = own.filter(stage__in=OPEN).values_list("stage").annotate(Count("id"))
    starts = {source.pk: shares.observed_starts(viewer, source) for source in sources}
    limits = _limits(viewer).filter(source__in=sources).order_by("source__name", "id")
    bypassed = own.filter(ending=TicketEnding.BYPASSED, closed_at__gt=time.time() - DAY)
    counts = bypassed.values_list("source__name", "never_asked").annotate(Count("id")).order_by("source__name")
    bypass_count = sum(count for _, _, count in counts)
    bypasses = bypassed.select_related("work", "node").order_by("-closed_at")[:MOST_RECENT]
    changes = viewer.visible(Change.objects.filter(source__in=sources))
    slotless = loads.slotless_in({source.pk for source in sources})
    advertised = [cap for source in sources for cap in loads.advertised_in(source, slotless, viewer)]
    return GateOverview(
        limits=[
            (
                limit,
                _gauges(viewer, loads.gauges_of(viewer, limit, slotless)),
                shares.share_of(shares.covered_by(limit, starts[limit.source_id])),
                list(cautions_for(limit, limits, starts[limit.source_id])),
            )
            for limit in limits
        ],
        advertised=[cap._replace(gauges=_gauges(viewer, cap.gauges)) for cap in advertised],
        stages=dict.fromkeys(OPEN, 0) | dict(stages),
        share=shares.share_of(chain(*starts.values())),
        line=_waiters(matches, page, sources),
        holders=_holders(matches),
        bypass_count=bypass_count,
        bypasses=list(bypasses) if bypass_count else [],
        changes=list(changes.select_related("source").order_by("-id")[:MOST_RECENT]),
        never_asked=[(source, count) for source, never_asked, count in counts if never_asked],
        outdated=outdated_nodes(viewer, sources),
        without_gate=[source for source in sources if not source.gate.applies],
        has_gate=any(source.gate.applies for source in sources),
    )


def gate_of(viewer: Viewer, node: NodeRecord) -> NodeGate | None:
    """Returns the node's caps and its line, or None if it has neither."""
    here = _tickets(viewer).filter(node=node)
    limits = _limits(viewer).filter(
        source=node.source_id, per=Per.NODE, node__in=("", node.name), pool__in=("", node.pool)
    )
    found = [caps.Cap.of(limit, TicketLabels(node.pk)) for limit in limits]
    own = caps.applying(node.source, (), node, node.pool)
    line = _waiters(here, 1, [node.source])
    if not (found or own or line.rows):
        return None
    slotless = loads.slotless_in({node.source_id})
    lowest_first = sorted(found + own, key=lambda cap: (cap.kind != LimitKind.STARTING, cap.max))
    gauges = [(cap, loads.gauge_on(node, cap, slotless)) for cap in lowest_first]
    share = shares.share_of(shares.observed_starts(viewer, node.source, node))
    return NodeGate(gauges, [(cap.kind, cap.max) for cap in own], line, _holders(here), share)


def lowest_caps(viewer: Viewer, nodes: Sequence[NodeRecord]) -> dict[int, dict[str, caps.Cap]]:
    """Returns each node's lowest cap of each kind, by the node's id."""
    return caps.caps_of(node for node in nodes if viewer.sees_source(node.source_id))


def _gauges(viewer: Viewer, gauges: list[loads.Gauge]) -> list[loads.Gauge]:
    """A team sees how many slots are taken, but not how much of other teams' work is in line."""
    return [gauge._replace(waiting=0) for gauge in gauges] if viewer.restricted else gauges


def _waiters(rows: QuerySet[Ticket], page: int, sources: Sequence[Source]) -> Waiters:
    rows = rows.filter(stage=Stage.WAITING)
    ordered = Limit.objects.filter(source__in=sources, mode=Mode.ENFORCE).exclude(order=Order.OLDEST)
    if reordered := set(ordered.values_list("source", flat=True)):
        ids = in_turn_order(rows, [source for source in sources if source.pk in reordered])
        shown = ids[(page - 1) * ROWS : page * ROWS]
        by_id = rows.in_bulk(shown)
        found = NumberedPage([by_id[pk] for pk in shown if pk in by_id], page, len(ids) > page * ROWS)
    else:
        found = numbered_page(rows.order_by("id"), page)
    positions = positions_of(found.rows)
    return NumberedPage([(ticket, positions[ticket.pk]) for ticket in found.rows], page, found.more)


def _holders(rows: QuerySet[Ticket]) -> NumberedPage[Ticket]:
    """Returns the grants that are starting before the others, and the oldest first, since a stuck one will be there."""
    found = [ticket for stage in GRANTED for ticket in rows.filter(stage=stage).order_by("id")[: MOST_HOLDERS + 1]]
    return NumberedPage(found[:MOST_HOLDERS], 1, len(found) > MOST_HOLDERS)
