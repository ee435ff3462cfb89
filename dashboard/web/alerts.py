"""Serves the Alerts page and its buttons."""

import msgspec
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseBadRequest
from django.shortcuts import redirect
from django.urls import path

from dashboard.alerts import queries, silencing
from dashboard.alerts.models.alerts import NamedJob
from dashboard.alerts.rule_scope import EXAMPLES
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
    # The form names the jobs that the card showed, because others may have joined the alert since.
    if (shown := jobs_in(request.POST.getlist("job"))) is None:
        return HttpResponseBadRequest(f'Give up to {EXAMPLES} of `job`, each as ["NAMESPACE", "JOB"].')
    if not all(viewer.sees(alert.source_id, job.namespace) for job in shown):
        raise Http404("The alert has no such job.")
    if request.POST.get("scope") != "group" and (jobs := shown or alert.named_jobs):
        parts = [job._asdict() for job in jobs]
    elif (namespaces := queries.namespaces_in(viewer, alert)) is not None:
        parts = [{"namespace": namespace} for namespace in namespaces if namespace]
    else:
        parts = [{}]
    silencing.silence_alert(alert, parts, seconds, viewer.name)
    return redirect("alerts")


def jobs_in(values: list[str]) -> list[NamedJob] | None:
    try:
        jobs = [msgspec.json.decode(value, type=NamedJob) for value in values]
    except msgspec.DecodeError:
        return None
    return jobs if len(jobs) <= EXAMPLES and all(name and "\0" not in name for job in jobs for name in job) else None


@team_action
def end_silence(request: HttpRequest, pk: int) -> HttpResponse:
    viewer = signed_in_viewer(request)
    silencing.end_silence(queries.get_silence(viewer, pk).pk if viewer.restricted else pk, viewer.name)
    return redirect("alerts")


urlpatterns = [
    path("alerts/", alerts, name="alerts"),
    path("alerts/<id:pk>/silence/", silence, name="silence-alert"),
    path("alerts/silences/<id:pk>/end/", end_silence, name="end-silence"),
]
