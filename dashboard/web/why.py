"""The page of one work."""

from typing import NamedTuple

from django.shortcuts import get_object_or_404

from dashboard.boosts.queries import last_end
from dashboard.ledger import queries
from dashboard.ledger.models import WaitRecord, WorkRecord
from dashboard.ledger.wait_details import details_of
from dashboard.limits.queue_positions import explained
from dashboard.web.pages import ROWS, Context, Paged, PageRequest, live_page

MOST_CARDS = 8
MOST_SPANS = 30


class Span(NamedTuple):
    wait: WaitRecord
    offset: float
    length: float


@live_page("why", "ledger", "failures", "boosts")
def work(visit: PageRequest, pk: int) -> Context:
    work = get_object_or_404(WorkRecord.objects.select_related("source"), pk=pk)
    waits = list(queries.open_waits().filter(work=work).order_by("rank", "derived", "since", "id")[: MOST_CARDS + 1])
    cards = []
    for wait in explained(waits[:MOST_CARDS]):
        found = details_of(wait, (visit.page() - 1) * ROWS, ROWS)
        cards.append((wait, found, Paged(found.nodes, visit.page(), found.more_nodes)))
    allocations = work.allocations.select_related("node").defer("node__shape_json")
    return {
        "work": work,
        "cards": cards,
        "more_cards": len(waits) > MOST_CARDS,
        "allocations": list(allocations.order_by("-id")[:20]),
        **timeline(work),
    }


def timeline(work: WorkRecord) -> Context:
    """The latest waits as bars on one time axis."""
    latest = queries.waits().filter(work=work).order_by("-id")[:MOST_SPANS]
    waits, now = sorted(latest, key=lambda wait: (wait.since, wait.pk)), work.source.now
    start = min((wait.since for wait in waits), default=now)
    spans = [Span(wait, wait.since - start, max((wait.ended_at or now) - wait.since, 0)) for wait in waits]
    extent = max([last_end(work, start) - start, *(span.offset + span.length for span in spans)])
    return {"spans": spans, "start": start, "extent": extent}
