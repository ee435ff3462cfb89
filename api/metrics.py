"""Serves Prometheus metrics. Each scrape reads them from the database, so every web process gives the same answer."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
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

MOST_POOLS, MOST_NODES = 200, 500  # These bounds apply to each source.
GAUGES = {
    "source_up": ("1 while the source's data is current, 0 while it is stale.", ()),
    "source_last_heard_timestamp_seconds": ("When the source was last heard from.", ()),
    "waiting_copies": ("Copies that are waiting.", ("pool", "reason")),
    "oldest_wait_seconds": ("Age of the longest unbroken wait that now has this reason.", ("reason",)),
    "node_starting_allocations": ("Allocations that are starting on the node.", ("pool", "node")),
    "ready_nodes": ("Nodes that take work.", ("pool",)),
    "demand_copies": ("Waiting copies that more nodes would let run.", ("pool",)),
    "demand_nodes": ("Additional nodes that would hold those copies. Absent if unknown.", ("pool",)),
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
        return pool if pool in named else totals.OTHER_POOLS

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


def gauges(viewer: Viewer, sources: Sequence[Source]) -> Iterator[Metric]:
    sums: defaultdict[str, defaultdict[tuple[str, ...], float]] = defaultdict(lambda: defaultdict(float))
    for source in sources:
        for name, labels, value in (*freshness(source), *(() if source.stale else current_load(viewer, source))):
            sums[name][source.name, *map(str, labels)] += value
    for name, (meaning, label_names) in GAUGES.items():
        family = GaugeMetricFamily(f"whywait_{name}", meaning, labels=["source", *label_names])
        for labels, value in sorted(sums[name].items()):
            family.add_metric(labels, value)
        yield family


def delays(viewer: Viewer, sources: Sequence[Source]) -> Metric:
    meaning = "Time that allocations spent in each phase before they ran."
    family = HistogramMetricFamily("whywait_delay_seconds", meaning, labels=["source", "pool", "phase"])
    for labels, histogram in queries.delay_histograms(viewer, sources).items():
        buckets = zip(map(floatToGoString, totals.BOUNDS), accumulate(histogram.counts), strict=True)
        family.add_metric(labels, list(buckets), histogram.seconds)
    return family


def failures(viewer: Viewer, sources: Sequence[Source]) -> Metric:
    family = CounterMetricFamily("whywait_failures", "Allocations that failed or were lost.", labels=["source"])
    for name, count in queries.failure_counts(viewer, sources).items():
        family.add_metric([name], count)
    return family


class Scrape:
    def __init__(self, viewer: Viewer, sources: Sequence[Source]) -> None:
        self.viewer, self.sources = viewer, sources

    def collect(self) -> list[Metric]:
        return [
            *gauges(self.viewer, self.sources),
            delays(self.viewer, self.sources),
            failures(self.viewer, self.sources),
        ]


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
