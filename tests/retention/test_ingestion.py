import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from dashboard import facts
from dashboard.facts import LOG_TAIL_BYTES
from dashboard.ingest import ingest
from dashboard.ledger.models import AllocationRecord, NodeRecord, WaitRecord, WorkRecord
from dashboard.retention import failure_writer, ingestion, log_tails
from dashboard.retention.models import FailureRecord, RetentionRule, Tail
from tests.retention.support import DAY, ended, event, failure, tail
from tests.support.facts import T, allocation, key, node, queue

LONG_AGO = -40 * DAY


def test_a_later_statement_replaces_the_cause_and_adds_to_the_rest(source):
    ingest(source.pk, [failure(events=(event(0), event(1, "Terminated")), exit_code=1, replacement="b")] * 2)
    ingestion.pin(FailureRecord.objects.get(), pinned=True)
    later = (event(1, "Terminated"), event(2, "Killed"))
    ingest(source.pk, [failure(at=2, cause="OOM", node="", exit_code=137, signal=9, out_of_memory=True, events=later)])
    row = FailureRecord.objects.get()
    assert (row.cause, row.failed_at, row.exit_code, row.signal_name) == ("OOM", T + 2, 137, "SIGKILL")
    assert (row.node, row.replacement, row.pinned, row.out_of_memory) == ("n1", "b", True, True)
    assert [event.type for event in row.events] == ["Started", "Terminated", "Killed"]


def test_a_node_and_a_parent_told_after_the_failure_are_taken_up(source):
    stated = [facts.Node("n1", "client-1", T, "big"), facts.Work(key(), T, parent="nightly"), failure()]
    columns, seen = ("node", "pool", "parent", "likeness"), set()
    for order in (stated, stated[::-1]):
        for fact in order:
            ingest(source.pk, [fact])
        seen.add(FailureRecord.objects.values_list(*columns).get())
        for model in (FailureRecord, WorkRecord, NodeRecord):
            model.objects.all().delete()
    assert [row[:3] for row in seen] == [("client-1", "big", "nightly")]


def test_a_history_in_which_it_did_not_fail_takes_the_failure_back(source):
    ingest(source.pk, [facts.History(key(), (ended("a", 1), ended("b", 1))), failure("a"), failure("b")])
    ingest(source.pk, [facts.History(key(), (ended("a", 1, "succeeded"), ended("b", 1)))])
    assert FailureRecord.objects.get().allocation == "b"


def test_every_text_and_number_is_bounded_and_storable(source):
    huge = "\0é" * 100_000
    events = tuple(event(n, huge, huge) for n in range(300))
    stated = failure(huge, cause=huge, node=huge, work=key(huge), exit_code=10**30, events=events, task=huge)
    ingest(source.pk, [stated, *(tail(huge, huge, f"{n}{huge}") for n in range(40))])
    row = FailureRecord.objects.get()
    assert (len(row.cause), len(row.job), row.exit_code) == (failure_writer.LONGEST_TEXT, 600, None)
    assert (len(row.events), row.events[-1].time) == (failure_writer.MOST_EVENTS, T + 299)
    assert row.tails.count() == log_tails.MOST_TAILS
    kept = row.tails.first()
    assert kept.truncated
    assert kept.text.endswith("\ufffdé")
    assert kept.size == len(kept.text.encode()) <= LOG_TAIL_BYTES
    assert ingestion.kept_logs(source, [huge]) == {huge}


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ([{"text": "boom"}, {}, {"missing": "Collected."}], ("boom", "")),
        ([{"missing": "Timed out."}, {"text": "boom"}], ("boom", "")),
        ([{"text": "bo"}, {"text": "boom"}], ("boom", "")),
        ([{}, {"missing": "Collected."}], ("", "")),
        ([{"missing": "Timed out."}, {"missing": "Collected."}], ("", "Collected.")),
    ],
)
def test_nothing_less_overwrites_a_kept_tail(source, stated, expected):
    ingest(source.pk, [failure("together"), *(tail("together", **fields) for fields in stated), failure("apart")])
    for fields in stated:
        ingest(source.pk, [tail("apart", **fields)])
    assert list(Tail.objects.values_list("text", "missing")) == [expected] * 2


