"""Prometheus metrics. All are read from the database at each scrape, so any web process gives the same answer."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from django.db.models import Count, F, Sum
from django.http import HttpResponse
from django.urls import path
from drf_spectacular.utils import extend_schema
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString
from rest_framework.negotiation import BaseContentNegotiation
from rest_framework.request import Request
from rest_framework.views import APIView

from api.common.selection import sources_for
from api.demand import demand
from dashboard.delays import totals
from dashboard.delays.demand import Demand
from dashboard.delays.models import DelayTotal
from dashboard.delays.oldest import oldest_waits
from dashboard.delays.selection import Selection
from dashboard.facts import GONE, READY, Reason
from dashboard.ledger.models import NodeRecord, Source, Tally
from dashboard.retention.models import FailureRecord

MOST_POOLS, MOST_NODES = 200, 500  # For each source.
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
Reading = tuple[str, Sequence[str], float]  # A gauge, its labels after the source, and its value.


def freshness(source: Source) -> Iterator[Reading]:
    yield "source_up", (), not source.stale
    if source.last_heard_at is not None:
        yield "source_last_heard_timestamp_seconds", (), source.last_heard_at


def present(source: Source) -> Iterator[Reading]:
    """A pool that has, or had, a node reads zero when idle, so that only a stale source leaves a gap."""
    ready: Counter[str] = Counter()
    for pool, state, nodes in (
        NodeRecord.objects.filter(source=source).values_list("pool", "state").annotate(Count("id"))
    ):
        ready[pool] += nodes if state == READY else 0
    tallies = list(Tally.objects.filter(source=source).values_list("pool", "reason").annotate(Sum("copies")))
    # Pools with nodes come first, so that a flood of mistyped names cannot push them out.
    pools = [*sorted(ready), *sorted({pool for pool, *_ in tallies} - ready.keys())] or [""]
    named = set(pools[:MOST_POOLS])

    def label(pool: str) -> str:
        return pool if pool in named else totals.OTHER_POOLS

    wanted = {row.pool: row for row in demand(source)}
    for pool in pools:
        row = wanted.get(pool, Demand(source.name, pool))
        yield "waiting_copies", (label(pool), Reason.CAPACITY), 0
        yield "ready_nodes", (label(pool),), ready[pool]
        yield "demand_copies", (label(pool),), row.waiting
        if row.nodes_wanted is not None and pool in named:
            yield "demand_nodes", (pool,), row.nodes_wanted
    for pool, reason, copies in tallies:
        yield "waiting_copies", (label(pool), reason), copies
    oldest = {old.reason: old.age for old in sorted(oldest_waits(Selection([source]), 1))}
    for reason, age in ({Reason.CAPACITY.value: 0.0} | oldest).items():
        yield "oldest_wait_seconds", (reason,), age
    # The sum keeps SQLite on the index that is already in this order.
    nodes_now = NodeRecord.objects.alias(of=F("source") + 0).filter(of=source.pk).exclude(state=GONE)
    busiest = nodes_now.order_by("-starting", "-held", "name", "id")[:MOST_NODES]
    for pool, name, starting in busiest.values_list("pool", "name", "starting"):
        yield "node_starting_allocations", (label(pool), name), starting


def gauges(sources: Sequence[Source]) -> Iterator[Metric]:
    sums: defaultdict[str, defaultdict[tuple[str, ...], float]] = defaultdict(lambda: defaultdict(float))
    for source in sources:
        for name, labels, value in (*freshness(source), *(() if source.stale else present(source))):
            sums[name][source.name, *map(str, labels)] += value
    for name, (meaning, label_names) in GAUGES.items():
        family = GaugeMetricFamily(f"whywait_{name}", meaning, labels=["source", *label_names])
        for labels, value in sorted(sums[name].items()):
            family.add_metric(labels, value)
        yield family


def delays(sources: Sequence[Source]) -> Metric:
    counts: defaultdict[tuple[str, ...], list[int]] = defaultdict(lambda: [0] * len(totals.BOUNDS))
    seconds: defaultdict[tuple[str, ...], float] = defaultdict(float)
    rows = DelayTotal.objects.filter(source__in=sources).order_by("id")
    for row in rows.values_list("source__name", "pool", "phase", "bucket", "count", "seconds"):
        counts[row[:3]][row[3]] = row[4]
        seconds[row[:3]] += row[5]
    meaning = "Time that allocations spent in each phase before they ran."
    family = HistogramMetricFamily("whywait_delay_seconds", meaning, labels=["source", "pool", "phase"])
    for labels in sorted(counts):
        buckets = zip(map(floatToGoString, totals.BOUNDS), accumulate(counts[labels]), strict=True)
        family.add_metric(labels, list(buckets), seconds[labels])
    return family


def failures(sources: Sequence[Source]) -> Metric:
    family = CounterMetricFamily("whywait_failures", "Allocations that failed or were lost.", labels=["source"])
    for source in sources:
        family.add_metric([source.name], totals.failures_ever(source, FailureRecord.objects.all()))
    return family


class Scrape:
    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = sources

    def collect(self) -> list[Metric]:
        return [*gauges(self.sources), delays(self.sources), failures(self.sources)]


class IgnoreAcceptHeader(BaseContentNegotiation):
    """Scrapers ask for formats that the API's renderer is not, and that renderer is needed only for errors."""

    def select_renderer(self, request: Request, renderers: Any, format_suffix: str | None = None) -> Any:
        return renderers[0], renderers[0].media_type


class Metrics(APIView):
    per_source = True
    content_negotiation_class = IgnoreAcceptHeader

    @extend_schema(exclude=True)
    def get(self, request: Request) -> HttpResponse:
        text = generate_latest(Scrape(sources_for(request)))
        return HttpResponse(text, content_type="text/plain; version=0.0.4; charset=utf-8")


urlpatterns = [path("metrics", Metrics.as_view(), name="metrics")]
