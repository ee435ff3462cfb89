"""Serves the list of failures and the page of one failure."""

import time

from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import path

from dashboard.common.viewer import Viewer
from dashboard.retention import ingestion
from dashboard.retention.queries import groups
from dashboard.retention.queries.failures import details_of, get_failure, related_to
from dashboard.web.accounts import operator_action, team_action
from dashboard.web.downloads import csv_query
from dashboard.web.pages import Context, PageRequest, live_page, signed_in_viewer
from dashboard.web.time_window import TimeWindowForm

FILTERS = ("q", "job", *groups.EXACT_FILTERS, "like", "pinned", "from")


def controls(viewer: Viewer) -> Context:
    return {"choices": groups.failure_choices(viewer), "searches_logs": viewer.for_logs().grants != frozenset()}


@live_page("failures", "failures", frame=controls, filters=("source", *FILTERS, "since", "until"))
def failures(request: PageRequest) -> Context:
    window = TimeWindowForm(request.query, max((source.now for source in request.chosen_sources), default=time.time()))
    if not window.is_valid():
        return {"time_window": window}
    filters = {**request.filters(*FILTERS), **window.bounds}
    found = groups.grouped_failures(request.viewer, request.source_filter, filters, request.page())
    shown = [group.latest for group in found.groups.rows if group.latest]
    named = request.filters("source", "q", "job", *groups.EXACT_FILTERS) | (
        {"pinned": "true"} if "pinned" in filters else {}
    )
    return found._asdict() | {
        "csv_query": csv_query(named, window.bounds, {failure.parent for failure in shown}),
        "time_window": window,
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
    if failure.pinned and not pinned and failure.time_left <= 0 and "confirmed" not in request.POST:
        return render(request, "failure/unpin.html", {"failure": failure})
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
