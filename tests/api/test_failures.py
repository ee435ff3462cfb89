import random
from datetime import datetime

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from dashboard.ingest import ingest
from dashboard.ledger.models import Source
from dashboard.retention import rules
from dashboard.retention.models import FailureRecord, RetentionRule
from tests.retention.support import DAY, event, failure, tail
from tests.support.facts import T, allocation, key, node, queue

FAILURES, RULES = "/api/v1/failures/", "/api/v1/retention/"
JSON = "application/json"


def listed(client, **filters):
    return client.get(FAILURES, filters).json()["results"]


def kept_for(client):
    [row] = listed(client)
    return (datetime.fromisoformat(row["expires_at"]) - datetime.fromisoformat(row["failed_at"])).total_seconds()


@pytest.fixture
def url(source):
    stated = [node(pool="big"), queue(0), queue(4, 0), allocation("a", 4, wanted=0), allocation("b", 5)]
    ended = allocation("a", 9, None, placed=4, ended=9, outcome="failed")
    ingest(source.pk, [*stated, ended, failure(at=9, exit_code=3, events=(event(9),)), tail(text="hunter2\n")])
    return f"{FAILURES}{FailureRecord.objects.get().pk}/"


def test_a_failure_is_served_with_what_led_up_to_it(api, url):
    shown = api.get(url).json()
    expected = {"source": "ci", "namespace": "default", "job": "build", "name": "g", "node": "n1", "pool": "big"}
    expected |= {"cause": "Exit Code: 1", "exit_code": 3, "pinned": False, "replacement": None, "others_starting": 1}
    assert shown | expected == shown
    assert datetime.fromisoformat(shown["failed_at"]).timestamp() == T + 9
    assert [wait["reason"] for wait in shown["waits"]] == ["capacity", "starting"]
    assert [event["type"] for event in shown["events"]] == ["Started"]
    assert shown["logs"] == [
        {"task": "main", "stream": "stderr", "text": "hunter2\n", "truncated": False, "missing": None}
    ]
    assert kept_for(api) == 14 * DAY


def test_logs_need_their_scope_to_be_read_or_searched(client_with, viewer, url):
    for reader in (client_with("read"), viewer):
        assert "logs" not in reader.get(url).json()
        assert listed(reader, q="hunter2") == []
    assert "hunter2" in client_with("read", "logs").get(url).text
    assert len(listed(client_with("read", "logs"), q="HUNTER2 build")) == 1


def test_only_the_pin_can_be_changed_and_only_by_an_admin(api, client_with, url):
    assert client_with("read", "logs").patch(url, {"pinned": True}, JSON).status_code == 403
    for bad in ({}, {"pinned": "maybe"}, {"pinned": None}, [1]):
        assert api.patch(url, bad, JSON).status_code == 400
    changed = api.patch(url, {"pinned": True, "cause": "x"}, JSON).json()
    assert (changed["pinned"], changed["cause"]) == (True, "Exit Code: 1")
    assert len(listed(api, pinned="true")) == 1
    assert api.delete(url).status_code == 405


def test_filters_choose_failures(api, source):
    ingest(source.pk, [failure("a"), failure("b", work=key("web", namespace="prod"), node="n2"), failure("c", node="")])
    for filters in ({"job": "web"}, {"namespace": "prod"}, {"node": "n2"}, {"source": "ci", "allocation": "b"}):
        assert [row["allocation"] for row in listed(api, **filters)] == ["b"]
    assert listed(api, source="other") == []
    assert listed(api, allocation="c")[0]["node"] is None


def test_a_list_makes_the_same_queries_however_long_it_is(api, source):
    counts = []
    for names in (range(2), range(2, 60)):
        ingest(source.pk, [failure(str(name)) for name in names])
        listed(api)
        with CaptureQueriesContext(connection) as queries:
            listed(api)
        counts.append(len(queries))
    assert counts[0] == counts[1]


