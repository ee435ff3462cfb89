import math
import random
import time
from collections import Counter

import pytest
from django.db import connection
from hypothesis import given, settings
from hypothesis import strategies as st

from dashboard import facts
from dashboard.delays import concurrent_starts, expiry, percentiles, rollups
from dashboard.delays.models import CROWD_CLASSES, DAY, HOUR, MINUTE, PHASES, Block, Depth, Loss, Rollup, Sample
from dashboard.delays.selection import Selection, Window
from dashboard.delays.tasks import measure_batch, measure_delays
from dashboard.ingest import ingest
from dashboard.ledger.models import AllocationRecord, Source, WorkRecord
from tests.support.databases import rolled_back
from tests.support.delays import measure, measured, ran
from tests.support.facts import T, allocation, key, node, queue


def phases(name="a"):
    return Sample.objects.values(*PHASES).get(allocation__key=name)


def hold(name, since, until):
    return [facts.Hold(key(), name, T + since, True), facts.Hold(key(), name, T + until, False)]


def both_ways(source, length=7 * DAY, span=6 * HOUR, **names):
    selection, window = Selection([source], **names), Window.ending(time.time(), length, span, span)
    return percentiles.from_rollups(selection, window), percentiles.from_samples(selection, window.edges)


def assert_rollups_match_samples(source, **names):
    for pool in {"", *Sample.objects.values_list("pool", flat=True)}:
        selection = Selection([source], pool)
        for since, until in ((None, None), (0, None), (T - 3 * DAY, T + 15)):
            table = percentiles.columns(selection.samples(since, until), *PHASES)
            assert percentiles.by_phase(selection, since, until) == {p: percentiles.of_values(table[p]) for p in PHASES}
    for length, span in ((2 * HOUR, MINUTE), (DAY, HOUR), (7 * DAY, 6 * HOUR), (30 * DAY, DAY)):
        rough, exact = both_ways(source, length, span, **names)
        for found, wanted in zip(summaries(rough), summaries(exact), strict=True):
            assert found.size == wanted.size
            assert found == (pytest.approx(wanted, rel=0.02, abs=0.001) if wanted.size else wanted)


def summaries(spread):
    return [*spread.phases.values(), *spread.crowds, *(step for steps in spread.steps.values() for step in steps)]


def test_time_is_split_into_queued_held_and_starting(source):
    measured(source, allocation("a", 10, wanted=0), allocation("a", 12, "template", placed=10))
    assert not Sample.objects.exists()
    measured(source, allocation("a", 17, placed=10), ran("a", 10, 20))
    assert phases() == {"queued": 10, "held": 5, "starting": 5, "total": 20}


def test_queued_is_left_out_when_unknown_and_skew_clamps_at_zero(source):
    measured(source, ran("a", 10, 13), ran("skewed", 10, 8, wanted=11))
    assert phases() == {"queued": None, "held": 0, "starting": 3, "total": 3}
    assert phases("skewed") == {"queued": 0, "held": 0, "starting": 0, "total": 0}


def test_one_that_never_ran_has_no_sample_and_leaves_nothing_to_do(source, django_assert_num_queries):
    measured(source, allocation("a", 5, None, placed=0, ended=5, outcome="failed"))
    assert not Sample.objects.exists()
    with django_assert_num_queries(1):
        measure_delays()


@pytest.mark.parametrize(
    ("since", "until", "expected"),
    [
        (11, 17, {"queued": 10, "held": 6, "starting": 4, "total": 20}),
        (2, 10, {"queued": 2, "held": 8, "starting": 10, "total": 20}),
        (7, 14, {"queued": 7, "held": 7, "starting": 6, "total": 20}),
        (15, 80, {"queued": 10, "held": 5, "starting": 5, "total": 20}),
    ],
    ids=["after placement", "before placement", "across placement", "gave up and ran"],
)
def test_time_at_the_gate_is_held_and_never_counted_twice(source, since, until, expected):
    measured(source, *hold("a", since, until), *hold("gave-up", 0, 5), ran("a", 10, 20, wanted=0))
    assert phases() == expected


def test_a_whole_builds_hold_goes_to_the_next_step_alone(db):
    source = Source.objects.create(name="concourse", kind="concourse")
    steps = [ran("before", 0, 1), ran("next", 32, 34), ran("later", 40, 41)]
    measured(source, *hold("build-7", 2, 30), *reversed(steps))
    assert {name: phases(name)["held"] for name in ("before", "next", "later")} == {"before": 0, "next": 28, "later": 0}


def test_late_news_redoes_a_sample_and_its_hour(source):
    measured(source, ran("a", 10, 20), ran("dropped", 10, 21), ran("unstarted", 10, 22))
    told = ran("a", 10, 15, wanted=4), allocation("unstarted", 16, None, placed=10, ended=16, outcome="failed")
    measured(source, facts.History(key(), told), node(pool="gpu"))
    assert Sample.objects.values("pool", "crowd").get() == {"pool": "gpu", "crowd": 1}
    assert phases() == {"queued": 6, "held": 0, "starting": 5, "total": 11}
    assert both_ways(source)[0].phases["total"] == percentiles.Summary(size=1, p50=11, p95=11, p99=11, max=11)
    assert_rollups_match_samples(source, pool="gpu")


