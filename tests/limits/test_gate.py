"""The gate through its routes, in one process and with `wait=0`."""

import time

import pytest

from api.gate import answers
from dashboard import facts
from dashboard.ingest import ingest
from dashboard.ledger.models import NodeRecord, Source, WaitRecord
from dashboard.limits import reconcile
from dashboard.limits.caps import caps_of
from dashboard.limits.models import Ticket
from tests.limits.support import Caller, granted, in_line
from tests.support import events
from tests.support.facts import allocation, key, node


@pytest.fixture
def gate(api, source):
    return Caller(api, source)


@pytest.fixture
def later(monkeypatch):
    """Moves the clock on, and lets what is overdue lapse."""
    now = [time.time()]
    monkeypatch.setattr(time, "time", lambda: now[0])

    def move(seconds):
        now[0] += seconds
        reconcile.lapse_overdue()

    return move


def test_without_a_limit_everything_passes_and_nothing_waits(gate):
    assert gate.ask("a", node="n1") == granted(node="n1")
    assert gate.ask("b") == granted(node=None)
    assert not WaitRecord.objects.exists()


def test_first_come_first_served_and_asking_again_keeps_the_place(gate):
    gate.limit(max=1)
    assert gate.ask("a", node="n1") == granted(node="n1")
    assert gate.ask("b", node="n1") == in_line(position=1)
    assert gate.ask("c", node="n1") == in_line(position=2)
    assert gate.ask("d", node="n1") == in_line(position=3)
    assert gate.ask("c", node="n1") == in_line(position=2)
    assert gate.ask("b", node="n1") == in_line(position=1)
    assert gate.ask("a", node="n1") == granted(node="n1")
    assert gate.release("a") is True
    assert gate.release("a") is False
    assert gate.ask("d", node="n1") == in_line(position=2)
    assert gate.ask("c", node="n1") == in_line(position=1)
    assert gate.ask("b", node="n1") == granted(node="n1")


def test_a_full_node_blocks_nobody_bound_for_another(gate):
    gate.limit(max=1)
    gate.limit(per="source", max=2)
    assert gate.ask("a", "n1") == granted(node="n1")
    assert gate.ask("b", "n1") == in_line(position=1)
    assert gate.ask("c", "n2") == granted(node="n2")
    assert gate.ask("d", "n3") == in_line(position=2)
    gate.release("c")
    assert gate.ask("d", "n3") == granted(node="n3")
    assert gate.ask("b", "n1") == in_line(position=1)


def test_a_limit_may_name_a_pool_or_a_node(gate, source):
    ingest(source.pk, [node("n1", pool="x"), node("n2", pool="x"), node("n3", pool="y"), node("n4", pool="y")])
    gate.limit(per="pool", pool="x", max=1)
    gate.limit(node="n3", max=1)
    assert gate.ask("a", "n1") == granted(node="n1")
    assert gate.ask("b", "n2") == in_line(position=1)
    assert gate.ask("c", "n3") == granted(node="n3")
    assert gate.ask("d", "n3") == in_line(position=1)
    assert gate.ask("e", "n4") == granted(node="n4")
    assert gate.ask("f", "n4") == granted(node="n4")


def test_names_lose_their_padding_as_they_do_in_events(gate):
    gate.limit(max=1, node=" n1 ")
    assert gate.ask("a\r\n", "n1\n") == granted(node="n1")
    assert gate.ask(" a", "n1") == granted(node="n1")
    assert gate.ask(7, "n1 ") == in_line(position=1)
    assert gate.ask("7") == in_line(position=1)


def test_a_watched_limit_holds_nothing(gate):
    gate.limit(max=1, mode="watch")
    assert gate.ask("a", "n1") == granted(node="n1")
    assert gate.ask("b", "n1") == granted(node="n1")