def test_a_bound_token_keeps_to_its_source(client_with, api, url):
    bound = client_with("admin", source=Source.objects.create(name="other", kind="pushed"))
    assert listed(bound) == []
    assert bound.get(url).status_code == bound.patch(url, {"pinned": True}, JSON).status_code == 404
    assert bound.post(RULES, {"source": "ci", "keep_failed_for": 1}, JSON).status_code == 403
    own = bound.post(RULES, {"keep_failed_for": 1}, JSON).json()
    assert bound.patch(f"{RULES}{own['id']}/", {"source": None}, JSON).json()["source"] == own["source"] == "other"
    general = api.post(RULES, {"keep_failed_for": 1}, JSON).json()
    assert bound.delete(f"{RULES}{general['id']}/").status_code == 404


def test_making_changing_and_deleting_a_rule_moves_the_expiry_of_existing_failures(api, url):
    made = api.post(RULES, {"source": "ci", "job": " build ", "namespace": None, "keep_failed_for": 7200}, JSON)
    assert made.status_code == 201
    expected = {"source": "ci", "namespace": None, "job": "build", "changed_by": "token test"}
    assert made.json() | expected == made.json()
    assert kept_for(api) == 7200
    rule = f"{RULES}{made.json()['id']}/"
    assert api.put(rule, made.json() | {"keep_failed_for": 60 * DAY}, JSON).status_code == 200
    assert kept_for(api) == 60 * DAY
    assert api.patch(rule, {"keep_failed_for": 5}, JSON).json()["job"] == "build"
    assert api.delete(rule).status_code == 204
    assert kept_for(api) == 14 * DAY


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("keep_failed_for", value) for value in (-1, 10**30, "soon", None, 0.5, True)),
        *(("source", value) for value in ("nowhere", "a\0", [], {"a": 1})),
        ("job", "x" * 601),
        ("namespace", "a\0"),
        ("jobs", "build"),
    ],
)
def test_a_bad_rule_is_refused_by_the_name_of_its_field(api, field, value):
    reply = api.post(RULES, {"keep_failed_for": 60, field: value}, JSON)
    assert (reply.status_code, list(reply.json())) == (400, [field])
    assert not RetentionRule.objects.exists()


def test_rules_are_limited_in_number_and_need_an_admin(api, client_with):
    assert client_with("read").post(RULES, {"keep_failed_for": 1}, JSON).status_code == 403
    RetentionRule.objects.bulk_create(RetentionRule(job=str(n), keep_failed_for=1) for n in range(rules.MOST_RULES))
    assert "at most 500" in api.post(RULES, {"keep_failed_for": 1}, JSON).text


def test_a_pushed_failure_reads_the_same_in_any_order_of_arrival(client_with, api):
    own, other = ({"job": job, "name": "1", "allocation": job, "node": "n1"} for job in ("build", "other"))
    events = [
        {"type": "node.seen", "time": T, "node": "n1", "pool": "big"},
        {"type": "work.waiting", "time": T + 1, "job": "build", "name": "1"},
        {"type": "allocation.placed", "time": T + 4, **own},
        {"type": "allocation.placed", "time": T + 5, **other},
        {"type": "allocation.started", "time": T + 6, **own},
        {"type": "allocation.ended", "time": T + 9, **own, "outcome": "failed", "exit_code": 2, "log": "boom"},
        {"type": "allocation.started", "time": T + 12, **other},
    ]
    shuffle, seen = random.Random(1).sample, []
    for number, order in enumerate([events, events[::-1], *(shuffle(events * 2, 14) for _ in range(6))]):
        sender = client_with("ingest", source=Source.objects.create(name=f"s{number}", kind="pushed"))
        for one in order:
            assert sender.post("/api/v1/events/", [one], JSON).status_code == 200
        [row] = listed(api, source=f"s{number}")
        seen.append(api.get(f"{FAILURES}{row['id']}/").json() | dict.fromkeys(("id", "source", "url")))
    assert seen == [seen[0]] * 8
    assert (seen[0]["pool"], seen[0]["others_starting"], seen[0]["logs"][0]["text"]) == ("big", 1, "boom")
    assert [wait["reason"] for wait in seen[0]["waits"]] == ["capacity", "starting"]


def test_a_name_of_spaces_does_not_become_a_rule_for_everything(api):
    reply = api.post("/api/v1/retention/", {"job": " ", "keep_failed_for": "1 day"}, content_type="application/json")
    expected = {"job": ["Give a name, or null for any."], "keep_failed_for": ["Give a whole number of seconds."]}
    assert (reply.status_code, reply.json()) == (400, expected)
