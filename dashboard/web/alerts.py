"""Serves the Alerts page and its buttons."""

from django.http import HttpRequest, HttpResponse, HttpResponseBadRequest
from django.shortcuts import redirect
from django.urls import path

from dashboard.alerts import operator_actions, queries
from dashboard.web.accounts import team_action
from dashboard.web.pages import Context, PageRequest, live_page, signed_in_viewer

SPANS = {"1 h": 3600, "1 d": 86400, "7 d": 7 * 86400}


@live_page("alerts", "alerts", filters=("source",))
def alerts(request: PageRequest) -> Context:
    overview = queries.alerts_overview(request.viewer, request.source_filter, request.page())
    uncounted = overview.undelivered > queries.MOST_COUNTED
    return overview._asdict() | {
        "undelivered": f"{queries.MOST_COUNTED:,}+" if uncounted else overview.undelivered,
        "unsure": request.stale_chosen_sources,
        "spans": SPANS,
    }


@team_action
def silence(request: HttpRequest, pk: int) -> HttpResponse:
    viewer = signed_in_viewer(request)
    alert = queries.get_alert(viewer, pk)
    if (seconds := SPANS.get(request.POST.get("for", ""))) is None:
        return HttpResponseBadRequest(f"`for` must be one of {', '.join(SPANS)}.")
    operator_actions.silence_alert(alert, seconds, viewer.name, queries.namespaces_in(viewer, alert))
    return redirect("alerts")


@team_action
def end_silence(request: HttpRequest, pk: int) -> HttpResponse:
    viewer = signed_in_viewer(request)
    operator_actions.end_silence(queries.get_silence(viewer, pk).pk if viewer.restricted else pk, viewer.name)
    return redirect("alerts")


urlpatterns = [
    path("alerts/", alerts, name="alerts"),
    path("alerts/<id:pk>/silence/", silence, name="silence-alert"),
    path("alerts/silences/<id:pk>/end/", end_silence, name="end-silence"),
]
