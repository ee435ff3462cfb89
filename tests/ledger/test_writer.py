from collections import Counter, namedtuple

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from hypothesis import given, settings
from hypothesis import strategies as st

from dashboard import facts
from dashboard.ingest import ingest
from dashboard.ledger.bulk import Table
from dashboard.ledger.models import AllocationRecord, GroupTally, NodeRecord, Source, Tally, WaitRecord
from tests.support.databases import rolled_back
from tests.support.facts import T, allocation, key, node, queue

Span = namedtuple("Span", ["reason", "since", "until", "count", "waiting_since"])


def spans(source):
    waits = WaitRecord.objects.filter(source=source).order_by("since", "reason", "node__key", "ended_at")
    return [Span(w.reason, w.since - T, w.ended_at and w.ended_at - T, w.count, w.waiting_since - T) for w in waits]


def counts(name="n1"):
    return NodeRecord.objects.values("starting", "held", "running").get(name=name)


def test_a_new_reason_ends_a_wait_and_keeps_the_run(source):
    ingest(source.pk, [queue(0, 3), queue(5, 2), queue(10, 2, "port"), queue(20, 0), queue(30)])
    assert spans(source) == [
        Span("capacity", since=0, until=10, count=2, waiting_since=0),
        Span("port", since=10, until=20, count=2, waiting_since=0),
        Span("capacity", since=30, until=None, count=1, waiting_since=30),
    ]
    assert WaitRecord.objects.get(since=T).lost == 3 * 5 + 2 * 5


def test_allocations_on_one_node_share_a_wait(source):
    ingest(source.pk, [queue(0, 2), allocation("a", 5), allocation("b", 5), queue(5, 0)])
    assert counts() == {"starting": 2, "held": 0, "running": 0}
    ingest(source.pk, [allocation("a", 7, None, placed=5, started=7), allocation("b", 8, "template", placed=5)])
    assert counts() == {"starting": 0, "held": 1, "running": 1}
    assert spans(source) == [
        Span("capacity", since=0, until=5, count=2, waiting_since=0),
        Span("starting", since=5, until=8, count=1, waiting_since=0),
        Span("template", since=8, until=None, count=1, waiting_since=0),
    ]
    ingest(source.pk, [allocation("b", 12, None, placed=5, started=12)])
    assert AllocationRecord.objects.get(key="b").held == 4


def test_an_end_is_final(source):
    ingest(source.pk, [allocation("a", 1, None, ended=1, outcome="failed"), allocation("a", 0)])
    assert counts() == {"starting": 0, "held": 0, "running": 0}


@pytest.mark.parametrize("hold_first", [True, False])
def test_the_gate_overrides_starting(source, hold_first):
    pair = [facts.Hold(key(), "a", T, True, "n1"), allocation("a", 0)]
    for fact in pair if hold_first else reversed(pair):
        ingest(source.pk, [fact])
    assert counts() == {"starting": 0, "held": 1, "running": 0}
    assert list(WaitRecord.objects.filter(ended_at=None).values_list("reason", "count")) == [("limit", 1)]
    ingest(source.pk, [facts.Hold(key(), "a", T + 9, False)])
    assert counts() == {"starting": 1, "held": 0, "running": 0}
    assert spans(source)[-1] == Span("starting", since=9, until=None, count=1, waiting_since=0)


def test_a_replayed_history_keeps_the_ids_of_unchanged_waits(source):
    ingest(source.pk, [facts.History(key(), (queue(0),))])
    first = WaitRecord.objects.get().pk
    ingest(source.pk, [facts.History(key(), (queue(0), queue(4, 1, "port")))])
    assert spans(source) == [
        Span("capacity", since=0, until=4, count=1, waiting_since=0),
        Span("port", since=4, until=None, count=1, waiting_since=0),
    ]
    assert WaitRecord.objects.get(reason="capacity").pk == first


