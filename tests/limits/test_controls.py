"""An operator's controls do what they say."""

import re
import time

import pytest
from django.utils.html import strip_tags

from dashboard.boosts.models import Maximum
from dashboard.facts import Work
from dashboard.ingest import ingest
from dashboard.ledger.models import NodeRecord, Source
from dashboard.limits import expiry
from dashboard.limits.cautions import cautions_for
from dashboard.limits.models import Change, Limit, Ticket
from tests.limits.support import Caller, granted, in_line
from tests.support import events
from tests.support.facts import T, allocation, key, node

DAY = 86400


@pytest.fixture
def gate(api, source):
    return Caller(api, source)


def press(operator, button, name):
    pk = Ticket.objects.filter(allocation=name).latest("id").pk
    return operator.post(f"/limits/tickets/{pk}/{button}/", follow=True).text


def add_limit(operator, source, **terms):
    form = {"source": source.pk, "kind": "active", "per": "node", "max": 2, "mode": "enforce", "start_timeout": 600}
    return operator.post("/admin/limits/limit/add/", form | terms, follow=True)


@pytest.mark.parametrize("started", [True, False])
def test_a_freed_holder_does_not_take_its_slot_back_by_renewing(gate, source, operator, started):
    gate.limit(max=1)
    gate.ask("hung", "n1")
    ingest(source.pk, [allocation("hung", 0, None, started=0) if started else allocation("hung", 0)])
    assert "is freed" in press(operator, "free", "hung")
    assert gate.ask("hung", "n1") == granted(node="n1")
    assert gate.ask("next", "n1") == granted(node="n1")
    assert "and 1 more without a slot" in operator.get("/limits/").text


def test_a_freed_name_queues_again_once_it_is_released(gate, operator):
    gate.limit(max=1)
    [gate.ask(name, "n1") for name in "ab"]
    press(operator, "free", "a")
    gate.release("a")
    assert gate.ask("a", "n1") == in_line(position=1)


def test_tickets_stay_in_their_pool_when_their_node_moves(gate, source):
    ingest(source.pk, [node(pool="gpu")])
    gate.limit(per="pool", pool="gpu", max=1)
    [gate.ask(name, "n1", pool="gpu") for name in "abc"]
    ingest(source.pk, [node(at=1, pool="cpu")])
    assert gate.ask("other", "n1", pool="cpu") == granted(node="n1")
    assert [gate.ask(name, "n1", pool="gpu") for name in "abc"] == [
        granted(node="n1"),
        in_line(position=1),
        in_line(position=2),
    ]
    assert gate.ask("raced", "n1", pool="gpu", keep_pool=True) == in_line(position=3)
    assert gate.ask("follows its node", "n1", pool="gpu") == granted(node="n1")


def test_buttons_say_what_happened_and_a_second_press_is_no_error(gate, operator):
    gate.limit(max=1)
    [gate.ask(name, "n1") for name in "abcd"]
    assert operator.get("/limits/").text.count("data-confirm=") == 7
    assert "build g was let through." in press(operator, "let-through", "b")
    again = press(operator, "let-through", "b")
    assert '<p class="notice" role="status">build g has a slot already.' in again
    assert "was removed from the line" in press(operator, "remove", "c")
    assert gate.ask("d", "n1") == in_line(position=1)
    assert "2 hold a slot, which is over the limit. The line moves when all of them have ended." in str(
        gate.client.get("/api/v1/waits/?open=true").json()
    )
    assert "has left the line" in press(operator, "let-through", "c")


def test_a_changed_start_timeout_reaches_a_grant_that_is_stuck(gate, api):
    pk = gate.limit(kind="starting", max=1)
    [gate.ask(name, "n1") for name in "ab"]
    Ticket.objects.filter(allocation="a").update(granted_at=time.time() - 100)
    api.patch(f"/api/v1/limits/{pk}/", {"start_timeout": 60}, "application/json")
    assert [gate.stage(name) for name in "ab"] == ["active", "starting"]


def test_a_nodes_own_cap_is_shown_while_idle_and_can_be_changed_or_removed(gate, source, operator, client_with):
    events.push(client_with("ingest", source=source), events.seen(0, pool="p", max_active=1, state="down"))
    route = NodeRecord.objects.get().get_absolute_url()
    assert "0 of 1" in operator.get("/limits/").text
    assert 'name="max" value="1"' in operator.get(route).text
    [gate.ask(name, "n1") for name in "abc"]
    assert "was not changed" in operator.post(f"{route}cap/", {"kind": "active", "max": "-1"}, follow=True).text
    operator.post(f"{route}cap/", {"kind": "active", "max": 2})
    assert [gate.stage(name) == "waiting" for name in "bc"] == [False, True]
    operator.post(f"{route}cap/", {"kind": "active", "max": "", "remove": "yes"})
    assert NodeRecord.objects.values_list("max_active", "pool", "state").get() == (None, "p", "down")
    assert gate.stage("c") != "waiting"
    assert Change.objects.latest("id").text == "removed node n1's own cap on active"


def test_a_deadline_is_shown_and_then_the_bypass_for_as_long_as_it_runs(gate, source, operator, api):
    gate.limit(max=1)
    gate.ask("a", "n1")
    gate.post("gate/acquire/?wait=0&max_wait=145", allocation="b", node="n1", job="build", name="g")
    assert Ticket.objects.get(allocation="b").gives_up_at == pytest.approx(time.time() + 145, abs=60)
    assert "Starts without a slot at" in operator.get("/limits/").text
    assert "it stops waiting" in api.get("/api/v1/waits/?open=true").json()["results"][0]["advice"]
    ingest(source.pk, [allocation("b", 1, None, started=1)])
    gate.release("a")
    for route in ("/limits/", NodeRecord.objects.get().get_absolute_url()):
        assert all(words in operator.get(route).text for words in ("0 of 1", "and 1 more without a slot"))
    assert list(map(str, dict(expiry.expired(time.time() + 8 * DAY))["gate tickets"])) == ["a"]
    ingest(source.pk, [allocation("b", 2, None, started=1, ended=2, outcome="succeeded")])
    assert "more without a slot" not in operator.get("/limits/").text


