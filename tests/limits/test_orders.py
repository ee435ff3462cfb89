"""Limits per namespace and job, their filters, and the orders of a line."""

import random
import sys
from collections import Counter
from itertools import product

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from api.gate import answers
from dashboard import facts
from dashboard.common.viewer import READER, reader_of
from dashboard.ingest import ingest
from dashboard.ledger.models import NodeRecord
from dashboard.limits import dispatching, gate, operator_actions, queries
from dashboard.limits.autoscaling import waiting_for_a_node
from dashboard.limits.gate import Ask, acquire_all, release
from dashboard.limits.models import GRANTED, Limit, Ticket
from dashboard.limits.queue_positions import positions_of
from dashboard.limits.slot_usage import SlotUsage
from dashboard.simulate.model import Copy, Requirement, SlotLimit
from dashboard.simulate.simulator import simulate
from tests.limits.support import Caller, in_line
from tests.support.facts import T, allocation, key, node


@pytest.fixture
def caller(api, source):
    return Caller(api, source)


def holders():
    return list(Ticket.objects.filter(stage__in=GRANTED).order_by("id").values_list("allocation", flat=True))


def positions():
    line = list(Ticket.objects.filter(stage="waiting"))
    found = positions_of(line)
    return {ticket.allocation: found[ticket.pk].position for ticket in line}


def test_each_namespace_and_job_has_its_own_slots(caller):
    caller.limit(per="namespace", max=2)
    caller.limit(per="job", max=1)
    assert caller.ask("a", namespace="red", job="x") is None
    assert caller.ask("b", namespace="red", job="x") == in_line(position=1)
    assert caller.last["summary"].endswith("number 1 in line; job x is at its limit of 1 active.")
    assert caller.ask("c", namespace="blue", job="x") is None
    assert caller.ask("d", namespace="red", job="y") is None
    assert caller.ask("e", namespace="red", job="z") == in_line(position=2)
    assert caller.last["summary"].endswith("namespace red is at its limit of 2 active.")
    caller.release("a")
    assert holders() == ["b", "c", "d"]


def test_dispatches_count_with_their_parent_even_if_that_is_learnt_later(caller, source):
    caller.limit(per="job", job="etl", max=1)
    ingest(source.pk, [facts.Work(key("etl/dispatch-2"), T, parent="etl")])
    assert caller.ask("a", job="etl/dispatch-1") is None
    ingest(source.pk, [facts.Work(key("etl/dispatch-1"), T, parent="etl")])
    assert caller.ask("b", job="etl/dispatch-2") == in_line(position=1)


def test_a_filter_holds_and_counts_only_what_it_matches(caller):
    caller.limit(per="source", namespace="team-*", job="*test", max=1)
    assert caller.ask("a", namespace="team-a", job="build") is None
    assert caller.ask("b", namespace="Team-a", job="test") is None
    assert caller.ask("c", namespace="team-a", job="test") is None
    assert caller.ask("d", namespace="team-b", job="unit-test") == in_line(position=1)
    assert "whywait's limit of 1 active for matching jobs in matching namespaces" in caller.last["summary"]


def test_priority_comes_from_the_request_or_else_the_work(caller, source):
    caller.limit(per="source", max=1, order="priority")
    ingest(source.pk, [facts.Work(key("batch"), T, priority=50)])
    [caller.ask(name, job="batch") for name in "abc"]
    assert caller.ask("plain", job="other", priority="unreadable") == in_line(position=3)
    assert caller.ask("hotfix", job="batch", priority=95) == in_line(position=1)
    assert "number 1 in line (the highest priority goes first, and it has 95)" in caller.last["summary"]
    ingest(source.pk, [facts.Work(key("other"), T, priority=60)])
    assert caller.ask("c", job="batch", priority=70) == in_line(position=2)
    assert positions() == {"hotfix": 1, "c": 2, "plain": 3, "b": 4}
    line = queries.gate_overview(READER, [source], "", 1).line.rows
    assert [ticket.allocation for ticket, _ in line] == ["hotfix", "c", "plain", "b"]
    caller.release("a")
    assert holders() == ["hotfix"]


def test_fair_overrules_priority_which_overrules_oldest(caller):
    caller.limit(per="source", max=2)
    caller.limit(per="source", max=100, order="priority")
    [caller.ask(name, namespace="red") for name in "abc"]
    caller.ask("urgent", namespace="red", priority=9)
    assert caller.ask("blue", namespace="blue") == in_line(position=3)
    caller.limit(per="source", max=100, order="fair")
    assert positions() == {"blue": 1, "urgent": 2, "c": 3}
    caller.release("a")
    assert holders() == ["b", "blue"]


