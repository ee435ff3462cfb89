from collections import namedtuple
from itertools import permutations

from dashboard import facts
from dashboard.ingest import ingest
from dashboard.ledger.models import Source
from dashboard.retention import failure_context
from dashboard.retention.models import FailureRecord
from tests.retention.support import ended, failure
from tests.support.facts import T, allocation, key, queue

Span = namedtuple("Span", ["reason", "since", "until"])


def around(source, stated):
    ingest(source.pk, stated)
    return failure_context.of(FailureRecord.objects.get(source=source))


def spans(found):
    return [Span(wait.reason, wait.since - T, wait.until - T) for wait in found.waits]


def test_only_those_starting_on_its_node_at_that_moment_are_counted(source):
    others = [
        allocation("still starting", 1, work=key("x")),
        allocation("started later", 2, work=key("x")),
        allocation("started later", 20, None, work=key("x"), placed=2, started=20),
        allocation("first seen running", 30, None, work=key("y"), placed=3, started=15),
        allocation("running", 4, None, work=key("x"), started=4),
        allocation("running, nobody knows since when", 4, None, work=key("y")),
        ended("ended", 5, work=key("x")),
        allocation("placed later", 11, work=key("x")),
        allocation("elsewhere", 1, node="n2", work=key("x")),
        allocation("held by a template", 1, "template", work=key("z")),
        allocation("at the gate", 1, work=key("x")),
        facts.Hold(key("x"), "at the gate", T + 2, True, "n1"),
    ]
    found = around(source, [*others, allocation("a", 0), ended("a", 10, placed=0), failure(at=10)])
    assert found.others_starting == 3
    assert [(other.job, other.count) for other in found.neighbours] == [("x", 2), ("y", 1)]


def test_the_waits_are_those_that_this_copy_can_have_been_in(source):
    earlier = [queue(0, reason="port"), queue(5, 0)]
    own = [queue(10, 3), queue(20, 2), allocation("a", 20, "template", wanted=10), allocation("a", 25, placed=20)]
    elsewhere = [allocation("b", 21, "predecessor", node="n2")]
    run = [allocation("a", 30, None, placed=20, started=30), allocation("c", 31)]
    restart = [allocation("a", 35, "retry_delay", placed=20), allocation("a", 38, None, placed=20)]
    found = around(source, [*earlier, *own, *elsewhere, *run, *restart, ended("a", 40, placed=20), failure(at=40)])
    assert spans(found) == [
        Span("capacity", since=10, until=20),
        Span("template", since=20, until=25),
        Span("starting", since=25, until=30),
        Span("retry_delay", since=35, until=38),
    ]


def test_without_a_time_at_which_it_was_wanted_the_unbroken_run_is_taken(source):
    stated = [queue(0, reason="quota"), queue(2, 0), queue(5, reason="port"), queue(8), queue(9, 0), allocation("a", 9)]
    found = around(source, [*stated, ended("a", 12, placed=9), failure(at=12)])
    assert spans(found) == [
        Span("port", since=5, until=8),
        Span("capacity", since=8, until=9),
        Span("starting", since=9, until=12),
    ]


def test_one_that_was_never_placed_has_its_waits_and_no_count(source):
    found = around(source, [queue(0, reason="no_nodes"), queue(7, 0), failure(at=7, node="")])
    assert (spans(found), found.others_starting) == ([Span("no_nodes", since=0, until=7)], None)


def test_the_order_of_arrival_makes_no_difference(db):
    own = (queue(0), queue(3, 0), allocation("a", 3, wanted=0), ended("a", 9, placed=3))
    news = [failure(at=9), facts.History(key(), own), facts.History(key("x"), (allocation("b", 4, work=key("x")),))]
    seen = set()
    for number, order in enumerate(permutations(news)):
        source = Source.objects.create(name=f"s{number}", kind="pushed")
        for fact in order:
            ingest(source.pk, [fact])
        seen.add(around(source, []))
    [found] = seen
    assert (len(found.waits), found.others_starting) == (2, 1)