def test_a_census_closes_what_it_does_not_name(source):
    ingest(
        source.pk, [node(), node("n2"), queue(0), queue(0, work=key("kept")), allocation("a", 1), allocation("b", 1)]
    )
    ingest(source.pk, [facts.Census(T + 5, frozenset({"n1"}), frozenset({"b"}), frozenset({key("kept")}))])
    assert set(WaitRecord.objects.filter(ended_at=None).values_list("work__job", "reason", "count")) == {
        ("kept", "capacity", 1),
        ("build", "starting", 1),
    }
    assert AllocationRecord.objects.get(key="a").outcome == "gone"
    assert NodeRecord.objects.get(name="n2").state == "gone"


def test_queries_do_not_grow_with_the_batch(source):
    def queries(jobs):
        with CaptureQueriesContext(connection) as captured:
            for at in (0, 1):
                ingest(
                    source.pk, [allocation(job, at, ["starting", None][at], node=job, work=key(job)) for job in jobs]
                )
        return len(captured)

    assert queries([f"few-{n}" for n in range(2)]) == queries([f"many-{n}" for n in range(400)])


names, nodes = st.sampled_from("abc"), st.sampled_from(["n1", "n2"])
steps = st.one_of(
    st.tuples(st.just("queue"), st.integers(0, 3), st.sampled_from(["capacity", "port"])),
    st.tuples(st.just("allocation"), names, nodes, st.sampled_from(["starting", "template", None, "end"])),
    st.tuples(st.just("hold"), names, nodes, st.booleans()),
)


def fact_of(at, step):
    match step:
        case "queue", count, reason:
            return queue(at, count, reason)
        case "allocation", name, where, "end":
            return allocation(name, at, None, node=where, ended=at, outcome="succeeded")
        case "allocation", name, where, reason:
            return allocation(name, at, reason, node=where)
        case _, name, where, holding:
            return facts.Hold(key(), name, T + at, holding, where)


@settings(max_examples=80)
@given(st.lists(steps, max_size=14))
@rolled_back()
def test_batching_changes_nothing_and_the_sums_stay_true(db, told):
    stated = [fact_of(at, step) for at, step in enumerate(told)]
    together, apart = (Source.objects.create(name=name, kind="pushed") for name in ("together", "apart"))
    ingest(together.pk, stated)
    for fact in stated:
        ingest(apart.pk, [fact, fact])
    assert spans(together) == spans(apart)
    for row in NodeRecord.objects.all():
        phases = Counter(row.allocations.values_list("phase", flat=True))
        assert (row.starting, row.held, row.running) == (phases["starting"], phases["held"], phases["running"])
    copies = Counter()
    for wait in WaitRecord.objects.filter(ended_at=None):
        copies[wait.source_id, wait.reason] += wait.count
    assert {(tally.source_id, tally.reason): tally.copies for tally in Tally.objects.all()} == copies


def test_a_change_reads_only_its_own_rows_however_many_copies_wait(source, monkeypatch):
    copies = [allocation(f"a{n}", 0, node=f"n{n % 50}") for n in range(200)]
    ingest(source.pk, [*copies, *(facts.Hold(key(), f"held-{n}", T, True, "n1") for n in range(200))])
    read, track = [], Table.track
    monkeypatch.setattr(Table, "track", lambda table, rows: read.extend(fresh := track(table, rows)) or fresh)
    ingest(source.pk, [facts.Hold(key(), "held-0", T + 1, False), allocation("a1", 1, None, placed=0, started=1)])
    assert sum(not isinstance(row, WaitRecord | GroupTally) for row in read) < 10
    assert sum(isinstance(row, GroupTally) for row in read) == 2
    waits = WaitRecord.objects.filter(node__name="n1", ended_at=None)
    assert dict(waits.values_list("reason", "count")) == {"limit": 199, "starting": 3}


def test_a_census_says_nothing_of_what_comes_after_it(source):
    ingest(source.pk, [facts.Census(T, frozenset(), frozenset(), frozenset()), queue(1), allocation("a", 1)])
    assert counts() == {"starting": 1, "held": 0, "running": 0}
    assert WaitRecord.objects.filter(ended_at=None).count() == 2
