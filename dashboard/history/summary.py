"""Sums up a window in sentences that can be pasted into an incident report."""

from math import ceil

from dashboard.explain.reasons import USUAL
from dashboard.facts import Reason
from dashboard.history.queries import Review
from dashboard.wording import clock_time, counted, duration, hours, precise

FULL = 0.8  # A pool is mentioned if at least this share of it was reserved.
MEASURE_NAMES = {"memory": "memory", "cpu": "CPU", "millicores": "CPU", "copies": "copies"}


def summary_of(review: Review) -> str:
    return " ".join(filter(None, (about_waits(review), about_room(review), about_starts(review))))


def about_waits(review: Review) -> str:
    waiting, period = review.waiting, review.period
    when = f"In the {duration(round(period.length))} from {clock_time(period.since)}"
    if not waiting.total:
        return f"{when}, no wait was recorded."
    (reason, for_reason), (job, by_job) = waiting.lost["reason"][0], waiting.lost["job"][0]
    about = "about " if waiting.approximate else ""
    return (
        f"{when}, the queue peaked at {about}{counted(ceil(waiting.peak.copies), 'copy', 'copies')} "
        f"({clock_time(waiting.peak.time)}), and copies waited {about}{hours(waiting.total)} in all. "
        f"The main reason was “{USUAL[Reason(reason)].label}” ({for_reason / waiting.total:.0%}), "
        f"and {job} waited most ({by_job / waiting.total:.0%})."
    )


def about_room(review: Review) -> str:
    """Describes the full pool in which most time was lost. Means over the window would hide a short-lived holder."""
    lost = dict(review.waiting.lost["pool"])
    full = [use for use in review.pools_at_worst if use.fullest >= FULL and (use.pool in lost or "" in lost)]
    if not full:
        return ""
    use = max(full, key=lambda use: lost.get(use.pool, 0))
    largest, total = use.means[0], sum(getattr(mean, use.measure) for mean in use.means)
    where = f"pool {use.pool}" if use.pool else use.source
    share, when = getattr(largest, use.measure) / total, clock_time(review.waiting.worst_time)
    return (
        f"At {when}, work in {where} had reserved {use.fullest:.0%} of the ready nodes' {MEASURE_NAMES[use.measure]}, "
        f"and {largest.name or 'other work'} held {share:.0%} of that."
    )


def about_starts(review: Review) -> str:
    total, failures = review.spread.phases["total"], review.failures.total
    failed = f"{counted(failures, 'allocation')} failed." if failures else ""
    if not total.size:
        return failed
    earlier = review.before.total if review.before else None
    against = f", against {precise(earlier.p95)} in the window before" if earlier and earlier.size else ""
    return f"The p95 of {counted(total.size, 'start')} was {precise(total.p95)}{against}. {failed}".strip()