def test_the_order_of_a_limit_per_node_reaches_work_that_waits_for_any_node(caller, source):
    ingest(source.pk, [node("n1", pool="p"), node("n2", pool="p")])
    caller.limit(max=1, order="fair")
    [caller.ask(name, pool="p", namespace="red") for name in "abcd"]
    assert caller.ask("blue", pool="p", namespace="blue") == in_line(position=1)
    caller.release("a")
    assert holders() == ["b", "blue"]


LIMIT_SETS = [
    [{"per": "source", "max": 1, "order": order}, *more]
    for order, more in [
        ("priority", []),
        ("fair", []),
        ("oldest", [{"per": "namespace", "max": 5, "order": "priority"}]),
        ("priority", [{"per": "job", "max": 5, "order": "priority"}]),
        ("oldest", [{"per": "source", "namespace": "n1", "max": 5, "order": "priority"}]),
    ]
]


@pytest.mark.parametrize("limits", LIMIT_SETS)
def test_positions_are_the_order_in_which_the_line_is_then_granted(source, limits):
    draw = random.Random(1)
    Limit.objects.bulk_create(Limit(source=source, kind="active", **terms) for terms in limits)
    works = [key(f"j{draw.randrange(2)}", namespace=f"n{draw.randrange(3)}") for _ in range(13)]
    acquire_all(source.pk, [Ask(work, f"a{n}", priority=draw.randrange(3)) for n, work in enumerate(works)])
    told, granted = positions(), {}
    for turn in range(1, 13):
        release(source.pk, *holders())
        granted[holders()[0]] = turn
    assert granted == told


@pytest.mark.parametrize("seed", range(3))
def test_the_simulator_grants_as_the_gate_does(source, seed):
    draw = random.Random(seed)
    terms = [("source", 4, "priority"), ("job", 1, "oldest"), ("namespace", 3, "priority"), ("source", 5, "fair")]
    terms = draw.sample(terms[1:], 2) + terms[:1]
    terms.sort(key=lambda each: each[0] != "source")
    Limit.objects.bulk_create(Limit(source=source, kind="active", per=p, max=m, order=o) for p, m, o in terms)
    limits = [
        SlotLimit(m, by_priority=o == "priority", fair=o == "fair", per_namespace=p == "namespace", per_job=p == "job")
        for p, m, o in terms
    ]
    needs = [Requirement((), draw.randrange(3), None, (0, 1, 2), *draw.choices("xyz", k=2)) for _ in range(20)]
    copies = [Copy(need, 0, 1 + draw.random()) for need in needs]
    acquire_all(
        source.pk, [Ask(key(r.job, "g", r.namespace), str(n), priority=r.priority) for n, r in enumerate(needs)]
    )
    granted_at, now = {}, 0
    while running := [int(name) for name in holders()]:
        granted_at = dict.fromkeys(running, now) | granted_at
        now, ending = min((granted_at[n] + copies[n].runs_for, n) for n in running)
        release(source.pk, str(ending))
    assert simulate([], copies, limits).granted_at == [granted_at[n] for n in range(20)]


@pytest.mark.parametrize("seed", range(3))
def test_under_fair_a_flood_of_urgent_work_starves_no_team(source, seed):
    """Every team has work in line throughout, and there is a slot for each. Any holder may end next."""
    draw, teams = random.Random(seed), ["flood", "red", "blue"]
    Limit.objects.create(source=source, kind="active", per="source", max=3 + seed, order="fair")
    asks = [
        Ask(key(namespace=team), f"{team}-{n}", priority=90 * (team == "flood")) for team in teams for n in range(25)
    ]
    acquire_all(source.pk, asks)
    for name in holders():
        release(source.pk, name)
    for _ in range(12):
        held = Counter(name.split("-")[0] for name in holders())
        assert set(held) == set(teams)
        assert max(held.values()) - min(held.values()) <= 1
        release(source.pk, draw.choice(holders()))


def cost(action):
    """Returns how many queries the action makes, and how many Python functions it calls."""
    calls = Counter()
    with CaptureQueriesContext(connection) as made:
        sys.setprofile(lambda frame, event, argument: calls.update([event]))
        try:
            action()
        finally:
            sys.setprofile(None)
    return len(made), calls["call"] + calls["c_call"]


