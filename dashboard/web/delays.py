"""Serves the Delays page. It reads a window in detail from the ledger, and a long or large one from roll-ups."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from django.http import Http404, HttpRequest, HttpResponseBadRequest, QueryDict
from django.template.loader import render_to_string
from django.urls import path

from dashboard.common.moments import read_moment, rfc3339
from dashboard.common.spreadsheets import download
from dashboard.common.viewer import Viewer
from dashboard.delays.models import DAY, PHASES, SAMPLE_DAYS
from dashboard.delays.queries import history
from dashboard.delays.selection import RANGES, Selection, Window, rolled_up
from dashboard.estimates.queries import record_of
from dashboard.history import queries
from dashboard.history.periods import Period
from dashboard.history.rows import MOST_ROWS, WindowTooLarge
from dashboard.ledger.queries.nodes import pool_names
from dashboard.web import charts, node_chart, plotly_script, review
from dashboard.web.charts import Chart, Clock
from dashboard.web.pages import Context, LivePage, PageRequest, viewer_of
from dashboard.web.time_window import PRESETS, TimeWindowForm
from dashboard.wording import hours, precise

if TYPE_CHECKING:
    from dashboard.delays.percentiles import DelayDistribution, Summary

FILTERS = ("pool", "namespace", "job", "node")
MOST_POOL_CHOICES = 200
MOST_ROWS_LIVE = 5000  # A page that is rendered every few seconds reads at most this many waits, and allocations.
MEANINGS = {
    "queued": "wanted, not yet placed",
    "held": "at the gate, or stuck on a node",
    "starting": "pulling, preparing",
    "total": "until it ran",
}


class LostBy(NamedTuple):
    title: str
    chart: Chart
    rows: list[tuple[str, str, str]]  # Each item is a label, the time lost, and the time lost in the window before.


def figures(summary: "Summary") -> dict[str, Any]:
    return {"count": summary.size, "times": [precise(value) for value in summary[1:]]}


def is_fixed(query: QueryDict) -> bool:
    """Says whether the URL names an end or a moment. Such a page may be costly, and is rendered only once."""
    return bool(query.get("until", "").strip() or query.get("at", "").strip())


def delays(request: PageRequest) -> Context:
    pool, namespace, job, node = map(request.text, FILTERS)
    selection = Selection(request.chosen_sources, pool, namespace, job, node).visible_to(request.viewer)
    now = queries.current_time(selection)
    form = TimeWindowForm(request.query, now)
    form.presets = PRESETS | {"now-90d": "90 days", "now-365d": "Year"}
    context = {"time_window": form, "fixed": is_fixed(request.query), "charts": {}}
    if not form.is_valid():
        return context
    name = request.text("range")
    if not form.bounds and name not in RANGES:
        name = history.default_range(request.viewer, selection)
    until = min(form.bounds.get("until", now), now)
    period = Period(form.bounds.get("since", max(until - (DAY if form.bounds else RANGES[name].length), 0)), until)
    if period.length <= 0:
        return context | {"problem": "The window has no length, or lies in the future. Choose an earlier start."}
    kept_since = queries.kept_since(selection)
    if selection.node and period.since < kept_since < until:
        period = Period(kept_since, until)
        context["note"] = f"Figures for a node reach back {SAMPLE_DAYS} days."
    if (form.bounds or selection.node or context["fixed"]) and period.since >= kept_since - 1:
        try:
            return context | in_detail(request, selection, period, now)
        except WindowTooLarge as error:
            live = "This window is too large to keep up to date in detail."
            context["note"] = str(error) if context["fixed"] else live
    elif form.bounds:
        context["note"] = f"Details are kept for {SAMPLE_DAYS} days, so this window is shown from daily roll-ups."
    if not context["fixed"] and until > kept_since:
        context["detailed"] = window_link(Period(max(period.since, kept_since + 600), until))
    if selection.node:
        return context | {"problem": "Roll-ups do not tell nodes apart, so there is nothing to show for this node."}
    window = rolled_up(*period, now) if form.bounds else RANGES[name].ending(now)
    return context | {"range": name} | from_rollups(request, selection, window, now)


def window_link(period: Period) -> dict[str, str]:
    return {"since": rfc3339(period.since), "until": rfc3339(period.until)}


def in_detail(request: PageRequest, selection: Selection, period: Period, now: float) -> Context:
    most = MOST_ROWS if is_fixed(request.query) else MOST_ROWS_LIVE
    found = queries.review_of(request.viewer, selection, period, most, **review.stacking(request))
    waiting, clock, at = found.waiting, review.clock_of(found), read_moment(request.text("at"))
    if at is not None:
        clock["at"] = at
    depth = charts.depth(clock, waiting.depth, [peak.copies for peak in waiting.peaks])
    before = found.before.waiting.lost if found.before else None
    shared = either_way(request, selection, period, now, clock, found.spread, depth, waiting.lost, before)
    own = review.review_context(request, found, clock)
    moment = {} if at is None else review.moment_context(request, selection, at)
    all_charts = shared["charts"] | own["charts"] | moment.get("charts", {})
    unread = {"note": "The moment in the address cannot be read."} if at is None and request.text("at") else {}
    behind = history.is_behind(request.viewer, selection)
    return shared | own | moment | unread | {"charts": all_charts, "behind": behind, "approximate": waiting.approximate}


def from_rollups(request: PageRequest, selection: Selection, window: Window, now: float) -> Context:
    spread, waited, behind = history.delay_history(request.viewer, selection, window)
    clock, period = {"times": list(window.starts), "step": window.step}, Period(window.start, window.end)
    # Roll-ups know neither nodes nor which counts are means, so the waits themselves are read if they are few.
    waiting = queries.waiting_during(request.viewer, selection, period, MOST_ROWS_LIVE)
    lost = {
        "reason": waited.reasons,
        "job": [(job_label(names, waited.jobs), seconds) for names, seconds in waited.jobs],
        "pool": waited.pools,
        "node": waiting.lost["node"] if waiting else [],
    }
    return either_way(request, selection, period, now, clock, spread, charts.depth(clock, waited.depth), lost, None) | {
        "ranked_at": waited.ranked_at,
        "approximate": waiting and waiting.approximate,
        "out_of_reach": selection.names_work and window.start + window.step < now - SAMPLE_DAYS * DAY,
        "behind": behind,
    }


def either_way(
    request: PageRequest,
    selection: Selection,
    period: Period,
    now: float,
    clock: Clock,
    spread: "DelayDistribution",
    depth: Chart,
    lost: dict[str, list[tuple[str, float]]],
    lost_before: dict[str, list[tuple[str, float]]] | None,
) -> Context:
    """Returns the parts of the page that look the same whether they come from the ledger or from roll-ups."""
    phase = request.text("phase") if request.text("phase") in PHASES else "total"
    crowds = [(label, each) for label, each in zip(charts.CROWD_LABELS, spread.crowds, strict=True) if each.size]
    rankings = [lost_by(title, rows, dict(lost_before[title]) if lost_before else None) for title, rows in lost.items()]
    named = request.filters("pool", "namespace", "job")
    return {
        "period": period,
        "bounds": window_link(period),
        "step": clock["step"],
        "phase": phase,
        "phases": [{"name": name, "meaning": MEANINGS[name], **figures(spread.phases[name])} for name in PHASES],
        "started": spread.phases["total"].size,
        "measured": spread.phases[phase].size,
        "exact": spread.exact,
        "lost": hours(sum(seconds for _, seconds in lost["reason"])),
        "rankings": [ranking for ranking in rankings if ranking.rows],
        "crowds": [{"label": label, **figures(summary)} for label, summary in crowds],
        "charts": {
            "depth": depth,
            "percentiles": charts.percentiles(clock, spread.steps[phase]),
            "crowding": charts.crowding(crowds),
            **{f"lost-by-{ranking.title}": ranking.chart for ranking in rankings},
        },
        "earlier": [source for source in selection.sources if source.now <= period.since],
        "unsure": any(source.stale for source in selection.sources),
        "estimates": None
        if selection.node
        else record_of(request.viewer, selection.sources, period.since, period.until, **named),
        **(history.still_waiting(request.viewer, selection)._asdict() if period.until >= now else {}),
    }


def lost_by(title: str, rows: list[tuple[str, float]], before: dict[str, float] | None) -> LostBy:
    shown = [
        (charts.label_of(title, name), hours(seconds), "" if before is None else hours(before.get(name, 0)))
        for name, seconds in rows[: charts.MOST_BARS]
    ]
    return LostBy(title, charts.ranking(title, rows), shown)


def job_label(names: tuple[str, str, str], shown: list[tuple[tuple[str, str, str], float]]) -> str:
    """The source and namespace are given only where they tell two jobs apart."""
    namesakes = [other for other, _ in shown if other[2] == names[2]]
    telling = [names[part] for part in (0, 1) if len({other[part] for other in namesakes}) > 1]
    return f"{names[2]} ({', '.join(telling)})" if telling else names[2]


def pool_choices(viewer: Viewer) -> Context:
    return {"pools": pool_names(viewer, MOST_POOL_CHOICES)}


class DelaysPage(LivePage):
    def __call__(self, request: HttpRequest, **arguments: Any) -> Any:
        viewer = viewer_of(request.user)
        if viewer is None or request.method != "GET" or request.GET.get("format") != "csv":
            return super().__call__(request, **arguments)
        context, name = self.context(request.GET, viewer, arguments), request.GET.get("chart", "depth")
        if problems := [*context["time_window"].problems, *filter(None, [context.get("problem")])]:
            return HttpResponseBadRequest(" ".join(problems), content_type="text/plain; charset=utf-8")
        if (chart := context["charts"].get(name)) is None:
            raise Http404
        return download(request, name, chart.header, [chart.rows])

    def fragments(self, query: QueryDict, viewer: Viewer, arguments: dict[str, Any]) -> dict[str, str]:
        if not is_fixed(query):
            return super().fragments(query, viewer, arguments)
        context = replace(self, build=lambda request: {}).context(query, viewer, arguments)
        return {"status": render_to_string("parts/status.html", context)}


urlpatterns = [
    path("delays/", DelaysPage("delays", delays, ("delays",), pool_choices, ("source", *FILTERS)), name="delays"),
    path(plotly_script.ROUTE, plotly_script.script, name="plotly"),
    path("nodes/<id:pk>/starts/", node_chart.starts, name="node-starts"),
]
