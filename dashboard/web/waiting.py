"""Serves the home page, which lists what is waiting."""

from dashboard.ledger.queries.work import search_work
from dashboard.ledger.search import is_url
from dashboard.waits import queries
from dashboard.web.pages import Context, PageRequest, live_page


@live_page("waiting", "ledger", "estimates")
def waiting(request: PageRequest) -> Context:
    viewer, search = request.viewer, request.text("q")
    filters = request.filters("q", "verdict", "reason", "pool", "namespace", "job")
    waits = queries.urgent_waits(viewer, request.source_filter, filters, request.page())
    totals = queries.wait_totals(viewer, request.chosen_sources, request.text("pool"), request.text("verdict"))
    context = totals._asdict() | {"waits": waits, "filtered": bool(filters), "unsure": request.stale_chosen_sources}
    if search and (is_url(search) or not waits.rows):
        context["works"] = works = search_work(viewer, search)
        if is_url(search) and len(works) == 1:
            context["redirect"] = works[0].get_absolute_url()
    return context
