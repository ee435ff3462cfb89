"""Reads estimates, and their record, for a viewer."""

import time
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from django.db.models import Count, F, Q
from django.db.models.functions import Abs

from dashboard.common.viewer import Viewer
from dashboard.estimates.forecasts import OUT_OF_DATE, TOO_OLD, Forecast, load_forecast, not_passed
from dashboard.estimates.models import EstimateSample, ForecastRecord
from dashboard.estimates.queues import is_estimated
from dashboard.facts import Reason, Verdict
from dashboard.ledger.models import Source, WaitRecord
from dashboard.ledger.models.waits import StartEstimate
from dashboard.limits.models import Ticket

RETRY_WITHIN = 3  # A scheduler acts on its timer within this many seconds, nine times in ten.
RETRY_OVERDUE = 15
NOT_CLEARING = {
    Verdict.NEEDS_ACTION.value: "There is no estimate, because it needs a person.",
    Verdict.UNKNOWN.value: "There is no estimate, because it is not known whether it clears.",
}


class EstimateRecord(NamedTuple):
    scored: int
    within_p50: float | None
    within_p90: float | None
    median_error: float | None


def add_estimates(waits: Iterable[WaitRecord]) -> None:
    """Gives each open wait its estimate or the reason that it has none. The caller has checked who may see them."""
    waits = [wait for wait in waits if wait.ended_at is None]
    if not waits:
        return
    estimated = [wait for wait in waits if is_estimated(wait.reason, wait.verdict)]
    stored = ForecastRecord.objects.filter(
        source__in={wait.source_id for wait in estimated},
        reason__in={wait.reason for wait in estimated},
        pool__in={"", *(wait.pool for wait in estimated)},
    )
    versions = {row[:3]: row[3:] for row in stored.values_list("source", "reason", "pool", "id", "stored_at")}
    for wait in waits:
        # A pool has a queue of its own only while it has nodes, so a wait may be in either of two forecasts.
        own = filter(None, (versions.get((wait.source_id, wait.reason, pool)) for pool in (wait.pool, "")))
        found = estimate_of(wait, (load_forecast(*version) for version in own))
        wait.estimate, wait.no_estimate = (None, found) if isinstance(found, str) else (found, None)


def estimate_of(wait: WaitRecord, forecasts: Iterable[Forecast]) -> StartEstimate | str:
    now = wait.source.now
    if not is_estimated(wait.reason, wait.verdict):
        return NOT_CLEARING[wait.verdict]
    if wait.source.stale:
        return "There is no estimate, because its source is stale."
    if wait.due_at:
        if now > wait.due_at + RETRY_OVERDUE:
            return "There is no estimate, because the next try is overdue."
        bounds = not_passed(wait.due_at, wait.due_at + RETRY_WITHIN, now)
        return StartEstimate(*bounds, None, "Based on the time that the scheduler has set for the next try.")
    for forecast in forecasts:
        if forecast.covers(wait.pk, wait.work.priority or 0) and now < forecast.made_at + TOO_OLD:
            if (entry := forecast.entry_for(wait.pk, wait.work.priority or 0)) is None:
                return NOT_CLEARING.get(wait.verdict, "There is too little history for an estimate.")
            if now < forecast.made_at + max(OUT_OF_DATE, entry.p90):
                return forecast.estimate(entry, now)
    return "An estimate has not been worked out yet."


def estimates_at_gate(tickets: Collection[Ticket]) -> dict[int, StartEstimate]:
    """Returns the estimates of those waiting tickets that have one, by id, with one query for them all."""
    if not tickets:
        return {}
    stored = ForecastRecord.objects.filter(source__in={t.source_id for t in tickets}, reason=Reason.LIMIT)
    now, found = time.time(), dict[int, StartEstimate]()
    for version in stored.filter(stored_at__gt=now - OUT_OF_DATE).values_list("id", "stored_at"):
        forecast = load_forecast(*version)
        found |= {t.pk: forecast.estimate(entry, now) for t in tickets if (entry := forecast.tickets.get(t.pk))}
    return found


def record_of(
    viewer: Viewer,
    sources: Sequence[Source],
    since: float | None,
    until: float | None,
    *,
    pool: str = "",
    namespace: str = "",
    job: str = "",
) -> EstimateRecord:
    """Scores the sampled estimates that were made in a window, and whose work has since started."""
    samples = viewer.shared(EstimateSample.objects.filter(source__in=sources, waited__isnull=False))
    samples = samples.filter(viewer.granted("wait__work__namespace"), made_at__gte=since or 0)
    named = {"wait__pool": pool, "wait__work__namespace": namespace}
    samples = samples.filter(**{column: name for column, name in named.items() if name})
    samples = samples.filter(Q(wait__work__job=job) | Q(wait__work__parent=job)) if job else samples
    samples = samples if until is None else samples.filter(made_at__lt=until)
    sums = samples.aggregate(
        all=Count("id"),
        p50_hits=Count("id", filter=Q(waited__lte=F("p50"))),
        p90_hits=Count("id", filter=Q(waited__lte=F("p90"))),
    )
    if not (count := sums["all"]):
        return EstimateRecord(0, None, None, None)
    errors = samples.annotate(error=Abs(F("waited") - F("p50"))).order_by("error").values_list("error", flat=True)
    middle = next(iter(errors[(count - 1) // 2 : (count + 1) // 2]), None)
    return EstimateRecord(count, sums["p50_hits"] / count, sums["p90_hits"] / count, middle)