def test_the_lower_of_the_limit_and_the_nodes_own_cap_wins(gate, source):
    ingest(source.pk, [node("n1", max_active=1), node("n2", max_active=5)])
    assert gate.ask("a", "n1") == granted(node="n1")
    assert gate.ask("b", "n1") == in_line(position=1)
    gate.limit(max=2)
    assert gate.ask("c", "n2") == granted(node="n2")
    assert gate.ask("d", "n2") == granted(node="n2")
    assert gate.ask("e", "n2") == in_line(position=1)
    caps = caps_of(NodeRecord.objects.all())
    assert {one.name: caps[one.pk]["active"].max for one in NodeRecord.objects.all()} == {"n1": 1, "n2": 2}
    ingest(source.pk, [node("n1", at=1, max_active=2)])
    assert gate.stage("b") == "starting"


def test_raising_a_limit_admits_at_once_and_lowering_it_stops_nothing(gate, api):
    route = f"/api/v1/limits/{gate.limit(max=1)}/"
    [gate.ask(name, "n1") for name in "abcd"]
    api.patch(route, {"max": 3}, "application/json")
    assert [gate.stage(name) for name in "abcd"] == ["starting"] * 3 + ["waiting"]
    api.patch(route, {"max": 1}, "application/json")
    gate.release("a")
    assert gate.ask("b", "n1") == granted(node="n1")
    assert gate.ask("c", "n1") == granted(node="n1")
    assert gate.ask("d", "n1") == in_line(position=1)
    api.delete(route)
    assert gate.stage("d") == "starting"


@pytest.mark.parametrize(
    ("news", "frees"),
    [
        (allocation("a", 1), set()),
        (allocation("a", 1, None, started=1), {"starting"}),
        (allocation("a", 1, "template"), {"starting"}),
        (node("n1", 1, state="down"), {"starting"}),
        (node("n1", 1, state="draining"), set()),
        (allocation("a", 1, None, ended=1, outcome="failed"), {"starting", "active"}),
    ],
)
@pytest.mark.parametrize("kind", ["starting", "active"])
def test_events_free_slots(gate, source, kind, news, frees):
    gate.limit(kind=kind, max=1)
    [gate.ask(name, "n1") for name in "ab"]
    ingest(source.pk, [news])
    assert gate.stage("b") == ("starting" if kind in frees else "waiting")


def test_an_acquire_after_the_events_holds_only_what_is_still_true(gate, source):
    gate.limit(kind="starting", max=1)
    ingest(source.pk, [allocation("ended", 1, None, ended=1, outcome="failed"), allocation("runs", 1, None, started=1)])
    assert gate.ask("ended", "n1") == granted(node="n1")
    assert gate.ask("runs", "n1") == granted(node="n1")
    assert gate.ask("a", "n1") == granted(node="n1")
    assert gate.ask("ended", "n1") == granted(node="n1")
    assert gate.ask("runs", "n1") == granted(node="n1")
    assert gate.ask("b", "n1") == in_line(position=1)


def test_a_name_that_another_work_has_finished_with_is_held_like_any_other(gate, client_with, source):
    farm = client_with("ingest", source=source)
    gate.limit(kind="starting", max=1)
    events.push(farm, events.ended(0, "a", name="1"))
    assert gate.ask("first", "n1") == granted(node="n1")
    assert gate.ask("a", "n1", name="1") == granted(node="n1")
    assert gate.ask("a", "n1", name="2") == in_line(position=1)
    events.push(farm, events.placed(1, "a", name="2"))
    assert NodeRecord.objects.get().held == 1
    assert gate.ask("b", "n1") == in_line(position=2)
    assert gate.ask("a", "n1", name="2") == in_line(position=1)
    gate.release("first")
    assert gate.ask("a", "n1", name="2") == granted(node="n1")
    assert gate.ask("b", "n1") == in_line(position=1)
    events.push(farm, events.started(2, "a", name="2"))
    assert gate.ask("b", "n1") == granted(node="n1")
    assert [gate.release("a"), gate.release("a")] == [True, False]