def test_a_missing_tail_is_asked_for_again_but_not_for_ever(source):
    names = ["whole", "half", "none"]
    ingest(source.pk, [*map(failure, names), tail("whole", "x"), tail("whole", stream="stdout"), tail("half", "x")])
    ingest(source.pk, [tail("half", stream="stdout", missing="Timed out."), tail("no such failure", "x")])
    assert ingestion.kept_logs(source, [*names, "no such failure"]) == {"whole"}
    Tail.objects.update(first_tried_at=T - 1)
    assert ingestion.kept_logs(source, names) == {"whole", "half"}


def test_a_source_with_logs_turned_off_stores_and_fetches_none(source):
    source.keep_logs = False
    source.save()
    ingest(source.pk, [failure(), tail(text="secret")])
    assert (FailureRecord.objects.count(), Tail.objects.count()) == (1, 0)
    assert ingestion.kept_logs(source, ["a"]) == {"a"}


@pytest.mark.parametrize("keep", [ingestion.keep, ingestion.unexpired])
def test_ordinary_facts_cost_no_query(source, django_assert_num_queries, keep):
    with django_assert_num_queries(0):
        keep(source, [queue(0), allocation("a", 1), ended("a", 2, "succeeded"), facts.Work(key(), T, ended=True)])


def test_many_failures_take_no_more_queries_than_one(source):
    counts = []
    for names in (["first"], list(map(str, range(100)))):
        with CaptureQueriesContext(connection) as queries:
            ingestion.keep(source, [*map(failure, names), *(tail(name, "x") for name in names)])
        counts.append(len(queries))
    assert counts[0] == counts[1]


def test_finished_facts_past_their_retention_are_ignored(source):
    history = facts.History(key("old"), (queue(LONG_AGO, work=key("old")), queue(LONG_AGO + 1, 0, work=key("old"))))
    stated = [facts.Work(key(), T + LONG_AGO, "parent", ended=True), queue(LONG_AGO, 0), ended("a", LONG_AGO), history]
    ingest(source.pk, [*stated, node("n2", LONG_AGO, state="gone"), failure(at=-15 * DAY), tail(text="x")])
    assert [
        model.objects.count() for model in (WorkRecord, AllocationRecord, WaitRecord, NodeRecord, FailureRecord, Tail)
    ] == [0] * 6


@pytest.mark.parametrize("batches", [1, 2])
def test_an_old_end_of_something_still_open_is_not_ignored(source, batches):
    opening = [node(at=LONG_AGO), queue(LONG_AGO), allocation("a", LONG_AGO)]
    closing = [queue(LONG_AGO + 1, 0), ended("a", LONG_AGO + 1), node(at=LONG_AGO + 1, state="gone")]
    closing.append(facts.Work(key(), T + LONG_AGO + 1, ended=True))
    for stated in [opening + closing] if batches == 1 else [opening, closing]:
        ingest(source.pk, stated)
    assert not WaitRecord.objects.filter(ended_at=None).exists()
    assert AllocationRecord.objects.get().outcome == "failed"
    assert WorkRecord.objects.get().ended_at is not None
    assert NodeRecord.objects.values_list("state", "starting").get() == ("gone", 0)


def test_a_history_loses_only_what_is_past_keeping(source):
    ingest(source.pk, [facts.History(key(), (allocation("was open", LONG_AGO),))])
    old = (queue(LONG_AGO), allocation("old", LONG_AGO), queue(LONG_AGO + 1, 0), ended("old", LONG_AGO + 2))
    rest = (ended("was open", LONG_AGO + 3), queue(LONG_AGO + 4, reason="port"), allocation("open", LONG_AGO + 5))
    ingest(source.pk, [facts.History(key(), old + rest)])
    assert dict(AllocationRecord.objects.values_list("key", "phase")) == {"was open": "ended", "open": "starting"}
    assert set(WaitRecord.objects.values_list("reason", "ended_at")) == {("port", None), ("starting", None)}


def test_a_rule_keeps_a_child_s_failure_for_longer_than_its_history(source):
    RetentionRule.objects.create(job="nightly", keep_failed_for=60 * DAY)
    work = facts.Work(key(), T + LONG_AGO, "nightly", ended=True)
    ingest(source.pk, [work, ended("a", LONG_AGO), failure(at=LONG_AGO)])
    assert (FailureRecord.objects.get().parent, AllocationRecord.objects.count()) == ("nightly", 0)


def test_an_imported_source_goes_by_its_own_clock(source):
    source.frozen_at = T + LONG_AGO + 1
    source.save()
    ingest(source.pk, [ended("a", LONG_AGO), failure(at=LONG_AGO)])
    assert (FailureRecord.objects.count(), AllocationRecord.objects.count()) == (1, 1)