def test_saving_a_limit_returns_to_the_page_and_says_what_it_will_not_hold(source, operator):
    ingest(source.pk, [node(pool="p")])
    reply = add_limit(operator, source, node="n1", pool="p")
    assert (reply.redirect_chain, Limit.objects.get().order) == ([("/limits/", 302)], "oldest")
    assert "notice unsure" not in reply.text
    assert "To pause a limit" in reply.text
    assert add_limit(operator, source, node="n1", pool="p").text.count("Another limit is just the same") == 3
    assert add_limit(operator, source, node="typo").text.count("No node is named typo") == 2
    assert add_limit(operator, source, pool="typo").text.count("No node is in pool typo") == 2
    assert "Give it --ready" in add_limit(operator, source, kind="starting").text


@pytest.mark.parametrize(
    ("terms", "warned"),
    [
        ({"job": "etl"}, False),
        ({"job": "e*", "namespace": "r*"}, False),
        ({"namespace": "red"}, False),
        ({"namespace": "Red"}, True),
        ({"job": "etl", "namespace": "blue"}, True),
        ({"job": "etl/dispatch-1"}, True),
        ({"job": "etl/*"}, True),
    ],
)
def test_a_filter_that_matches_no_work_is_warned_of(source, terms, warned):
    ingest(source.pk, [Work(key("etl/dispatch-1", namespace="red"), T, parent="etl")])
    limit = Limit(source=source, kind="active", per="job", max=1, **terms)
    assert any("seen no recent work" in text for text in cautions_for(limit, [], [])) is warned


@pytest.mark.parametrize(("per", "most", "shares"), [("source", 2, True), ("source", 1, False), ("job", 2, False)])
def test_a_fair_limit_with_nothing_to_share_says_that_it_goes_by_priority(gate, operator, per, most, shares):
    gate.limit(per=per, max=most, order="fair")
    [gate.ask(name) for name in "abc"]
    assert ("fewest slots goes first" if shares else "highest priority goes first") in gate.last["summary"]
    assert ("Fair needs two or more slots" not in operator.get("/limits/").text) is shares


def test_a_limit_per_node_says_that_it_cannot_hold_work_with_no_node(gate, operator):
    gate.limit(max=1)
    gate.ask("a", "n1")
    assert "cannot hold" not in operator.get("/limits/").text
    gate.ask("b")
    assert "cannot hold work that names no node" in operator.get("/limits/").text


def test_a_row_of_the_line_names_its_namespace_and_node_and_an_id_that_can_be_searched(gate, operator):
    gate.limit(per="source", max=1)
    [gate.ask(f"run-{digit * 20}", f"node-{digit}", job=digit, namespace=f"team-{digit}") for digit in "12"]
    row = strip_tags(re.search(r'<tr id="ticket-.*?</tr>', operator.get("/limits/").text, re.DOTALL)[0])
    assert ("team-2" in row, "node-2" in row, "…" in row) == (True, True, False)
    for page in ("/limits/", "/"):
        assert "node-2" in operator.get(page, {"q": "run-222222222"}).text


def test_a_starting_limit_says_that_it_cannot_hold_what_starts_at_once(gate, source, operator):
    gate.limit(kind="starting", max=2)
    gate.ask("a", "n1")
    ingest(source.pk, [allocation("a", 1, None, started=1)])
    Ticket.objects.update(granted_at=T - 10)
    assert "cannot hold" not in operator.get("/limits/").text
    Ticket.objects.update(granted_at=T + 0.99)
    assert "cannot hold work that starts at once, as 1 of the last 1" in operator.get("/limits/").text


def test_turning_a_source_off_warns_of_its_line(api, operator):
    source = Source.objects.create(name="nomad", kind="nomad", address="http://127.0.0.1:1")
    gate, route = Caller(api, source), f"/admin/ledger/source/{source.pk}/change/"
    gate.limit(max=1)
    [gate.ask(name, "n1") for name in "ab"]
    assert "the line at its gate stops moving" in operator.get(route).text
    assert (
        "1 copy waits at its gate"
        in operator.post(route, {"name": "nomad", "address": source.address}, follow=True).text
    )


def test_a_boost_maximum_needs_a_source_that_has_boosts(source, operator):
    form = {"max_factor": 2, "max_seconds": 5}
    assert "Only a Nomad source" in operator.post("/admin/boosts/maximum/add/", form | {"source": source.pk}).text
    nomad = Source.objects.create(name="nomad", kind="nomad")
    operator.post("/admin/boosts/maximum/add/", form | {"source": nomad.pk})
    assert Maximum.objects.get().source == nomad


def test_a_silent_node_gets_work_only_when_no_other_has_room(gate, source):
    ingest(source.pk, [node(name, at=-25 * DAY, pool="p", max_active=2) for name in ("dead", "live")])
    ingest(source.pk, [node("live", pool="p", max_active=2)])
    assert [gate.ask(name, pool="p") for name in "abc"] == ["live", "live", "dead"]


def test_search_finds_an_allocation_that_only_the_gate_knows(gate, operator):
    gate.limit(max=1)
    [gate.ask(name, "n1") for name in ("run-1f2e", "run-9a8b", "run-7c6d")]
    page = operator.get("/limits/?q=9a8b").text
    assert ("run-9a8b" in page, "run-7c6d" in page) == (True, False)