@pytest.mark.parametrize("order", ["oldest", "priority", "fair"])
@pytest.mark.usefixtures("stopped_clock")
def test_a_first_ask_and_a_release_cost_no_more_in_a_long_line(source, order):
    def join(first, last):
        numbers = range(first, last)
        acquire_all(source.pk, [Ask(key(namespace=f"t{n % 20}"), f"a{n}", "n1", priority=n % 7) for n in numbers])

    def costs(name):
        holder, ask = holders()[0], Ask(key(namespace="t0"), name, "n1")
        return cost(lambda: answers.acquire(source.pk, [ask])), cost(lambda: release(source.pk, holder))

    Limit.objects.create(source=source, kind="active", per="source", max=5, order=order)
    Limit.objects.create(source=source, kind="active", per="namespace", max=1)
    join(0, 60)
    costs("warming up")
    short = costs("short")
    join(60, 600)
    for (few_queries, few_calls), (queries_made, calls) in zip(short, costs("long"), strict=True):
        assert queries_made == few_queries
        assert calls < 1.1 * few_calls


def test_raising_a_fair_limit_grants_a_crowd_evenly_without_a_query_for_each(source):
    ingest(source.pk, [node(f"n{n}", pool="p") for n in range(150)])
    Limit.objects.create(source=source, kind="active", per="node", max=2)
    limit = Limit.objects.create(source=source, kind="active", per="source", max=1, order="fair")
    acquire_all(source.pk, [Ask(key(namespace=f"t{n // 120}"), f"a{n}", pool="p") for n in range(360)])
    limit.max = 270
    with CaptureQueriesContext(connection) as made:
        operator_actions.save_limit(limit, "test")
    grants = Ticket.objects.filter(stage__in=GRANTED)
    assert Counter(grants.values_list("namespace", flat=True)) == {"t0": 90, "t1": 90, "t2": 90}
    assert Counter(Counter(grants.values_list("node", flat=True)).values()) == {2: 120, 1: 30}
    assert len(made) < 270


def test_the_nodes_that_sql_finds_free_are_those_with_no_full_cap(source):
    caps = [{}, {"max_active": 0}, {"max_active": 2}, {"max_starting": 1}]
    ingest(source.pk, [node(f"n{n}", pool="p", **caps[n % 4]) for n in range(12)])
    gate.acquire_all(source.pk, [Ask(key(namespace="ab"[n % 2]), f"a{n}", f"n{n % 7}") for n in range(12)])
    ingest(source.pk, [allocation(f"a{n}", 1, None, node=f"n{n}", work=key(namespace="a"), started=1) for n in (0, 2)])
    ticket, sizes = Ticket(pool="p", namespace="a", job="build"), set()
    filters = [{}, {"node": "n0"}, {"pool": "q"}, {"namespace": "a*"}, {"namespace": "b"}, {"job": "build"}]
    for kind, most, only in product(["starting", "active"], [1, 2], filters):
        Limit.objects.all().delete()
        Limit.objects.create(source=source, per="node", kind=kind, max=most, **only)
        usage, nodes = SlotUsage(source), list(NodeRecord.objects.all())
        usage.count({cap.scope for each in nodes for cap in usage.caps(each, ticket)})
        free = {each for each in nodes if not usage.full(each, ticket)}
        assert set(dispatching.free_nodes(source, "p", usage.node_limits(ticket))) == free
        sizes.add(len(free))
    assert len(sizes) > 3


def test_no_node_is_wanted_for_work_behind_its_namespaces_limit(caller, source):
    ingest(source.pk, [node(pool="p", max_active=1)])
    caller.limit(per="namespace", max=2)
    [caller.ask(f"{team}{n}", pool="p", namespace=team) for team in ("red", "blue") for n in range(4)]
    assert waiting_for_a_node(READER, source) == {"p": 3}


def test_a_team_reads_no_other_teams_namespace_or_job(caller, source):
    for terms in ({"per": "namespace"}, {"per": "job"}, {"per": "job", "mode": "watch"}, {"job": "secret"}):
        caller.limit(max=5, **terms)
    caller.limit(max=5, namespace="secret")
    caller.limit(per="source", max=2, namespace="*e*")
    [caller.ask(name, "n1", namespace=name, job=name) for name in ("secret", "red")]
    caller.ask("waiter", "n1", namespace="red")
    ingest(source.pk, [allocation(name, 0, work=key(name, "g", name)) for name in ("secret", "red")])

    def read(viewer):
        seen = queries.gate_overview(viewer, [source], "", 1), queries.gate_of(viewer, NodeRecord.objects.get())
        return repr(seen)

    assert "secret / secret" in read(READER)
    assert "red / red" in read(reader_of("red"))
    assert "secret" not in read(reader_of("red"))
    assert "*e*" not in caller.last["summary"]
