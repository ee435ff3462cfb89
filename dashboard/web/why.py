"""Serves the page that explains why one piece of work waits."""

from typing import NamedTuple
from urllib.parse import urlencode

from dashboard.boosts.models import Boost
from dashboard.boosts.queries import boosts_of
from dashboard.common.moments import read_moment, rfc3339
from dashboard.common.paging import ROWS, NumberedPage
from dashboard.common.viewer import Viewer
from dashboard.ledger.models import WaitRecord, WorkRecord
from dashboard.ledger.queries.work import latest_allocations
from dashboard.ledger.wait_details import NodeFit, WaitDetails
from dashboard.retention.queries.failures import latest_failures_of
from dashboard.waits import queries
from dashboard.waits.standing import get_work
from dashboard.web.pages import Context, PageRequest, live_page

MOST_CARDS = 8
MARGIN = 300  # The review of an ended wait begins and ends this many seconds beyond it.


class TimelineBar(NamedTuple):
    subject: queries.WaitSpan | Boost
    offset: float
    length: float


@live_page("why", "ledger", "estimates", "failures", "boosts")
def work(request: PageRequest, pk: int) -> Context:
    viewer = request.viewer
    work = get_work(viewer, pk)
    waits = queries.open_waits_of(viewer, work, MOST_CARDS)
    cards = [card(request, wait) for wait in waits.rows]
    ended = queries.ended_wait_of(viewer, work, request.text("wait"), latest=not cards)
    ended_cards = [card(request, ended)] if ended else []
    return {
        "work": work,
        "cards": cards,
        "ended_cards": ended_cards,
        "around": review_link(ended) if ended else "",
        "more_cards": waits.more,
        # The cards share one page number, which is past the end only if it is so for all of them.
        "most_nodes": max(
            (nodes for _, _, nodes in cards + ended_cards), key=lambda nodes: len(nodes.rows), default=None
        ),
        "allocations": latest_allocations(viewer, work),
        "latest_failures": latest_failures_of(viewer, work),
        **timeline(viewer, work),
    }


def card(request: PageRequest, wait: WaitRecord) -> tuple[WaitRecord, WaitDetails, NumberedPage[NodeFit]]:
    page = request.page()
    details = queries.details_of(request.viewer, wait, (page - 1) * ROWS, ROWS, read_moment(request.text("at")))
    return wait, details, NumberedPage(details.nodes, page, details.more_nodes)


def review_link(wait: WaitRecord) -> str:
    since, until = int(wait.since) - MARGIN, int(wait.counted_at) + MARGIN
    return "?" + urlencode({"source": wait.source.name, "since": rfc3339(since), "until": rfc3339(until)})


def timeline(viewer: Viewer, work: WorkRecord) -> Context:
    """Lays out the latest waits and boosts as bars on one time axis."""
    spans, now = queries.spans_of(viewer, work), work.source.now
    start = min((span.since for span in spans), default=now)
    waits = [TimelineBar(span, span.since - start, max((span.ended_at or now) - span.since, 0)) for span in spans]
    boosts = [TimelineBar(boost, boost.started_at - start, boost.length) for boost in boosts_of(viewer, work, start)]
    extent = max((bar.offset + bar.length for bar in waits + boosts), default=0)
    return {"wait_bars": waits, "boost_bars": boosts, "start": start, "extent": extent}