def test_a_release_leaves_alone_a_name_that_only_begins_alike(gate):
    gate.ask("a~1", "n1")
    assert gate.release("a") is False


def test_starting_while_in_line_is_a_bypass_counted_once(gate, source):
    gate.limit(max=1)
    [gate.ask(name, "n1") for name in "abc"]
    ingest(source.pk, [allocation("b", 1, None, started=1)])
    assert gate.ask("b", "n1") == granted(node="n1")
    assert gate.ask("b", "n1") == granted(node="n1")
    assert gate.ask("c", "n1") == in_line(position=1)
    assert list(Ticket.objects.filter(ending="bypassed").values_list("allocation", flat=True)) == ["b"]


def test_a_place_lapses_a_minute_after_its_last_request(gate, later):
    gate.limit(max=1)
    [gate.ask(name, "n1") for name in "abc"]
    later(59)
    assert gate.ask("c", "n1") == in_line(position=2)
    later(2)
    assert gate.ask("c", "n1") == in_line(position=1)
    assert gate.ask("b", "n1") == in_line(position=2)


def test_a_grant_that_nobody_comes_for_goes_when_its_place_would_have(gate, later):
    gate.limit(max=1)
    [gate.ask(name, "n1") for name in "abc"]
    later(30)
    gate.release("a")
    assert gate.ask("c", "n1") == in_line(position=1)
    later(31)
    assert gate.stage("c") == "starting"


def test_a_lease_lapses_unless_renewed(gate, later):
    gate.limit(max=1)
    assert gate.ask("a", "n1", ttl=10) == granted(node="n1")
    assert gate.ask("b", "n1") == in_line(position=1)
    later(9)
    gate.ask("a", "n1")
    later(9)
    assert gate.stage("b") == "waiting"
    later(2)
    assert gate.stage("b") == "starting"


def test_a_start_that_takes_too_long_gives_up_only_its_starting_slot(gate, later):
    gate.limit(kind="starting", max=1, start_timeout=20)
    [gate.ask(name, "n1") for name in "ab"]
    later(21)
    assert [gate.stage(name) for name in "ab"] == ["active", "starting"]


def test_a_followed_allocation_holds_its_slot_without_renewing(api, later):
    source = Source.objects.create(name="nomad", kind="nomad")
    gate = Caller(api, source)
    ingest(source.pk, [facts.Node("4f2a", "client", 0), allocation("a", 0, node="4f2a")])
    assert gate.ask("a") == granted(node="client")
    assert gate.ask("never-seen", "client") == granted(node="client")
    later(2 * 86400)
    assert [gate.stage(name) for name in ("a", "never-seen")] == ["active", "closed"]


def test_a_followed_allocation_that_stops_asking_has_bypassed_the_gate(api, later):
    source = Source.objects.create(name="nomad", kind="nomad")
    gate = Caller(api, source)
    ingest(source.pk, [node(max_starting=1), allocation("a", 0), allocation("b", 0)])
    assert gate.ask("a") == granted(node="n1")
    assert gate.ask("b") == in_line(position=1)
    later(61)
    assert Ticket.objects.get(allocation="b").ending == "bypassed"


def test_a_grant_heard_of_as_the_request_ran_out_lasts_in_full(gate, later):
    gate.limit(max=1)
    [gate.ask(name, "n1") for name in "ab"]
    later(1)
    gate.release("a")
    assert answers.current_answers([Ticket.objects.get(allocation="b").pk]) == [({"node": "n1"}, 200)]
    later(299)
    assert gate.stage("b") == "starting"


def test_a_concourse_build_holds_until_it_ends(api, later):
    source = Source.objects.create(name="concourse", kind="concourse")
    gate = Caller(api, source)
    gate.limit(per="source", max=1)
    assert gate.ask("1", name="1") == granted(node=None)
    later(3600)
    assert gate.ask("2", name="2") == in_line(position=1)
    ingest(source.pk, [facts.Work(key(name="1"), time.time(), ended=True)])
    assert gate.ask("2", name="2") == granted(node=None)
    assert gate.ask("1", name="1") == granted(node=None)
    assert gate.ask("3", name="3") == in_line(position=1)


