"""Queue depth and time lost, read from `Depth`. Waits that are still open count up to their source's present."""

from collections import Counter, defaultdict
from typing import NamedTuple

from django.db.models import Case, F, FloatField, QuerySet, Sum, When

from dashboard.delays.losses import LAST, PRESENT, digests_of
from dashboard.delays.models import Depth, Ranking
from dashboard.delays.selection import Selection, Window
from dashboard.ledger.models import Source

NOISE = 0.001  # Copy-seconds that are left over when floats cancel.
MOST_ROWS = 8
JOB = ("namespace", "job")
Lost = list[tuple[tuple[str, ...], float]]


class Queues(NamedTuple):
    depth: dict[str, list[float]]  # For each reason, the mean number of copies waiting in each step.
    reasons: list[tuple[str, float]]  # These three are copy-seconds, the most first.
    pools: list[tuple[str, float]]
    jobs: list[tuple[tuple[str, str, str], float]]  # By source, namespace and job.
    ranked_at: float | None  # When the jobs were ranked, unless it was just now.


def rows_of(source: Source, selection: Selection, window: Window, *, by_job: bool) -> QuerySet[Depth]:
    """The present numbers, and every change since the window's start."""
    names = {name: value for name in ("pool", "namespace", "job") if (value := getattr(selection, name))}
    # A bare boolean would end SQLite's use of the index there.
    rows = Depth.objects.filter(source=source, span__in=[PRESENT, window.span], by_job__in=[by_job])
    if selection.job:
        starts = [*range(window.start, int(window.end) + 2 * window.span, window.span), LAST]
        return rows.filter(start__in=starts, digest__range=digests_of(selection.job), **names)
    return rows.filter(start__gte=window.start, **names)


def depth_of(source: Source, selection: Selection, window: Window) -> dict[str, list[float]]:
    """Copy-seconds in each step, found by undoing the changes one step at a time from the present."""
    rows = rows_of(source, selection, window, by_job=selection.names_work)
    levels: defaultdict[str, float] = defaultdict(float)
    changes: defaultdict[str, Counter[int]] = defaultdict(Counter)
    moments: defaultdict[str, Counter[int]] = defaultdict(Counter)
    sums = rows.values_list("reason", "start").annotate(Sum("change"), Sum("moment"))
    for reason, start, change, moment in sums:
        if start == LAST:
            levels[reason] = change
            continue
        step = min(start // window.step * window.step, window.starts[-1])
        changes[reason][step] += change
        moments[reason][step] += moment + change * (start - step)
    end, depth = min(source.now, window.end), {}
    for reason in levels.keys() | changes.keys():
        level, seconds = levels[reason], []
        for start in reversed(window.starts):
            seconds.append(level * min(max(end - start, 0), window.step) - moments[reason][start])
            level -= changes[reason][start]
        depth[reason] = [lost if lost > NOISE else 0 for lost in reversed(seconds)]
    return depth


def lost_by(names: tuple[str, ...], source: Source, selection: Selection, window: Window, most: int) -> Lost:
    """As if what waits now had waited throughout, less the time before each change."""
    rows = rows_of(source, selection, window, by_job=selection.names_work or "job" in names)
    lost = Case(
        When(span=PRESENT, then=F("change") * (min(source.now, window.end) - window.start)),
        default=-F("moment") - F("change") * (F("start") - window.start),
        output_field=FloatField(),
    )
    sums = rows.values_list(*names).annotate(lost=Sum(lost)).order_by("-lost", *names)
    return [(row[:-1], row[-1]) for row in sums[:most] if row[-1] > NOISE]


def lost_by_job(source: Source, selection: Selection, window: Window) -> tuple[Lost, float | None]:
    """A stored ranking is of all the source's work, up to its own present."""
    suits = not (selection.pool or selection.names_work) and source.frozen_at in (None, window.end)
    if suits and (ranking := Ranking.objects.filter(source=source, length=window.length).first()):
        return ranking.jobs, ranking.made_at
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
    lengths = [min(max(window.end - start, NOISE), window.step) for start in window.starts]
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
