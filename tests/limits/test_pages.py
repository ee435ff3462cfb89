"""Limits in the API, the admin and the pages."""

import time

import pytest

from dashboard.ingest import ingest
from dashboard.ledger.models import NodeRecord, Source
from dashboard.limits import expiry
from dashboard.limits.models import Change, Limit, Ticket
from tests.limits.support import Caller
from tests.support.facts import allocation, node

GOOD = {"source": "ci", "kind": "active", "per": "node", "max": 2}


@pytest.fixture
def gate(api, source):
    return Caller(api, source)


@pytest.mark.parametrize(
    ("given", "field"),
    [
        ({"max": 0}, "max"),
        ({"max": 10**30}, "max"),
        ({"kind": "running"}, "kind"),
        ({"source": "nowhere"}, "source"),
        ({"per": "pool", "node": "n1"}, "node"),
        ({"per": "source", "pool": "p"}, "pool"),
        ({"source": "concourse"}, "mode"),
    ],
)
def test_a_limit_that_cannot_hold_is_refused_with_its_field(api, source, given, field):
    Source.objects.create(name="concourse", kind="concourse")
    reply = api.post("/api/v1/limits/", GOOD | given, "application/json")
    assert (reply.status_code, list(reply.json())) == (400, [field])


def test_a_per_worker_cap_on_concourse_can_only_be_watched(api, operator):
    source = Source.objects.create(name="concourse", kind="concourse")
    form = GOOD | {"source": source.pk, "mode": "enforce", "start_timeout": 600}
    assert "cannot be enforced" in operator.post("/admin/limits/limit/add/", form).text
    assert operator.post("/admin/limits/limit/add/", form | {"mode": "watch"}).status_code == 302
    assert (
        api.patch(f"/api/v1/limits/{Limit.objects.get().pk}/", {"mode": "enforce"}, "application/json").status_code
        == 400
    )


def test_only_an_admin_changes_limits_and_a_bound_token_only_its_own(client_with, gate):
    other = Source.objects.create(name="other", kind="pushed")
    pk, bound = gate.limit(max=1, pool=None, node=None), client_with("admin", source=other)
    assert client_with("read", "gate").post("/api/v1/limits/", GOOD, "application/json").status_code == 403
    assert bound.post("/api/v1/limits/", GOOD, "application/json").status_code == 403
    assert bound.delete(f"/api/v1/limits/{pk}/").status_code == 404
    assert gate.client.put(f"/api/v1/limits/{pk}/", GOOD | {"source": "other"}, "application/json").status_code == 400


def test_changes_in_the_admin_act_at_once_and_name_their_author(gate, operator):
    pk = gate.limit(max=1)
    [gate.ask(name, "n1") for name in "abc"]
    operator.post(f"/admin/limits/limit/{pk}/change/", GOOD | {"mode": "enforce", "start_timeout": 600})
    assert [gate.stage(name) for name in "bc"] == ["starting", "waiting"]
    operator.post("/admin/limits/limit/", {"action": "delete_selected", "_selected_action": pk, "post": "yes"})
    assert gate.stage("c") == "starting"
    assert [f"{change.author} {change}" for change in Change.objects.order_by("id")] == [
        "token test added the limit 1 active per node (enforce)",
        "operator changed the limit 1 active per node (enforce) to 2 active per node (enforce)",
        "operator removed the limit 2 active per node (enforce)",
    ]
    assert "token test" in operator.get("/admin/limits/change/").text


def test_an_operator_frees_a_slot_or_lets_one_through(gate, operator, viewer):
    gate.limit(max=1)
    [gate.ask(name, "n1") for name in "abc"]
    ids = dict(Ticket.objects.values_list("allocation", "id"))
    assert viewer.post(f"/limits/tickets/{ids['c']}/let-through/").status_code == 403
    assert "Let through" not in viewer.get("/limits/").text
    assert operator.post(f"/limits/tickets/{ids['c']}/let-through/").url == "/limits/"
    operator.post(f"/limits/tickets/{ids['a']}/free/")
    assert [gate.stage(name) for name in "abc"] == ["closed", "waiting", "starting"]
    operator.post(f"/limits/tickets/{ids['c']}/free/")
    assert gate.stage("b") == "starting"
    assert "free already" in operator.post(f"/limits/tickets/{ids['c']}/free/", follow=True).text


def test_the_pages_show_use_the_line_the_share_that_asks_and_bypasses(gate, source, operator):
    assert "No limit is set" in operator.get("/limits/").text
    ingest(source.pk, [node("n1", pool="p", max_starting=7)])
    gate.limit(max=1)
    for per, most in (("node", 11), ("pool", 12), ("source", 13)):
        gate.limit(per=per, max=most, mode="watch")
        gate.limit(per=per, max=most + 10)
    [gate.ask(name, "n1", job="<b>job") for name in "abcd"]
    ingest(source.pk, [allocation(name, 1, None, started=1) for name in ("a", "b", "ungated")])
    page = operator.get("/limits/").text
    assert "1 of 1 · <b>2 in line</b>" in page
    assert all(use in page for use in ("3 of 11", "3 of 12", "3 of 13", "1 of 21", "1 of 22", "1 of 23", "0 of 7"))
    assert "<strong>1</strong>bypass in" in page
    of_node = operator.get(NodeRecord.objects.get().get_absolute_url()).text
    for text in (page, of_node):
        assert "2 of the last 3 to run asked the gate" in text
        assert text.count("Node n1 is at the limit of 1 active per node") == 2
        assert "<b>job" not in text
    assert " / 7</small>" in operator.get("/nodes/").text
    assert "Nothing in line matches" in operator.get("/limits/?q=other").text


def test_only_closed_tickets_expire(gate):
    [gate.ask(name, "n1") for name in "ab"]
    gate.release("a")
    assert not dict(expiry.expired(time.time()))["gate tickets"]
    assert list(map(str, dict(expiry.expired(time.time() + 8 * 86400))["gate tickets"])) == ["a"]