def test_the_end_of_an_earlier_run_frees_nothing(gate, source):
    gate.limit(max=1)
    ingest(source.pk, [facts.Work(key(), time.time(), ended=True)])
    assert gate.ask("a", "n1") == granted(node="n1")
    assert gate.ask("b", "n1") == in_line(position=1)
    ingest(source.pk, [facts.Work(key(), time.time(), reference="changed", ended=True)])
    assert [gate.stage(name) for name in "ab"] == ["starting", "waiting"]


def test_the_end_of_a_work_frees_only_what_is_not_on_a_node(gate, source):
    gate.limit(max=2)
    ingest(source.pk, [allocation(name, 0) for name in "acd"])
    [gate.ask(name, "n1") for name in "abcd"]
    ingest(source.pk, [facts.Work(key(), time.time(), ended=True)])
    assert [gate.stage(name) for name in "abcd"] == ["starting", "closed", "starting", "waiting"]


def test_a_dispatcher_is_given_the_least_busy_ready_node(gate, source):
    nodes = [node("n1", pool="p"), node("n2", pool="p"), node("n3", pool="p", state="draining"), node("n4", pool="q")]
    ingest(source.pk, [*nodes, allocation("ungated", 0, None, started=0)])
    assert gate.ask("a", pool="p") == granted(node="n2")
    ingest(source.pk, [allocation("a", 1, None, node="n2", started=1)])
    assert gate.ask("b", pool="p") == granted(node="n1")
    assert gate.ask("c", pool="p") == granted(node="n2")
    assert gate.ask("a", pool="p") == granted(node="n2")
    gate.limit(max=1)
    assert gate.ask("d", pool="p") == in_line(position=1)
    assert gate.ask("e", pool="p") == in_line(position=2)
    assert "each of the 2 ready nodes in pool p is at the limit of 1 active per node" in gate.last["summary"]
    ingest(source.pk, [node("n3", 1, pool="p")])
    assert gate.ask("d", pool="p") == granted(node="n3")
    assert gate.ask("e", pool="p") == in_line(position=1)


def test_a_pool_with_no_nodes_is_a_name_to_count_under_unless_nodes_are_limited(gate, source):
    gate.limit(per="pool", max=1)
    assert gate.ask("a", pool="p") == granted(node=None)
    assert gate.ask("b", pool="p") == in_line(position=1)
    assert gate.ask("c", pool="q") == granted(node=None)
    gate.limit(max=1)
    assert gate.ask("d", pool="r") == in_line(position=1)
    assert "pool r has no ready node" in gate.last["summary"]
    ingest(source.pk, [node("n1", pool="r")])
    assert gate.ask("d", pool="r") == granted(node="n1")


@pytest.mark.parametrize("reason", ["capacity", "no_nodes", "nodes_unavailable", "constraint", "limit"])
@pytest.mark.parametrize("reported", [1, 2])
def test_a_copy_that_is_reported_waiting_and_is_in_line_is_demand_once(gate, client_with, source, reason, reported):
    waiting = events.waiting(0, "g", pool="p", reason=reason, count=reported)
    events.push(client_with("ingest", source=source), events.seen(0, pool="p", max_active=1), waiting)
    assert gate.ask("first", pool="p", job="other") == granted(node="n1")
    assert gate.ask("a", pool="p") == in_line(position=1)
    assert gate.ask("b", pool="p") == in_line(position=2)
    (demand,) = gate.client.get("/api/v1/demand/").json()["results"]
    assert (demand["waiting"], demand["nodes_wanted"]) == (2, 2)


