"""Reads the figures that Prometheus scrapes. Nothing here writes to the database."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from django.db.models import Count

from dashboard.common.viewer import Viewer
from dashboard.delays import totals
from dashboard.delays.models import DelayTotal, FailureTotal
from dashboard.delays.oldest import oldest_waits
from dashboard.delays.queries.demand import Demand, demand_of
from dashboard.delays.selection import Selection
from dashboard.facts import GONE, READY
from dashboard.ledger.models import NodeRecord, Source
from dashboard.ledger.querysets import unindexed, waiting_copies


class SourceLoad(NamedTuple):
    ready_nodes: Counter[str]  # Every pool that has, or had, a node is a key.
    waiting: list[tuple[str, str, int]]  # Each item is a pool, a reason and the copies that wait.
    demand: list[Demand]
    oldest_waits: dict[str, float]  # This maps each reason to the age of its oldest wait.
    busiest_nodes: list[tuple[str, str, int]]  # Each item is a pool, a node's name and the number starting there.


class DelayHistogram(NamedTuple):
    counts: list[int]  # There is one count for each of `totals.BOUNDS`, and they are not cumulative.
    seconds: float


def load_of(viewer: Viewer, source: Source, most_nodes: int) -> SourceLoad:
    nodes = viewer.shared(NodeRecord.objects.filter(source=source))
    ready: Counter[str] = Counter()
    for pool, state, count in nodes.values_list("pool", "state").annotate(Count("id")):
        ready[pool] += count if state == READY else 0
    # Without the source's index, SQLite stays on the index that is already in this order.
    listed = viewer.shared(NodeRecord.objects.alias(origin=unindexed("source")).filter(origin=source.pk), "origin")
    busiest = listed.exclude(state=GONE).order_by("-starting", "-held", "name", "id")[:most_nodes]
    return SourceLoad(
        ready_nodes=ready,
        waiting=list(waiting_copies(viewer, source, "pool", "reason").values_list("pool", "reason", "total")),
        demand=demand_of(viewer, source),
        oldest_waits={
            wait.reason: wait.age for wait in sorted(oldest_waits(Selection([source]).visible_to(viewer), 1))
        },
        busiest_nodes=list(busiest.values_list("pool", "name", "starting")),
    )


def delay_histograms(viewer: Viewer, sources: Sequence[Source]) -> dict[tuple[str, ...], DelayHistogram]:
    """Returns a histogram for each source name, pool and phase."""
    counts: defaultdict[tuple[str, ...], list[int]] = defaultdict(lambda: [0] * len(totals.BOUNDS))
    seconds: defaultdict[tuple[str, ...], float] = defaultdict(float)
    rows = viewer.visible(DelayTotal.objects.filter(source__in=sources)).order_by("id")
    for source, pool, phase, bucket, count, spent in rows.values_list(
        "source__name", "pool", "phase", "bucket", "count", "seconds"
    ):
        counts[source, pool, phase][bucket] = count
        seconds[source, pool, phase] += spent
    return {labels: DelayHistogram(counts[labels], seconds[labels]) for labels in sorted(counts)}


def failure_counts(viewer: Viewer, sources: Sequence[Source]) -> dict[str, int]:
    """Returns how many failures each source has ever had, by its name. These totals are not kept for a team."""
    if viewer.restricted:
        return {}
    counts = dict(viewer.visible(FailureTotal.objects.filter(source__in=sources)).values_list("source", "count"))
    return {source.name: counts.get(source.pk, 0) for source in sources}
