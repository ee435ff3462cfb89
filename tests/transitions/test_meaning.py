"""What events mean. Each case is told all at once, one by one, and backwards."""

import time
from collections import namedtuple

import pytest
from django.db import connection
from django.db.models.signals import post_init
from django.test.utils import CaptureQueriesContext

from dashboard import facts, ingest
from dashboard.follow import pushing
from dashboard.ledger.models import AllocationRecord, NodeRecord, Source, WaitRecord, WorkRecord
from dashboard.retention.models import FailureRecord, Tail
from dashboard.site.expiry import sweep
from dashboard.transitions.models import Bookmark, PushedNode, Sighting, Transition
from tests.support.events import START, ended, placed, push, seen, started, waiting, work_ended

DAY = 86_400
Span = namedtuple("Span", ["reason", "since", "until", "count"], defaults=[1])


@pytest.fixture
def pusher(client_with, source):
    return client_with("ingest", source=source)


@pytest.fixture(params=["at once", "one by one", "backwards"])
def tell(request, pusher):
    def tell(*events):
        if request.param == "at once":
            push(pusher, *events)
        else:
            for event in events[:: -1 if request.param == "backwards" else 1]:
                push(pusher, event)

    return tell


def since_start(moment):
    return None if moment is None else moment - START


def waits():
    rows = WaitRecord.objects.order_by("since", "reason", "node__key")
    return [Span(wait.reason, since_start(wait.since), since_start(wait.ended_at), wait.count) for wait in rows]


def allocations(*fields):
    return [
        {field: since_start(getattr(row, field)) for field in fields}
        for row in AllocationRecord.objects.order_by("key")
    ]


def test_each_placement_takes_a_copy_off_and_starts_until_it_runs(tell):
    tell(waiting(0, count=3, pool="linux", detail="All busy"), placed(5, "a"), started(7, "a"), placed(9, "b", "n2"))

    assert waits() == [
        Span("capacity", since=0, until=None),
        Span("starting", since=5, until=7),
        Span("starting", since=9, until=None),
    ]
    queued = WaitRecord.objects.get(reason="capacity")
    assert (queued.summary, queued.pool) == ("Waiting for worker capacity: All busy.", "linux")
    assert list(NodeRecord.objects.order_by("name").values("name", "starting", "running")) == [
        {"name": "n1", "starting": 0, "running": 1},
        {"name": "n2", "starting": 1, "running": 0},
    ]


def test_retries_are_one_wait_and_a_new_reason_goes_on_with_the_run(tell):
    tell(waiting(0), waiting(4), waiting(6, reason="paused"), placed(9))

    assert waits() == [
        Span("capacity", since=0, until=6),
        Span("paused", since=6, until=9),
        Span("starting", since=9, until=None),
    ]
    assert {wait.waiting_since for wait in WaitRecord.objects.all()} == {START}
    assert WaitRecord.objects.get(reason="capacity").last_attempt_at == START + 4


def test_zero_or_the_end_of_the_work_ends_the_wait_and_it_may_wait_again(tell):
    tell(waiting(0), waiting(2, count=0), waiting(4), work_ended(6), waiting(8))

    assert waits() == [
        Span("capacity", since=0, until=2),
        Span("capacity", since=4, until=6),
        Span("capacity", since=8, until=None),
    ]
    assert WorkRecord.objects.get().ended_at is None


def test_the_end_of_the_work_ends_what_was_only_placed(tell):
    tell(placed(0, "a"), placed(1, "b"), started(2, "b"), work_ended(4), work_ended(5), placed(6, "c"))

    assert [(wait.since, wait.until) for wait in waits()] == [(0, 4), (6, None)]
    assert list(AllocationRecord.objects.order_by("key").values_list("outcome", "phase")) == [
        ("gone", "ended"),
        ("", "running"),
        ("", "starting"),
    ]


def test_a_start_after_the_end_of_the_work_shows_that_it_was_not_abandoned(tell):
    tell(placed(0), work_ended(4), started(6))
    assert waits() == [Span("starting", since=0, until=6)]
    assert allocations("started_at", "ended_at") == [{"started_at": 6, "ended_at": None}]


def test_the_oldest_copies_are_placed_first(tell):
    tell(waiting(0, count=2), waiting(3, count=3), *(placed(4 + n, key) for n, key in enumerate("abcd")))
    assert allocations("wanted_at") == [{"wanted_at": 0}, {"wanted_at": 0}, {"wanted_at": 3}, {"wanted_at": None}]


def test_work_placed_in_the_second_that_it_was_queued_does_not_wait(tell):
    tell(waiting(0), placed(0), started(0))
    assert waits() == []
    assert allocations("wanted_at") == [{"wanted_at": 0}]


def test_a_count_that_falls_with_a_placement_is_not_lowered_twice(tell):
    tell(waiting(0, count=3), placed(5), waiting(5, count=2))
    assert WaitRecord.objects.get(reason="capacity").count == 2


def test_a_start_or_an_end_implies_the_placement(tell):
    tell(waiting(0, count=2), started(3, "a"), ended(5, "b"))
    assert waits() == [Span("capacity", since=0, until=5)]
    assert allocations("placed_at", "started_at", "ended_at") == [
        {"placed_at": 3, "started_at": 3, "ended_at": None},
        {"placed_at": 5, "started_at": None, "ended_at": 5},
    ]


def test_a_slow_clock_on_the_client_leaves_no_copy_waiting(tell):
    tell(started(1), ended(2), waiting(5), placed(6))
    assert waits() == [Span("capacity", since=5, until=6)]
    assert allocations("placed_at", "started_at", "ended_at") == [{"placed_at": 6, "started_at": 6, "ended_at": 6}]


