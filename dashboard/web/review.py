"""Lays out the parts of the Delays page that only a window read in detail has."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from dashboard.common.moments import rfc3339
from dashboard.delays.selection import Selection
from dashboard.history import queries
from dashboard.history.queries import Review
from dashboard.history.reserved import MeanHeld, PoolUse
from dashboard.history.summary import MEASURE_NAMES, summary_of
from dashboard.web import charts
from dashboard.web.charts import Chart, Clock
from dashboard.web.downloads import csv_query
from dashboard.web.pages import Context, PageRequest
from dashboard.wording import hours, precise

MOST_POOLS, MOST_HOLDERS = 4, 12
MOST_CHANGES, MOST_MARKS = 200, 40
STACKS = ("job", "namespace")


class PoolChart(NamedTuple):
    use: PoolUse
    measure: str
    chart: Chart


class HeldInPool(NamedTuple):
    use: PoolUse
    held: float
    capacity: float | None
    unit: str
    holders: list[MeanHeld]


def stacking(request: PageRequest) -> dict[str, str]:
    stack = request.text("stack")
    return {"stack": stack if stack in STACKS else STACKS[0], "measure": request.text("measure")}


def clock_of(review: Review) -> Clock:
    period, numbered = review.period, list(enumerate(review.changes[:MOST_CHANGES], 1))
    marked = (
        numbered if len(numbered) <= MOST_MARKS else [each for each in numbered if each[1].kind != "job"][:MOST_MARKS]
    )
    return {
        "times": period.edges[:-1],
        "step": period.step,
        "end": period.until,
        "moments": [peak.time for peak in review.waiting.peaks],
        "changes": [{"number": number, **change._asdict()} for number, change in marked],
    }


def pool_chart(clock: Clock, use: PoolUse) -> PoolChart:
    holders = [{"name": name, "amounts": amounts} for name, amounts in use.holders]
    data = {"holders": holders, "capacity": use.capacity, "unit": use.unit}
    return PoolChart(use, MEASURE_NAMES[use.measure], Chart("reserved", clock | data, [], ()))


def reserved_rows(review: Review) -> Iterator[tuple[Any, ...]]:
    times = list(map(rfc3339, review.period.edges[:-1]))
    for use in review.pools:
        for name, amounts in use.holders:
            for step, (time, amount) in enumerate(zip(times, amounts, strict=True)):
                capacity = use.capacity[step] if use.capacity else None
                yield time, use.source, use.pool, name or "other work", amount, capacity, use.unit


def comparison(review: Review) -> list[tuple[str, str, str]]:
    """Returns each figure's label, its value, and its value in the window before if that is known."""
    now = queries.EarlierWindow(review.waiting, review.spread.phases["total"], review.failures.total)
    values = [
        (f"{each.waiting.peak.copies:,.0f}", hours(each.waiting.total), precise(each.total.p95), f"{each.failures:,}")
        if each
        else ("",) * 4
        for each in (now, review.before)
    ]
    return list(
        zip(("Most waiting at once", "Time lost", "p95 until running", "Failures"), values[0], values[1], strict=True)
    )


def waits_query(request: PageRequest, waits: list[queries.ListedWait], since: float, until: float) -> str:
    named = request.filters("source", "namespace", "job", "pool", "node")
    return csv_query(named, {"since": since, "until": until}, {row.wait.work.parent for row in waits})


def review_context(request: PageRequest, review: Review, clock: Clock) -> Context:
    header = ["time", "source", "pool", "holder", "reserved", "capacity", "unit"]
    changes = ((rfc3339(change.time), change.kind, change.text) for change in review.changes)
    failures = review.failures.steps
    return {
        "review": review,
        "summary": summary_of(review),
        "comparison": comparison(review),
        "before": {"since": rfc3339(review.period.before.since), "until": rfc3339(review.period.since)},
        "waits_query": waits_query(request, review.worst, *review.period),
        "changes": review.changes[:MOST_CHANGES],
        "pool_charts": [pool_chart(clock, use) for use in review.pools[:MOST_POOLS]],
        "more_pools": review.pools[MOST_POOLS:],
        **stacking(request),
        "charts": {
            "reserved": Chart("", {}, header, reserved_rows(review)),
            "changes": Chart("", {}, ["time", "kind", "text"], changes),
            "failures": charts.over_time("failures", clock, {"counts": failures}, {"failures": failures}),
        },
    }


def moment_context(request: PageRequest, selection: Selection, at: float) -> Context:
    moment = queries.moment_of(request.viewer, selection, at, **stacking(request))
    pools = [
        HeldInPool(
            use,
            sum(getattr(mean, use.measure) for mean in use.means),
            use.capacity[0] if use.capacity else None,
            use.unit,
            use.means[:MOST_HOLDERS],
        )
        for use in moment.pools[:MOST_POOLS]
    ]
    held = ((use.source, use.pool, mean.name or "other work", *mean[1:]) for use in moment.pools for mean in use.means)
    return {
        "moment": moment,
        "held_in_pools": pools,
        "moment_query": waits_query(request, moment.waits, moment.time, moment.time),
        "charts": {"held": Chart("", {}, ["source", "pool", "holder", *MeanHeld._fields[1:]], held)},
    }
