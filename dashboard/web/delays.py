"""Serves the Delays page. `charts.js` draws its charts from the data that is given here."""

import time
from typing import TYPE_CHECKING, Any

from django.urls import path

from dashboard.common.viewer import Viewer
from dashboard.delays.models import CROWD_CLASSES, DAY, HOUR, PHASES, SAMPLE_DAYS
from dashboard.delays.queries import history
from dashboard.delays.queues import MOST_ROWS
from dashboard.delays.selection import RANGES, Selection
from dashboard.estimates.queries import record_of
from dashboard.ledger.bulk import encoded
from dashboard.ledger.queries.nodes import pool_names
from dashboard.web import node_chart, plotly_script
from dashboard.web.formats import reason_label
from dashboard.web.pages import Context, PageRequest, live_page
from dashboard.wording import duration

if TYPE_CHECKING:
    from dashboard.delays.percentiles import Summary


MOST_POOL_CHOICES = 200
MEANINGS = {
    "queued": "wanted, not yet placed",
    "held": "at the gate, or stuck on a node",
    "starting": "pulling, preparing",
    "total": "until it ran",
}
CROWD_LABELS = [
    *(
        f"{most}" if most == fewer + 1 else f"{fewer + 1}-{most}"
        for fewer, most in zip((0, *CROWD_CLASSES), CROWD_CLASSES, strict=False)
    ),
    f"{CROWD_CLASSES[-1] + 1}+",
]


def precise(seconds: float | None) -> str:
    if seconds is None:
        return "\N{EN DASH}"
    return f"{round(seconds, 2 if seconds < 1 else 1):g} s" if seconds < 59.95 else duration(round(seconds))


def hours(seconds: float) -> str:
    return precise(seconds) if seconds < HOUR else f"{seconds / HOUR:,.1f} h"


def figures(summary: "Summary") -> dict[str, Any]:
    return {"count": summary.size, "times": [precise(value) for value in summary[1:]]}


def series(summaries: "list[Summary]") -> dict[str, list[Any]]:
    return {name: [getattr(summary, name) for summary in summaries] for name in ("size", "p50", "p95", "p99")}


def ranking(title: str, rows: list[tuple[str, float]], **more: Any) -> Context:
    labels, texts = [label for label, _ in rows], [hours(seconds) for _, seconds in rows]
    data = {"labels": labels, "seconds": [seconds for _, seconds in rows], "texts": texts, **more}
    return {"title": title, "rows": list(zip(labels, texts, strict=True)), "data": encoded(data)}


def pool_choices(viewer: Viewer) -> Context:
    return {"pools": pool_names(viewer, MOST_POOL_CHOICES)}


@live_page("delays", "delays", frame=pool_choices, filters=("source", "job", "namespace", "pool"))
def delays(request: PageRequest) -> Context:
    selection = Selection(request.chosen_sources, request.text("pool"), request.text("namespace"), request.text("job"))
    selection = selection.visible_to(request.viewer)
    range_name = (
        request.text("range") if request.text("range") in RANGES else history.default_range(request.viewer, selection)
    )
    phase = request.text("phase") if request.text("phase") in PHASES else "total"
    chosen = RANGES[range_name]
    end = max((source.now for source in selection.sources), default=time.time())
    window = chosen.ending(end)
    spread, waited, behind = history.delay_history(request.viewer, selection, window)
    clock = {"times": list(window.starts), "step": window.step}
    crowds = [(label, summary) for label, summary in zip(CROWD_LABELS, spread.crowds, strict=True) if summary.size]
    depth = [
        {"reason": reason, "label": reason_label(reason), "copies": [round(mean, 3) for mean in means]}
        for reason, means in waited.depth.items()
    ]
    jobs = [(job_label(names, waited.jobs), seconds) for names, seconds in waited.jobs]
    reasons = waited.reasons[:MOST_ROWS]
    return {
        "ranges": RANGES,
        "range": range_name,
        "window": window,
        "phase": phase,
        "phases": [{"name": name, "meaning": MEANINGS[name], **figures(spread.phases[name])} for name in PHASES],
        "started": spread.phases["total"].size,
        "measured": spread.phases[phase].size,
        "exact": spread.exact,
        "percentiles": encoded(clock | series(spread.steps[phase])),
        "depth": encoded(clock | {"reasons": depth}) if depth else "",
        "lost": hours(sum(seconds for _, seconds in waited.reasons)),
        "rankings": [
            ranking("reason", [(reason_label(r), lost) for r, lost in reasons], reasons=[r for r, _ in reasons]),
            ranking("job", jobs) | {"made_at": waited.ranked_at},
            ranking("pool", [(pool or "no pool", lost) for pool, lost in waited.pools]),
        ],
        "crowds": [{"label": label, **figures(summary)} for label, summary in crowds],
        "crowding": encoded({"labels": [label for label, _ in crowds], **series([summary for _, summary in crowds])}),
        "out_of_reach": selection.names_work and chosen.length > SAMPLE_DAYS * DAY,
        "earlier": [source for source in selection.sources if source.now <= window.start],
        "unsure": any(source.stale for source in selection.sources),
        "behind": behind,
        "estimates": record_of(
            request.viewer, selection.sources, window.start, None, **request.filters("pool", "namespace", "job")
        ),
        **history.still_waiting(request.viewer, selection)._asdict(),
    }


def job_label(names: tuple[str, str, str], shown: list[tuple[tuple[str, str, str], float]]) -> str:
    """The source and namespace are given only where they tell two jobs apart."""
    namesakes = [other for other, _ in shown if other[2] == names[2]]
    telling = [names[part] for part in (0, 1) if len({other[part] for other in namesakes}) > 1]
    return f"{names[2]} ({', '.join(telling)})" if telling else names[2]


urlpatterns = [
    path("delays/", delays, name="delays"),
    path(plotly_script.ROUTE, plotly_script.script, name="plotly"),
    path("nodes/<id:pk>/starts/", node_chart.starts, name="node-starts"),
]