def test_two_works_may_use_the_same_allocation_name(tell):
    tell(started(1, name="1"), started(1, name="2"), ended(2, name="2", outcome="failed"))

    assert sorted(AllocationRecord.objects.values_list("work__name", "phase")) == [("1", "running"), ("2", "ended")]
    assert FailureRecord.objects.get().name == "2"


def test_a_node_keeps_what_a_later_event_leaves_out(tell):
    tell(seen(0, pool="x", max_starting=2, max_active=4), seen(1, state="draining"), seen(2, max_active=None))
    assert NodeRecord.objects.values("pool", "state", "max_starting", "max_active").get() == {
        "pool": "x",
        "state": "draining",
        "max_starting": 2,
        "max_active": None,
    }


def test_what_stands_on_a_node_is_unreachable_until_the_node_is_seen_again(tell):
    tell(placed(0, "a"), started(0, "b"), seen(2, state="down"), seen(3, state="down"), seen(5), seen(6))

    assert waits() == [
        Span("starting", since=0, until=2),
        Span("node_unreachable", since=2, until=5),
        Span("starting", since=5, until=None),
    ]
    assert WaitRecord.objects.get(reason="node_unreachable").lost == 2 * 3
    assert NodeRecord.objects.values("state", "starting", "held", "running").get() == {
        "state": "ready",
        "starting": 1,
        "held": 0,
        "running": 1,
    }


def test_an_event_from_before_a_hold_lands_before_it(pusher, source):
    work = facts.WorkKey("default", "build", "1")
    ingest.ingest(source.pk, [facts.Hold(work, "a", START + at, at == 2, "n1") for at in (2, 5)])
    push(pusher, placed(1))

    assert waits() == [
        Span("starting", since=1, until=2),
        Span("limit", since=2, until=5),
        Span("starting", since=5, until=None),
    ]


def test_a_failure_stands_against_another_end_and_its_log_is_kept_once(tell):
    tell(placed(0), started(1), ended(2), ended(3, outcome="failed", exit_code=9, log="é" * 40_000 + "last!"))

    failure = FailureRecord.objects.get()
    assert (failure.cause, failure.failed_at) == ("Exited with code 9", START + 3)
    assert [event.type for event in failure.events] == ["Placed", "Started", "Failed"]
    assert Tail.objects.get().text == "é" * 32_765 + "last!"
    assert not Transition.objects.filter(event_json__contains="last!").exists()


def test_a_source_that_keeps_no_logs_keeps_none(pusher):
    Source.objects.update(keep_logs=False)
    push(pusher, ended(3, outcome="failed", log="hunter2"))

    assert FailureRecord.objects.exists()
    assert not Tail.objects.exists()
    assert not Transition.objects.filter(event_json__contains="hunter2").exists()


def test_a_long_history_adds_nothing_to_the_cost_of_the_next_event(pusher):
    def cost(at):
        rows = []

        def count(**_):
            rows.append(1)

        post_init.connect(count)
        with CaptureQueriesContext(connection) as queries:
            push(pusher, waiting(at), placed(at + 1, at), started(at + 2, at))
            push(pusher, waiting(at + 4, count=0))
            push(pusher, ended(at + 3, at))  # Late, but it changes no wait.
        return len(queries), len(rows)

    cost(0)
    young = cost(10)
    push(pusher, *(e for at in range(20, 2000, 4) for e in (placed(at, at), started(at + 1, at), ended(at + 2, at))))
    assert cost(3000) == young


def test_many_works_take_no_more_queries_than_two(pusher):
    def queries(names):
        events = [
            e for n in names for e in (waiting(0, n), placed(1, n, name=n), ended(2, n, name=n, outcome="failed"))
        ]
        with CaptureQueriesContext(connection) as made:
            push(pusher, *events)
        return len(made)

    queries(range(2))
    assert queries(range(10, 12)) == queries(range(100, 100 + pushing.PART // 3))


def test_a_sweep_leaves_what_is_open_as_it_was_and_forgets_the_rest(pusher, monkeypatch):
    push(pusher, waiting(0), placed(1, "old"), started(2, "old"), ended(3, "old"))
    push(pusher, waiting(10, count=3), placed(11, "done"), ended(12, "done"), started(13, "running"))
    push(pusher, waiting(0, "over"), work_ended(1, "over"), *(seen(at) for at in range(5)))
    later = time.time() + 40 * DAY
    monkeypatch.setattr(time, "time", lambda: later)

    sweep()
    assert sorted(Transition.objects.values_list("allocation", flat=True)) == ["", "done", "done", "running"]
    assert (Bookmark.objects.count(), Sighting.objects.count(), PushedNode.objects.count()) == (1, 1, 1)
    push(pusher, ended(14, "running"), started(11.5, "done"))
    assert [wait for wait in waits() if wait.until is None] == [Span("capacity", since=10, until=None)]


def test_heartbeats_go_after_a_day_and_changes_of_state_stay(pusher):
    states = ["ready", "ready", "down", "down", "ready", "ready", "ready"]
    push(pusher, *(seen(at - 2 * DAY, state=state) for at, state in enumerate(states)))

    sweep()
    left = Sighting.objects.order_by("time").values_list("time", "down")
    assert [(since_start(at) + 2 * DAY, down) for at, down in left] == [(0, False), (2, True), (4, False), (6, False)]


def test_a_history_that_ended_too_long_ago_is_ignored(pusher):
    at = -40 * DAY
    push(pusher, waiting(at), placed(at + 1), ended(at + 2, outcome="failed"), work_ended(at + 3))
    assert (waits(), WorkRecord.objects.count(), FailureRecord.objects.count()) == ([], 0, 0)
