"""The Delays page. Its charts are drawn by `charts.js` from the data that is given here."""

import time
from typing import TYPE_CHECKING, Any

from django.db.models import Sum
from django.urls import path

from dashboard.delays.models import CROWDS, DAY, HOUR, PHASES, SAMPLE_DAYS
from dashboard.delays.oldest import oldest_waits
from dashboard.delays.queues import MOST_ROWS, queues
from dashboard.delays.selection import RANGES, Selection
from dashboard.ledger import queries
from dashboard.ledger.bulk import encoded
from dashboard.ledger.models import AllocationRecord, NodeRecord, Tally, WaitRecord
from dashboard.limits.queue_positions import explained
from dashboard.web import node_chart, plotly_script
from dashboard.web.formats import reason_label
from dashboard.web.pages import Context, PageRequest, live_page
from dashboard.wording import duration

if TYPE_CHECKING:
    from dashboard.delays.percentiles import Summary


MEANINGS = {
    "queued": "wanted, not yet placed",
    "held": "at the gate, or stuck on a node",
    "starting": "pulling, preparing",
    "total": "until it ran",
}
CROWD_LABELS = [
    *(
        f"{most}" if most == fewer + 1 else f"{fewer + 1}-{most}"
        for fewer, most in zip((0, *CROWDS), CROWDS, strict=False)
    ),
    f"{CROWDS[-1] + 1}+",
]
OVERDUE = 30  # Seconds after which a start without a sample is worth a word.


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
    data = {"labels": [label for label, _ in rows], "seconds": [seconds for _, seconds in rows], **more}
    return {"title": title, "rows": [(label, hours(seconds)) for label, seconds in rows], "data": encoded(data)}


@live_page("delays", "delays")
def delays(visit: PageRequest) -> Context:
    from dashboard.delays import percentiles

    selection = Selection(visit.chosen_sources, *map(visit.text, ("pool", "namespace", "job")))
    range_name = visit.text("range") if visit.text("range") in RANGES else default_range(selection)
    phase = visit.text("phase") if visit.text("phase") in PHASES else "total"
    chosen = RANGES[range_name]
    end = max((source.now for source in selection.sources), default=time.time())
    window = chosen.ending(end)
    spread, waited = percentiles.spread(selection, window), queues(selection, window)
    clock = {"times": list(window.starts), "step": window.step}
    crowds = [(label, summary) for label, summary in zip(CROWD_LABELS, spread.crowds, strict=True) if summary.size]
    depth = [
        {"reason": reason, "label": reason_label(reason), "copies": [round(mean, 3) for mean in means]}
        for reason, means in waited.depth.items()
    ]
    jobs = [(job_label(names, waited.jobs), seconds) for names, seconds in waited.jobs]
    reasons = waited.reasons[:MOST_ROWS]
    unmeasured = AllocationRecord.objects.filter(source__in=selection.sources, sampled=False)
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
        "unknown_source": bool(visit.text("source")) and not selection.sources,
        "unsure": any(source.stale for source in selection.sources),
        "behind": unmeasured.filter(started_at__lt=time.time() - OVERDUE).exists(),
        "pools": NodeRecord.objects.exclude(pool="").order_by("pool").values_list("pool", flat=True).distinct()[:200],
        **still_waiting(selection),
    }


def default_range(selection: Selection) -> str:
    """An import is usually minutes long, and a new source minutes old."""
    end = max((source.now for source in selection.sources), default=0)
    for name, shorter in (("24h", "6h"), ("6h", "1h")):
        span = end - RANGES[name].length, end - RANGES[shorter].length
        if any(Selection([source]).samples(*span).exists() for source in selection.sources):
            return name
    return "1h"


def job_label(names: tuple[str, str, str], shown: list[tuple[tuple[str, str, str], float]]) -> str:
    """The source and namespace are given only where they tell two jobs apart."""
    namesakes = [other for other, _ in shown if other[2] == names[2]]
    telling = [names[part] for part in (0, 1) if len({other[part] for other in namesakes}) > 1]
    return f"{names[2]} ({', '.join(telling)})" if telling else names[2]


def still_waiting(selection: Selection) -> Context:
    """These have no sample yet, and may be the worst of all."""
    if selection.names_work:
        waits = selection.among(WaitRecord.objects.filter(ended_at=None))
        copies = waits.aggregate(copies=Sum("count"))["copies"]
        oldest = list(waits.order_by("waiting_since", "id").values_list("id", flat=True)[:5])
    else:
        tallies = Tally.objects.filter(selection.in_pool, source__in=selection.sources)
        copies = tallies.aggregate(copies=Sum("copies"))["copies"]
        oldest = [old.id for old in sorted(oldest_waits(selection, 5), key=lambda old: (-old.age, old.id))[:5]]
    rows = explained(queries.waits().filter(pk__in=oldest).order_by("waiting_since", "id"))
    clocks = {source.pk: source.now for source in selection.sources}
    return {"copies": copies or 0, "oldest": sorted(rows, key=lambda wait: wait.waiting_since - clocks[wait.source_id])}


urlpatterns = [
    path("delays/", delays, name="delays"),
    path(plotly_script.ROUTE, plotly_script.script, name="plotly"),
    path("nodes/<id:pk>/starts/", node_chart.starts, name="node-starts"),
]
