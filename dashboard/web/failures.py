"""Serves the list of failures and the page of one failure."""

from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import path

from dashboard.retention import ingestion
from dashboard.retention.queries import groups
from dashboard.retention.queries.failures import details_of, get_failure, related_to
from dashboard.web.accounts import operator_action, team_action
from dashboard.web.pages import Context, PageRequest, live_page, signed_in_viewer


@live_page("failures", "failures")
def failures(request: PageRequest) -> Context:
    names = request.filters("job", *groups.EXACT_FILTERS)
    filters = names | request.filters("like", "pinned", "q", "from")
    return groups.grouped_failures(request.viewer, request.source_filter, filters, request.page())._asdict() | {
        "filters": list(names.items()),
        "filtered": bool(filters),
        "unsure": request.stale_chosen_sources,
    }


@live_page("failure", "failures")
def failure(request: PageRequest, pk: int) -> Context:
    failure, context, tails, may_read_logs = details_of(request.viewer, get_failure(request.viewer, pk))
    start = min((wait.since for wait in context.waits), default=0)
    return related_to(request.viewer, failure)._asdict() | {
        "failure": failure,
        "context": context,
        "spans": [(wait, wait.since - start) for wait in context.waits],
        "extent": max((wait.until - start for wait in context.waits), default=0),
        "ran_for": None if context.started_at is None else max(failure.failed_at - context.started_at, 0),
        "tails": tails,
        "may_read_logs": may_read_logs,
        "has_text": any(tail.text for tail in tails),
    }


@team_action
def pin(request: HttpRequest, pk: int, pinned: bool) -> HttpResponse:
    failure = get_failure(signed_in_viewer(request), pk)
    if not ingestion.pin(failure, pinned=pinned):
        raise Http404
    return redirect(failure)


@operator_action
def delete_logs(request: HttpRequest, pk: int) -> HttpResponse:
    failure = get_failure(signed_in_viewer(request), pk)
    ingestion.discard_logs(failure, request.user.get_username())
    return redirect(failure)


urlpatterns = [
    path("failures/", failures, name="failures"),
    path("failures/<id:pk>/", failure, name="failure"),
    path("failures/<id:pk>/pin/", pin, {"pinned": True}, name="pin-failure"),
    path("failures/<id:pk>/unpin/", pin, {"pinned": False}, name="unpin-failure"),
    path("failures/<id:pk>/delete-logs/", delete_logs, name="delete-logs"),
]