def test_a_backlog_of_many_batches_is_caught_up_with_few_queries(source, django_assert_max_num_queries):
    dice = random.Random(1)
    starts = [dice.uniform(-6 * DAY, 0) for _ in range(1200)]
    ingest(
        source.pk, [ran(f"a{n}", at, at + dice.lognormvariate(2, 2), node=f"n{n % 7}") for n, at in enumerate(starts)]
    )
    with django_assert_max_num_queries(35):
        measure_batch()
    measure()
    assert Sample.objects.count() == 1200
    assert_rollups_match_samples(source)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 12), st.sampled_from("xy")), max_size=10), st.integers())
@pytest.mark.parametrize("unit", [1, 200], ids=["quick starts", "slow starts"])
@rolled_back()
def test_the_crowd_does_not_depend_on_the_order_of_arrival(db, unit, starts, seed):
    dice = random.Random(seed)
    source = Source.objects.create(name="crowded", kind="pushed")
    arrivals = [ran(str(n), at * unit, (at + took) * unit, node=where) for n, (at, took, where) in enumerate(starts)]
    dice.shuffle(arrivals)
    for fact in arrivals:
        ingest(source.pk, [fact])
        if dice.random() < 0.7:
            measure()
    measure()
    expected = {
        str(n): 1 + sum(m != n and w == where and a <= at + took / 2 < a + t for m, (a, t, w) in enumerate(starts))
        for n, (at, took, where) in enumerate(starts)
    }
    expected = {name: min(most for most in CROWD_CLASSES if most >= crowd) for name, crowd in expected.items()}
    assert dict(Sample.objects.filter(source=source).values_list("allocation__key", "crowd")) == expected
    assert_rollups_match_samples(source)


def test_starts_that_arrive_out_of_order_read_only_their_neighbours(source):
    measured(source, ran("slow", -50 * HOUR, 0), *(ran(f"a{n}", -n * HOUR, 9 - n * HOUR) for n in range(100)))
    late = [Sample(node_id=Sample.objects.first().node_id, started_at=T - n * HOUR + 5, starting=1) for n in (2, 98)]
    seconds_to_start = [
        starting for _, _, _, starting, _ in concurrent_starts.overlapping(concurrent_starts.spans_of(late))
    ]
    assert sorted(seconds_to_start) == [9, 9, 50 * HOUR]


@pytest.mark.skipif(connection.vendor != "sqlite", reason="PostgreSQL plans by statistics")
def test_slow_neighbours_are_found_by_their_own_index(db):
    with connection.cursor() as cursor:
        cursor.execute(
            f"EXPLAIN QUERY PLAN WITH reach (node, since, until) AS (VALUES (1, 2, 3)) {concurrent_starts.OVERLAPPING}"
        )
        assert "sample_slow" in str(cursor.fetchall())


def test_on_a_node_without_a_pool_a_sample_has_the_one_that_it_waited_for(source):
    first = queue(0, 2, pool="gpu"), ran("a", 5, 6, wanted=0), ran("b", 10, 11, wanted=0), queue(10, 0)
    measured(source, *first, ran("unasked", 20, 21), queue(30, pool="arm"), ran("c", 35, 36, wanted=30))
    pools = Sample.objects.order_by("started_at").values_list("pool", flat=True)
    assert list(pools) == ["gpu", "gpu", "", "arm"]
    measured(source, node(pool="told"))
    assert set(pools.all()) == {"told"}


def test_percentiles_are_nearest_rank(source):
    for size in (1, 2, 20, 100, 101):
        measured(source, *(ran(f"a{n}", 0, n + 1) for n in range(size)))
        expected = (size, *(math.ceil(percent * size / 100) for percent in (50, 95, 99, 100)))
        assert percentiles.by_phase(Selection([source]))["total"] == expected


def sweep(now):
    swept = Counter()
    for label, rows in expiry.expired(now):
        swept[label] += rows.delete()[0]
    return +swept


def test_rollups_outlive_samples_and_a_swept_sample_is_not_counted_again(source, monkeypatch):
    measured(source, queue(0), queue(10, 0), ran("a", 10, 20))
    assert not sweep(T + HOUR)
    later = T + 40 * DAY
    monkeypatch.setattr(time, "time", lambda: later)
    assert sweep(later)["delay samples"] == 1
    measured(source, node(pool="moved"))
    assert not Block.objects.exists()
    assert not Sample.objects.exists()
    WorkRecord.objects.all().delete()
    measure()
    assert not Loss.objects.exists()
    [rollup] = Rollup.objects.all()
    assert {count for _, count, _ in rollups.CELL.iter_unpack(rollup.cells)} == {1}
    assert Depth.objects.exclude(moment=0).exists()
    sweep(T + 402 * DAY)
    assert not Rollup.objects.exists()
    assert not Depth.objects.exists()


def test_an_old_import_is_measured_and_kept_by_its_own_clock(db):
    source = Source.objects.create(name="old", kind="nomad", frozen_at=T - 500 * DAY + 20)
    measured(source, ran("a", -500 * DAY, -500 * DAY + 20))
    assert not sweep(time.time())
    assert Selection([source]).samples().count() == AllocationRecord.objects.count() == 1
