"""Serves the data for the chart on a node's page."""

from django.http import HttpRequest, HttpResponseBase, JsonResponse, QueryDict
from django.views.decorators.http import require_safe

from dashboard.common.spreadsheets import download
from dashboard.delays.models import DAY, HOUR, SAMPLE_DAYS
from dashboard.delays.queries.history import starting_over_time
from dashboard.delays.selection import Window
from dashboard.history.periods import step_for
from dashboard.ledger.queries.nodes import get_node, state_changes
from dashboard.web import charts
from dashboard.web.pages import viewer_of
from dashboard.web.time_window import TimeWindowForm

MOST_MARKS = 40
MOST_STEPS = 290
RANGE_STARTS = {"1h": "now-1h", "24h": "now-1d", "7d": "now-7d", "30d": "now-30d"}


def window_of(query: QueryDict, now: float) -> TimeWindowForm:
    """Reads the window of a node's page. Links from earlier releases give it as `range`."""
    start = RANGE_STARTS.get(query.get("range", ""))
    return TimeWindowForm({"since": start} if start and not (query.get("since") or query.get("until")) else query, now)


@require_safe
def starts(request: HttpRequest, pk: int) -> HttpResponseBase:
    if (viewer := viewer_of(request.user)) is None:
        return JsonResponse({"detail": "Sign in first."}, status=403)
    node = get_node(viewer, pk)
    source, now = node.source, node.source.now
    if not (form := window_of(request.GET, now)).is_valid():
        return JsonResponse({"detail": " ".join(form.problems)}, status=400)
    until = min(form.bounds.get("until", now), now)
    since = form.bounds.get("since", until - HOUR)
    length = int(min(max(until - since, 1), SAMPLE_DAYS * DAY))
    step = step_for(length, MOST_STEPS)
    window = Window.ending(until, length, step, step)
    clock, series = {"times": list(window.starts), "step": step}, starting_over_time(viewer, node, window)
    if request.GET.get("format") == "csv":
        chart = charts.over_time("starts", clock, {}, {"most_starting": series.peaks, "began_to_run": series.started})
        return download(request, "starts", chart.header, [chart.rows])
    changes = state_changes(viewer, node, window.start, MOST_MARKS, until)
    unheard = (source.last_heard_at or window.start) if source.stale else None
    return JsonResponse(
        {
            **clock,
            **series._asdict(),
            "cap": node.max_starting,
            "marks": [{"time": change.time, "state": change.state} for change in changes],
            "unheard": unheard if unheard is not None and unheard < until else None,
        }
    )
