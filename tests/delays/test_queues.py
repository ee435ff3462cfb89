from importlib import import_module

import pytest
from django.apps import apps
from hypothesis import given, settings
from hypothesis import strategies as st

from dashboard import facts
from dashboard.common.viewer import reader_of
from dashboard.delays import rankings
from dashboard.delays.models import DAY, HOUR, MINUTE, Depth
from dashboard.delays.queries.history import still_waiting
from dashboard.delays.queues import queues
from dashboard.delays.selection import RANGES, Selection, Window
from dashboard.ledger import bulk
from dashboard.ledger.deletion import delete_source
from dashboard.ledger.models import Source
from tests.support.delays import measured
from tests.support.facts import T, allocation, key, node, queue

ZERO = T // DAY * DAY - 2 * DAY - T  # A midnight, in the helpers' time.


def frozen(at, name="ci"):
    return Source.objects.create(name=name, kind="pushed", frozen_at=T + ZERO + at)


def read(*sources, since=0, step=MINUTE, span=MINUTE, **names):
    window = Window(int(T + ZERO + since), max(source.now for source in sources), step, span)
    return queues(Selection(sources, **names), window)


def test_depth_and_time_lost_count_ended_and_open_waits(db):
    source = frozen(270)
    web = key("web")
    measured(source, queue(ZERO + 30, 4, pool="a"), queue(ZERO + 120, 0), queue(ZERO + 60, 1, "port", web, pool="b"))
    found = read(source)
    depth_by_minute = found.depth
    assert depth_by_minute == {"capacity": [2, 4, 0, 0, 0], "port": [0, 1, 1, 1, 1]}
    assert found.reasons == [("capacity", 360), ("port", 210)]
    assert found.pools == [("a", 360), ("b", 210)]
    assert found.jobs == [(("ci", "default", "build"), 360), (("ci", "default", "web"), 210)]
    assert read(source, job="web").reasons == read(source, pool="b").reasons == [("port", 210)]
    assert read(source, namespace="other").reasons == []
    assert read(source, since=180).jobs == [(("ci", "default", "web"), 90)]


@pytest.mark.parametrize("ranked_earlier", [False, True])
def test_a_namespace_and_its_team_get_their_own_sums_and_worst_jobs(db, monkeypatch, ranked_earlier):
    source = frozen(100)
    measured(source, *(queue(ZERO, 9, work=key(f"big-{n}", namespace="large")) for n in range(10)))
    measured(source, *(queue(ZERO, n, work=key(f"job-{n}", namespace="small"), pool="p") for n in (1, 2)))
    monkeypatch.setattr(rankings, "MOST_ROWS_ON_DEMAND", 0 if ranked_earlier else 1000)
    rankings.refresh(source)
    window = RANGES["1h"].ending(source.now)
    assert queues(Selection([source]), window).reasons == [("capacity", 9300)]
    for chosen in (Selection([source], namespace="small"), Selection([source], viewer=reader_of("sm*"))):
        found = queues(chosen, window)
        assert (found.reasons, found.pools) == ([("capacity", 300)], [("p", 300)])
        assert found.jobs == [(("ci", "small", "job-2"), 200), (("ci", "small", "job-1"), 100)]
        assert bool(found.ranked_at) == ranked_earlier
        waiting = still_waiting(chosen.viewer, chosen)
        assert (waiting.copies, {wait.namespace for wait in waiting.oldest}) == (3, {"small"})


def test_the_migration_makes_the_namespace_sums_that_would_have_been_kept(db):
    def stored():
        return set(Depth.objects.values_list(*bulk.columns_of(Depth)))

    source = frozen(100)
    measured(source, *(queue(ZERO + n, n, work=key(f"job-{n}", namespace=f"team-{n % 2}")) for n in range(1, 6)))
    kept = stored()
    assert Depth.objects.filter(by_job=False).exclude(job="").delete()[0]
    import_module("dashboard.delays.migrations.0005_depth_of_namespaces").sum_by_namespace(apps, None)
    assert stored() == kept


def test_dispatches_are_summed_under_their_job(db):
    source = frozen(100)
    for child in (key("report/dispatch-1"), key("report/dispatch-2")):
        measured(source, facts.Work(child, T + ZERO, parent="report"), queue(ZERO, work=child))
    assert read(source, job="report").jobs == [(("ci", "default", "report"), 200)]


def test_a_wait_that_is_retold_or_changes_pool_is_counted_once(db):
    source = frozen(100)
    measured(source, queue(ZERO, 5), allocation("a", ZERO + 90, work=key("web")))
    measured(source, facts.History(key(), (queue(ZERO + 10, 2, "quota"), queue(ZERO + 20, 0))), node(pool="gpu"))
    assert read(source).reasons == [("quota", 20), ("starting", 10)]
    assert read(source).pools == [("", 20), ("gpu", 10)]
    assert set(Depth.objects.filter(span=0).values_list("pool", "reason", "change")) == {("gpu", "starting", 1)}


def test_an_imports_open_waits_stop_with_its_clock(db):
    early, late = frozen(90, "early"), frozen(240, "late")
    measured(early, queue(ZERO, 2))
    depth_by_minute = read(early, late).depth["capacity"]
    assert depth_by_minute == [2, 1, 0, 0, 0]
    assert read(early, late).pools == [("", 180)]
    assert read(early, late, since=120).reasons == []


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(1, 2700), st.integers(0, 5), st.sampled_from("xy")), max_size=8))
def test_time_lost_is_the_sum_over_seconds_at_every_scale(db, changes):
    source = frozen(6 * HOUR)
    now, expected = 0, {}
    for gap, count, job in changes:
        now += gap
        measured(source, queue(ZERO + now, count, work=key(job)))
        lost, copies = expected.get(job, (0, 0))
        expected[job] = lost + (count - copies) * (6 * HOUR - now), count
    for step, span in ((10 * MINUTE, MINUTE), (3 * HOUR, HOUR), (12 * HOUR, 6 * HOUR), (DAY, DAY)):
        found = read(source, step=step, span=span)
        assert {job: lost for (*_, job), lost in found.jobs} == pytest.approx(
            {job: lost for job, (lost, _) in expected.items() if lost}
        )
        assert sum(lost for _, lost in found.reasons) == pytest.approx(sum(lost for lost, _ in expected.values()))
    delete_source(source.pk)
