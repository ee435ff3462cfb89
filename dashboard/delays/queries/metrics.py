"""Reads the figures that Prometheus scrapes. Nothing here writes to the database."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from django.db.models import Count, Min, OuterRef, QuerySet, Subquery, Sum

from dashboard.common.viewer import Viewer
from dashboard.delays import totals
from dashboard.delays.models import Total
from dashboard.delays.oldest import oldest_waits
from dashboard.delays.queries.demand import Demand, demand_of
from dashboard.delays.selection import Selection
from dashboard.facts import GONE, READY
from dashboard.ledger.models import GroupTally, NodeRecord, Source, WaitRecord
from dashboard.ledger.querysets import TALLY_RANK, unindexed, waiting_copies


class SourceLoad(NamedTuple):
    ready_nodes: Counter[str]  # Every pool that has, or had, a node is a key.
    waiting: list[tuple[str, str, int]]  # Each item is a pool, a reason and the copies that wait.
    demand: list[Demand]
    oldest_waits: dict[str, float]  # This maps each reason to the age of its oldest wait.
    busiest_nodes: list[tuple[str, str, int]]  # Each item is a pool, a node's name and the number starting there.


class NamespaceQueue(NamedTuple):
    namespace: str
    reason: str
    copies: int
    oldest_wait: float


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


def namespace_queues(viewer: Viewer, source: Source) -> list[NamespaceQueue]:
    """Sums the tallies, and looks up the oldest wait of each in an index, so that it need not read the queue."""
    tallies = viewer.visible(GroupTally.objects.filter(source=source)).alias(rank=TALLY_RANK)
    alike = {column: OuterRef(column) for column in ("source", "reason", "rank", "namespace")}
    oldest = WaitRecord.objects.filter(ended_at=None, **alike).order_by("waiting_since").values("waiting_since")[:1]
    sums = tallies.values_list("namespace", "reason").annotate(total=Sum("copies"), since=Min(Subquery(oldest)))
    now = source.now
    return [NamespaceQueue(name, reason, copies, max(now - since, 0)) for name, reason, copies, since in sums]


def _histograms(rows: QuerySet[Any], *columns: str) -> dict[tuple[str, ...], DelayHistogram]:
    counts: defaultdict[tuple[str, ...], list[int]] = defaultdict(lambda: [0] * len(totals.BOUNDS))
    seconds: defaultdict[tuple[str, ...], float] = defaultdict(float)
    for row in rows.order_by("id").values_list("source__name", *columns, "bucket", "count", "seconds"):
        labels, (bucket, count, spent) = row[:-3], row[-3:]
        counts[labels][bucket] = count
        seconds[labels] += spent
    return {labels: DelayHistogram(counts[labels], seconds[labels]) for labels in sorted(counts)}


def _totals(viewer: Viewer, sources: Sequence[Source], metric: Total.Metric) -> QuerySet[Total]:
    """Hides from a team the sums over several namespaces, although one of its patterns may match their labels."""
    rows = viewer.visible(Total.objects.filter(source__in=sources, metric=metric))
    return rows.exclude(namespace__in=["", totals.OTHER]) if viewer.restricted else rows


def delay_histograms(viewer: Viewer, sources: Sequence[Source]) -> dict[tuple[str, ...], DelayHistogram]:
    """Returns a histogram for each source name, pool and phase."""
    return _histograms(_totals(viewer, sources, Total.Metric.DELAYS), "pool", "phase")


def namespace_histograms(viewer: Viewer, sources: Sequence[Source]) -> dict[tuple[str, ...], DelayHistogram]:
    """Returns a histogram of the total delay for each source name and namespace."""
    return _histograms(_totals(viewer, sources, Total.Metric.NAMESPACE_DELAYS), "namespace")


def namespace_failures(viewer: Viewer, sources: Sequence[Source]) -> dict[tuple[str, ...], int]:
    """Returns a count for each source name and namespace in which something has started or failed."""
    rows = _totals(viewer, sources, Total.Metric.NAMESPACE_FAILURES)
    return {(source, name): count for source, name, count in rows.values_list("source__name", "namespace", "count")}


def failure_counts(viewer: Viewer, sources: Sequence[Source]) -> dict[tuple[str, ...], int]:
    """Returns how many failures each source has ever had, by its name. These totals are not kept for a team."""
    if viewer.restricted:
        return {}
    counts = dict(_totals(viewer, sources, Total.Metric.FAILURES).values_list("source", "count"))
    return {(source.name,): counts.get(source.pk, 0) for source in sources}
