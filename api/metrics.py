"""Serves Prometheus metrics. Each scrape reads them from the database, so every web process gives the same answer."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from django.http import HttpResponse
from django.urls import path
from drf_spectacular.utils import extend_schema
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString
from rest_framework.negotiation import BaseContentNegotiation
from rest_framework.request import Request
from rest_framework.views import APIView

from api.common.authentication import viewer_of
from api.common.selection import sources_for
from dashboard.common.viewer import Viewer
from dashboard.delays import totals
from dashboard.delays.queries import metrics as queries
from dashboard.delays.queries.demand import Demand
from dashboard.facts import Reason
from dashboard.ledger.models import Source

MOST_POOLS, MOST_NAMESPACES, MOST_NODES = 200, 200, 500  # These bounds apply to each source.
GAUGES = {
    "source_up": ("1 while the source's data is current, 0 while it is stale.", ()),
    "source_last_heard_timestamp_seconds": ("When the source was last heard from.", ()),
    "waiting_copies": ("Copies that are waiting.", ("pool", "reason")),
    "oldest_wait_seconds": ("Age of the longest unbroken wait that now has this reason.", ("reason",)),
    "node_starting_allocations": ("Allocations that are starting on the node.", ("pool", "node")),
    "ready_nodes": ("Nodes that take work.", ("pool",)),
    "demand_copies": ("Waiting copies that more nodes would let run.", ("pool",)),
    "demand_nodes": ("Additional nodes that would hold those copies. Absent if unknown.", ("pool",)),
    "namespace_waiting_copies": ("Copies that are waiting in the namespace.", ("namespace", "reason")),
    "namespace_oldest_wait_seconds": ("Age of the namespace's longest wait with this reason.", ("namespace", "reason")),
}
Reading = tuple[str, Sequence[str], float]  # This is a gauge, its labels after the source, and its value.


def freshness(source: Source) -> Iterator[Reading]:
    yield "source_up", (), not source.stale
    if source.last_heard_at is not None:
        yield "source_last_heard_timestamp_seconds", (), source.last_heard_at


def current_load(viewer: Viewer, source: Source) -> Iterator[Reading]:
    """A pool that has, or had, a node reads zero when idle, so that only a stale source leaves a gap."""
    load = queries.load_of(viewer, source, MOST_NODES)
    ready = load.ready_nodes
    # Pools with nodes come first, so that a flood of mistyped names cannot push them out.
    pools = [*sorted(ready), *sorted({pool for pool, *_ in load.waiting} - ready.keys())] or [""]
    named = set(pools[:MOST_POOLS])

    def label(pool: str) -> str:
        return pool if pool in named else totals.OTHER

    wanted = {row.pool: row for row in load.demand}
    for pool in pools:
        row = wanted.get(pool, Demand(source.name, pool))
        yield "waiting_copies", (label(pool), Reason.CAPACITY), 0
        yield "ready_nodes", (label(pool),), ready[pool]
        yield "demand_copies", (label(pool),), row.waiting
        if row.nodes_wanted is not None and pool in named:
            yield "demand_nodes", (pool,), row.nodes_wanted
    for pool, reason, copies in load.waiting:
        yield "waiting_copies", (label(pool), reason), copies
    for reason, age in ({Reason.CAPACITY.value: 0.0} | load.oldest_waits).items():
        yield "oldest_wait_seconds", (reason,), age
    for pool, name, starting in load.busiest_nodes:
        yield "node_starting_allocations", (label(pool), name), starting


def namespace_load(viewer: Viewer, source: Source, known: Iterable[str]) -> Iterator[Reading]:
    """A known namespace reads zero when idle. Past the bound, those with the most waiting are the ones named."""
    queues = queries.namespace_queues(viewer, source)
    copies = Counter(dict.fromkeys(known, 0))
    for queue in queues:
        copies[queue.namespace] += queue.copies
    named = set(sorted(copies, key=lambda name: (-copies[name], name))[:MOST_NAMESPACES])
    oldest = {(namespace, Reason.CAPACITY.value): 0.0 for namespace in named}
    for labels in oldest:
        yield "namespace_waiting_copies", labels, 0
    for queue in queues:
        labels = queue.namespace if queue.namespace in named else totals.OTHER, queue.reason
        oldest[labels] = max(oldest.get(labels, 0), queue.oldest_wait)
        yield "namespace_waiting_copies", labels, queue.copies
    for labels, age in oldest.items():
        yield "namespace_oldest_wait_seconds", labels, age


def gauges(readings: Mapping[str, Iterable[Reading]]) -> Iterator[Metric]:
    """Takes the readings by the name of their source, and sums those that have the same labels."""
    sums: defaultdict[str, defaultdict[tuple[str, ...], float]] = defaultdict(lambda: defaultdict(float))
    for source, of_source in readings.items():
        for name, labels, value in of_source:
            sums[name][source, *map(str, labels)] += value
    for name, (meaning, label_names) in GAUGES.items():
        family = GaugeMetricFamily(f"whywait_{name}", meaning, labels=["source", *label_names])
        for labels, value in sorted(sums[name].items()):
            family.add_metric(labels, value)
        yield family


def histogram(
    name: str, meaning: str, label_names: Sequence[str], values: Mapping[tuple[str, ...], queries.DelayHistogram]
) -> Metric:
    family = HistogramMetricFamily(f"whywait_{name}", meaning, labels=["source", *label_names])
    for labels, value in values.items():
        buckets = zip(map(floatToGoString, totals.BOUNDS), accumulate(value.counts), strict=True)
        family.add_metric(labels, list(buckets), value.seconds)
    return family


def counter(name: str, meaning: str, label_names: Sequence[str], values: Mapping[tuple[str, ...], int]) -> Metric:
    family = CounterMetricFamily(f"whywait_{name}", meaning, labels=["source", *label_names])
    for labels, count in sorted(values.items()):
        family.add_metric(labels, count)
    return family


class Scrape:
    def __init__(self, viewer: Viewer, sources: Sequence[Source]) -> None:
        self.viewer, self.sources = viewer, sources

    def collect(self) -> Iterator[Metric]:
        viewer, sources = self.viewer, self.sources
        namespace_failures = queries.namespace_failures(viewer, sources)
        readings = {source.name: list(freshness(source)) for source in sources}
        for source in (source for source in sources if not source.stale):
            known = [namespace for name, namespace in namespace_failures if name == source.name]
            readings[source.name] += [*current_load(viewer, source), *namespace_load(viewer, source, known)]
        yield from gauges(readings)

        meaning = "Time that allocations spent in each phase before they ran."
        yield histogram("delay_seconds", meaning, ["pool", "phase"], queries.delay_histograms(viewer, sources))
        meaning, delays = "Time until the namespace's allocations ran.", queries.namespace_histograms(viewer, sources)
        yield histogram("namespace_delay_seconds", meaning, ["namespace"], delays)

        meaning = "Allocations that failed or were lost."
        yield counter("failures", meaning, [], queries.failure_counts(viewer, sources))
        yield counter("namespace_failures", meaning, ["namespace"], namespace_failures)


class IgnoreAcceptHeader(BaseContentNegotiation):
    """Scrapers do not accept JSON, but the JSON renderer is still needed for errors."""

    def select_renderer(self, request: Request, renderers: Any, format_suffix: str | None = None) -> Any:
        return renderers[0], renderers[0].media_type


class Metrics(APIView):
    per_source = True
    content_negotiation_class = IgnoreAcceptHeader

    @extend_schema(exclude=True)
    def get(self, request: Request) -> HttpResponse:
        text = generate_latest(Scrape(viewer_of(request), sources_for(request)))
        return HttpResponse(text, content_type="text/plain; version=0.0.4; charset=utf-8")


urlpatterns = [path("metrics", Metrics.as_view(), name="metrics")]
