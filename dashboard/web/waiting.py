"""Serves the home page, which lists what is waiting."""

from dashboard.waits.waiting_list import waiting_list
from dashboard.web.pages import Context, PageRequest, live_page

FILTERS = ("q", "verdict", "reason", "pool", "namespace", "job", "parent")


@live_page("waiting", "ledger", "estimates", filters=("source", *FILTERS))
def waiting(request: PageRequest) -> Context:
    filters = request.filters(*FILTERS)
    listed = waiting_list(request.viewer, request.source_filter, filters, request.page())
    context = listed._asdict() | {"filtered": bool(filters), "unsure": request.stale_chosen_sources}
    if listed.only_work:
        context["redirect"] = listed.only_work.get_absolute_url()
    return context
