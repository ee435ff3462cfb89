import subprocess

import pytest
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext
from prometheus_client.parser import text_string_to_metric_families

from api import metrics
from dashboard import facts
from dashboard.delays import totals
from dashboard.ledger.models import Source, WorkRecord
from dashboard.retention.models import FailureRecord
from tests.support.delays import measure, measured, ran
from tests.support.facts import T, allocation, key, node, queue
from tests.support.people import client_of
from tests.support.programs import program
from tests.support.teams import member_of

AWKWARD = 'a "pool"\\\n} 1\nwhywait_forged 1 é'
SCRAPER = {"Accept": "application/openmetrics-text;version=1.0.0,text/plain;version=0.0.4;q=0.5"}


def series(client, name):
    """By the labels' values, in the order of the labels' names."""
    families = text_string_to_metric_families(client.get("/metrics", headers=SCRAPER).content.decode())
    samples = [sample for family in families for sample in family.samples if sample.name == f"whywait_{name}"]
    return {tuple(value for _, value in sorted(sample.labels.items())): sample.value for sample in samples}


def failure(name):
    return facts.Failure(key(), name, T, "Exit code 1")


def test_it_passes_promtool_whatever_things_are_called(api, source):
    measured(source, node(AWKWARD, pool=AWKWARD), queue(0, pool=AWKWARD), ran("a", 0, 3, node=AWKWARD), failure("b"))
    text = api.get("/metrics").content
    done = subprocess.run([program("promtool"), "check", "metrics"], input=text, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert series(api, "node_starting_allocations") == {(AWKWARD, AWKWARD, "ci"): 0}
    assert series(api, "forged") == {}


def test_gauges_say_what_waits(api, source):
    Source.objects.update(frozen_at=T + 100)
    nodes = node(pool="a", max_active=2), node("n2", pool="idle")
    measured(source, *nodes, queue(0, 3, pool="a"), queue(50, 2, work=key("x"), pool="a"), allocation("s", 90))
    assert series(api, "waiting_copies") == {
        ("a", "capacity", "ci"): 5,
        ("a", "starting", "ci"): 1,
        ("idle", "capacity", "ci"): 0,
    }
    assert series(api, "oldest_wait_seconds") == {("capacity", "ci"): 100, ("starting", "ci"): 100}
    assert series(api, "node_starting_allocations") == {("n1", "a", "ci"): 1, ("n2", "idle", "ci"): 0}
    assert series(api, "demand_copies") == {("a", "ci"): 5, ("idle", "ci"): 0}
    assert series(api, "demand_nodes") == {("a", "ci"): 3, ("idle", "ci"): 0}
    assert series(api, "ready_nodes") == {("a", "ci"): 1, ("idle", "ci"): 1}


def test_a_stale_source_exports_its_freshness_and_no_other_gauge(api, source):
    measured(source, node(), queue(0))
    Source.objects.update(stale_after=5, last_heard_at=T)
    found = {name: series(api, name) for name in metrics.GAUGES if series(api, name)}
    assert found == {"source_up": {("ci",): 0}, "source_last_heard_timestamp_seconds": {("ci",): T}}


def test_counters_neither_fall_nor_count_twice(api, source):
    measured(source, ran("a", 10, 15), failure("x"), failure("y"))
    assert series(api, "failures_total") == {("ci",): 2}
    measured(source, facts.History(key(), (ran("a", 10, 11, wanted=0),)), node(pool="moved"), failure("y"))
    counts = {("held", "", "ci"): 1, ("starting", "", "ci"): 1, ("total", "", "ci"): 1, ("queued", "moved", "ci"): 1}
    assert series(api, "delay_seconds_count") == counts
    buckets = series(api, "delay_seconds_bucket")
    assert {le: buckets[le, "total", "", "ci"] for le in ("2.5", "5.0", "+Inf")} == {"2.5": 0, "5.0": 1, "+Inf": 1}
    FailureRecord.objects.all().delete()
    WorkRecord.objects.all().delete()
    measure()
    assert series(api, "delay_seconds_bucket") == buckets
    measured(source, failure("z"))
    assert series(api, "failures_total") == series(api, "failures_total") == {("ci",): 3}


def test_labels_are_bounded_and_queries_do_not_grow(api, source):
    def scrape_after(numbers):
        measured(source, *(node(f"n{n}", pool=f"p{n}") for n in numbers))
        measured(source, *(ran(f"a{n}", 0, 1, node=f"n{n}") for n in numbers))
        measured(source, *(queue(0, work=key(f"j{n}"), pool=f"p{n}") for n in numbers))
        api.get("/metrics")
        with CaptureQueriesContext(connection) as queries:
            api.get("/metrics")
        return len(queries)

    assert scrape_after(range(2)) == scrape_after(range(2, 600))
    waiting = series(api, "waiting_copies")
    assert (len(waiting), sum(waiting.values())) == (metrics.MOST_POOLS + 1, 600)
    assert len(series(api, "node_starting_allocations")) == metrics.MOST_NODES
    counts = series(api, "delay_seconds_count")
    assert (len(counts), sum(counts.values())) == (3 * (totals.MOST_POOLS + 1), 3 * 600)


@pytest.mark.parametrize("headers", [{}, SCRAPER])
def test_it_needs_the_read_scope_and_keeps_to_a_bound_source(client_with, source, headers):
    Source.objects.create(name="other", kind="pushed")
    assert Client().get("/metrics", headers=headers).status_code == 401
    assert client_with("gate").get("/metrics", headers=headers).status_code == 403
    assert series(client_with("read", source=source), "source_up") == {("ci",): 1}


def test_a_scrape_writes_nothing_and_counts_failures_that_were_swept_before_it(viewer, source):
    measured(source, node(), queue(0), failure("x"), failure("y"))
    FailureRecord.objects.filter(allocation="x").delete()
    with CaptureQueriesContext(connection) as queries:
        assert series(viewer, "failures_total") == {("ci",): 2}
    assert {query["sql"].split()[0] for query in queries} == {"SELECT"}


def in_namespace(name, copies=1, since=0):
    """Work that waits, an allocation that took 4 s to start, and a failure."""
    work = key(namespace=name)
    started = ran(f"{name}-a", 0, 4, work=key("done", namespace=name))
    return queue(since, copies, work=work), started, facts.Failure(work, f"{name}-f", T, "Exit code 1")


def test_namespaces_have_their_own_series_and_a_team_gets_only_its_own(api, source):
    Source.objects.update(frozen_at=T + 100)
    idle = ran("i", 0, 1, work=key(namespace="idle"))
    measured(source, *in_namespace("pay", 3), *in_namespace(AWKWARD, 2, 60), idle)
    measured(source, queue(70, 4, "port", work=key("web", namespace="pay")), *in_namespace("pay", 3))
    pay = {
        "namespace_waiting_copies": {("pay", "capacity", "ci"): 3, ("pay", "port", "ci"): 4},
        "namespace_oldest_wait_seconds": {("pay", "capacity", "ci"): 100, ("pay", "port", "ci"): 30},
        "namespace_delay_seconds_sum": {("pay", "ci"): 4},
        "namespace_failures_total": {("pay", "ci"): 1},
    }
    member = client_of(member_of("pa*"))
    assert {name: series(member, name) for name in pay} == pay
    others = [
        {(AWKWARD, "capacity", "ci"): 2, ("idle", "capacity", "ci"): 0},
        {(AWKWARD, "capacity", "ci"): 40, ("idle", "capacity", "ci"): 0},
        {(AWKWARD, "ci"): 4, ("idle", "ci"): 1},
        {(AWKWARD, "ci"): 1, ("idle", "ci"): 0},
    ]
    assert [series(api, name) for name in pay] == [own | rest for own, rest in zip(pay.values(), others, strict=True)]


def test_namespaces_are_bounded_and_no_team_sees_the_sum_of_the_rest(api, source, monkeypatch):
    monkeypatch.setattr(metrics, "MOST_NAMESPACES", 2)
    monkeypatch.setattr(totals, "MOST_NAMESPACES", 2)
    Source.objects.update(frozen_at=T + 100)
    for number in range(1, 6):
        measured(source, *in_namespace(f"n{number}", number, since=10 * number))
    labels = [(name, "capacity", "ci") for name in ("n5", "n4", "(other)")]
    assert series(api, "namespace_waiting_copies") == dict(zip(labels, (5, 4, 6), strict=True))
    assert series(api, "namespace_oldest_wait_seconds") == dict(zip(labels, (50, 60, 90), strict=True))
    counts = {("n1", "ci"): 1, ("n2", "ci"): 1, ("(other)", "ci"): 3}
    assert series(api, "namespace_failures_total") == series(api, "namespace_delay_seconds_count") == counts
    member = client_of(member_of("n3", "*the*"))
    assert series(member, "namespace_waiting_copies") == {("n3", "capacity", "ci"): 3}
    assert series(member, "namespace_failures_total") == series(member, "namespace_delay_seconds_count") == {}
