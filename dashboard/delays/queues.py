"""Reads queue depth and time lost from `Depth`. A wait that is still open counts up to its source's current time."""

from collections import Counter, defaultdict
from functools import cache
from itertools import islice
from typing import NamedTuple

from django.db.models import Case, F, FloatField, QuerySet, Sum, When

from dashboard.delays.losses import ALL_JOBS, LAST, PRESENT, digests_of
from dashboard.delays.models import Depth, Ranking
from dashboard.delays.selection import Selection, Window
from dashboard.ledger.models import Source

ROUNDING_ERROR = 0.001  # Up to this many copy-seconds are left over when floats cancel.
MOST_ROWS = 8
JOB = ("namespace", "job")
Lost = list[tuple[tuple[str, ...], float]]


class Queues(NamedTuple):
    depth: dict[str, list[float]]  # This maps a reason to the mean number of copies waiting in each step.
    reasons: list[tuple[str, float]]  # This list and the next two give the copy-seconds lost, the most first.
    pools: list[tuple[str, float]]
    jobs: list[tuple[tuple[str, str, str], float]]  # A job is named by its source, namespace and name.
    ranked_at: float | None  # This is None unless a stored ranking of the jobs was used.


def rows_of(source: Source, selection: Selection, window: Window, *, by_job: bool = False) -> QuerySet[Depth]:
    """Selects the current numbers of waiting copies, and every change since the window's start.

    It takes the widest sums that fit the selection, unless `by_job` asks for each job's own rows.
    """
    names = {name: value for name in ("pool", "namespace", "job") if (value := getattr(selection, name))}
    if not (by_job := by_job or bool(selection.job)):
        names |= {"job": ALL_JOBS} if selection.names_work else {"namespace": "", "job": ""}
    # SQLite would use the index only up to `by_job` if that were compared as a bare boolean.
    rows = Depth.objects.filter(source=source, span__in=[PRESENT, window.span], by_job__in=[by_job])
    rows = selection.viewer.visible(rows)
    if selection.job:
        starts = [*range(window.start, int(max(source.now, window.end)) + 2 * window.span, window.span), LAST]
        return rows.filter(start__in=starts, digest__range=digests_of(selection.job), **names)
    return rows.filter(start__gte=window.start, **names)


def later_from(source: Source, window: Window) -> float:
    """Returns the time from which changes lie after the window. One that ends in the past ends on a whole step."""
    return window.end if window.past and window.end < source.now else LAST


def depth_of(source: Source, selection: Selection, window: Window) -> dict[str, list[float]]:
    """Returns each reason's copy-seconds in each step, by undoing the changes one step at a time from now."""
    rows = rows_of(source, selection, window)
    levels: defaultdict[str, float] = defaultdict(float)
    changes: defaultdict[str, Counter[int]] = defaultdict(Counter)
    weighted_changes: defaultdict[str, Counter[int]] = defaultdict(Counter)
    cutoff = later_from(source, window)
    sums = rows.values_list("reason", "start").annotate(Sum("change"), Sum("moment"))
    for reason, start, change, weighted_change in sums:
        if start == LAST or start >= cutoff:
            levels[reason] += change if start == LAST else -change
            continue
        step = min(start // window.step * window.step, window.starts[-1])
        changes[reason][step] += change
        weighted_changes[reason][step] += weighted_change + change * (start - step)
    end, depth = min(source.now, window.end), {}
    for reason in levels.keys() | changes.keys():
        level, seconds = levels[reason], []
        for start in reversed(window.starts):
            seconds.append(level * min(max(end - start, 0), window.step) - weighted_changes[reason][start])
            level -= changes[reason][start]
        depth[reason] = [lost if lost > ROUNDING_ERROR else 0 for lost in reversed(seconds)]
    return depth


def lost_by(names: tuple[str, ...], source: Source, selection: Selection, window: Window, most: int | None) -> Lost:
    """Returns the copy-seconds lost, grouped by the columns in `names`, the most first.

    It counts the copies that wait now as if they had waited throughout, and subtracts the time before each change.
    """
    rows = rows_of(source, selection, window, by_job="job" in names)
    length = min(source.now, window.end) - window.start
    lost = Case(
        When(span=PRESENT, then=F("change") * length),
        When(start__gte=later_from(source, window), then=-F("change") * length),
        default=-F("moment") - F("change") * (F("start") - window.start),
        output_field=FloatField(),
    )
    sums = rows.values_list(*names).annotate(lost=Sum(lost)).order_by("-lost", *names)
    return [(row[:-1], row[-1]) for row in sums[:most] if row[-1] > ROUNDING_ERROR]


def lost_by_job(source: Source, selection: Selection, window: Window) -> tuple[Lost, float | None]:
    """Returns the jobs that lost the most time and, if a stored ranking was used, when that was made.

    A stored ranking covers whole namespaces up to the source's current time, so it suits no other selection.
    """
    ranking_applies = not (selection.pool or selection.job) and source.frozen_at in (None, window.end)
    if ranking_applies and (ranking := Ranking.objects.filter(source=source, length=window.length).first()):
        is_chosen = cache(lambda name: selection.namespace in ("", name) and selection.viewer.sees(source.pk, name))
        chosen = (row for row in ranking.jobs if is_chosen(row[0][0]))
        return list(islice(chosen, MOST_ROWS)), ranking.made_at
    return lost_by(JOB, source, selection, window, MOST_ROWS), None


def queues(selection: Selection, window: Window) -> Queues:
    seconds: dict[str, list[float]] = {}
    pools: defaultdict[str, float] = defaultdict(float)
    jobs, ranked = {}, []
    for source in selection.sources:
        if source.now <= window.start:
            continue
        for reason, steps in depth_of(source, selection, window).items():
            seconds[reason] = [sum(pair) for pair in zip(steps, seconds.get(reason, [0] * len(steps)), strict=True)]
        for (pool,), lost in lost_by(("pool",), source, selection, window, 1000):
            pools[pool] += lost
        worst, ranked_at = lost_by_job(source, selection, window)
        ranked += [ranked_at] if ranked_at else []
        for (namespace, job), lost in worst:
            jobs[source.name, namespace, job] = lost
    reasons = Counter({reason: sum(steps) for reason, steps in seconds.items() if any(steps)}).most_common()
    lengths = [min(max(window.end - start, ROUNDING_ERROR), window.step) for start in window.starts]
    return Queues(
        {
            reason: [lost / length for lost, length in zip(seconds[reason], lengths, strict=True)]
            for reason, _ in reasons
        },
        list(reasons),
        list(Counter(pools).most_common(MOST_ROWS)),
        list(Counter(jobs).most_common(MOST_ROWS)),
        min(ranked, default=None),
    )