@pytest.mark.parametrize(
    ("limit", "words"),
    [
        ({"node": "n1"}, "node n1 is at its limit of 1 active."),
        ({"pool": "p"}, "node n1 is at the limit of 1 active per node in pool p."),
        ({"per": "pool", "pool": "p"}, "pool p is at its limit of 1 active."),
    ],
)
def test_a_place_names_its_limit_without_repeating_itself(gate, limit, words):
    gate.limit(max=1, **limit)
    [gate.ask(name, "n1", pool="p") for name in "ab"]
    assert gate.last["summary"] == f"Waiting for worker capacity: number 1 in line; {words}"


def test_a_max_of_0_is_refused_with_what_to_do_instead(gate):
    assert "To have no limit, delete it" in gate.post("limits/", kind="active", per="node", max=0).json()["max"][0]


def test_held_work_is_a_wait_with_its_place_and_holders(gate, api, source):
    gate.limit(kind="starting", max=1)
    gate.ask("a", "n1", job="first")
    gate.ask("b", "n1", job="second")
    ingest(source.pk, [allocation(name, 0) for name in "cd"])
    [gate.ask(name) for name in "cd"]
    wait, _ = api.get("/api/v1/waits/?open=true&reason=limit").json()["results"]
    assert wait["summary"] == (
        "Waiting for worker capacity: the first of 2 copies is number 2 in line; "
        "node n1 is at the limit of 1 starting per node."
    )
    holders = api.get(f"/api/v1/waits/{wait['id']}/").json()["holders"]
    assert [(holder["job"], holder["node"]) for holder in holders] == [("first", "n1")]
    assert NodeRecord.objects.get().held == 2
    [gate.release(name) for name in "abc"]
    assert not WaitRecord.objects.filter(reason="limit", ended_at=None).exists()


def test_explaining_a_long_line_takes_no_more_queries(gate, api, django_assert_max_num_queries):
    gate.limit(max=1)
    for number in range(30):
        gate.ask(f"a{number}", f"n{number % 10}", job=f"job{number}")
    with django_assert_max_num_queries(9):
        assert len(api.get("/api/v1/waits/").json()["results"]) == 20


def test_ingest_pays_one_query_while_nobody_is_at_the_gate(source, django_assert_num_queries):
    with django_assert_num_queries(1):
        reconcile.follow_changes(source, reconcile.LedgerChanges([NodeRecord()], [], []))


@pytest.mark.parametrize(
    ("query", "body", "field"),
    [
        ("?wait=nan", {}, "wait"),
        ("?wait=-1", {}, "wait"),
        ("?wait=3601", {}, "wait"),
        ("", {"ttl": 0}, "ttl"),
        ("", {"ttl": "inf"}, "ttl"),
        ("", {"job": "a\0"}, "job"),
        ("", {"allocation": "x" * 501}, "allocation"),
        ("", {"allocation": ""}, "allocation"),
        ("", {"node": []}, "node"),
        ("", {"source": "nowhere"}, "source"),
        ("", {"source": None}, "source"),
    ],
)
def test_a_bad_request_names_its_field(api, source, query, body, field):
    good = {"source": "ci", "job": "j", "name": "n", "allocation": "a"}
    reply = api.post(f"/api/v1/gate/acquire/{query}", good | body, "application/json")
    assert (reply.status_code, list(reply.json())) == (400, [field])
    assert not Ticket.objects.exists()


@pytest.mark.parametrize("route", ["acquire", "release"])
def test_the_gate_needs_its_scope_and_keeps_a_token_to_its_source(client, client_with, source, route):
    Source.objects.create(name="other", kind="pushed")

    def status(caller, **more):
        body = {"job": "j", "name": "n", "allocation": "a"} | more
        return caller.post(f"/api/v1/gate/{route}/", body, "application/json").status_code

    assert status(client, source="ci") == 401
    assert status(client_with("read", "ingest", source=source)) == 403
    assert status(client_with("gate", source=source), source="other") == 403
    assert status(client_with("gate", source=source)) == 200
