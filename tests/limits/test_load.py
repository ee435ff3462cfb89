"""What keeps the gate answering under load. The figures are in the benchmarks; these tests hold the mechanisms."""

import json
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime

import psycopg
import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from api.gate import answers, long_poll
from dashboard.access import rights
from dashboard.access.models import Token
from dashboard.ingest import ingest
from dashboard.ledger.models import NodeRecord
from dashboard.limits import gate, models
from dashboard.limits.models import Ticket
from tests.limits.support import Caller, granted, in_line
from tests.support.facts import key, node
from tests.support.programs import eventually


@pytest.fixture
def caller(api, source):
    return Caller(api, source)


def asks(names, **where):
    return [gate.Ask(key(job=f"job-{name}"), name, **where) for name in names]


@pytest.mark.usefixtures("stopped_clock")
def test_a_crowd_is_served_in_order_with_as_many_queries_as_a_few(caller, source):
    caller.limit(per="source", max=2)

    def arrive(names):
        with CaptureQueriesContext(connection) as queries:
            told = [answer.body.get("position") for _, answer in answers.acquire(source.pk, asks(names, node="n1"))]
        return dict(zip(names, told, strict=True)), len(queries)

    assert arrive("abcdc")[0] == {"a": None, "b": None, "c": 1, "d": 2}
    _, few = arrive("ef")
    positions, many = arrive([f"w{number}" for number in range(50)])
    assert list(positions.values()) == list(range(5, 55))
    assert many == few


def test_a_crowd_is_spread_over_the_least_busy_free_nodes_of_a_large_pool(caller, source):
    closed = [node(f"a{number}", pool="p", max_active=0) for number in range(40)]
    ingest(source.pk, [*closed, node("x", pool="p"), node("y", pool="p", max_active=1), node("z", pool="p")])
    caller.limit(max=2)
    caller.limit(max=1, node="z", kind="starting")
    given = {
        ticket.allocation: ticket.node and ticket.node.name
        for ticket in gate.acquire_all(source.pk, asks("abcde", pool="p"))
    }
    assert given == {"a": "x", "b": "y", "c": "z", "d": "x", "e": None}
    caller.release("b")
    assert Ticket.objects.get(allocation="e").node.name == "y"
    assert dict(NodeRecord.objects.filter(granted__gt=0).values_list("name", "granted")) == {"x": 2, "y": 1, "z": 1}


def test_past_the_longest_line_a_newcomer_waits_without_a_place(caller, monkeypatch):
    monkeypatch.setattr(models, "LONGEST_LINE", 2)
    caller.limit(max=1)
    assert {name: caller.ask(name, "n1") for name in "abcde"} == {"a": "n1", "b": 1, "c": 2, "d": 3, "e": 3}
    assert "the line is full at 2" in caller.last["summary"]
    assert not Ticket.objects.filter(allocation__in=["d", "e"]).exists()
    assert caller.ask("elsewhere", "n2") == granted(node="n2")
    caller.release("a")
    assert caller.ask("e", "n1") == in_line(position=2)


def test_a_renewal_that_is_written_late_loses_neither_a_grant_nor_a_newer_deadline(caller, source):
    caller.limit(max=1)
    _, granted, waiter = gate.acquire_all(source.pk, asks("abc", node="n1"))
    caller.release("a")
    far = time.time() + 1000
    cut_short = gate.Renewal(waiter.pk, 1, instead_of=waiter.expires_at)
    gate.renew_places(source.pk, [gate.Renewal(granted.pk, far), gate.Renewal(waiter.pk, far), cut_short])
    deadlines = dict(Ticket.objects.values_list("allocation", "expires_at"))
    assert deadlines["b"] == pytest.approx(time.time() + 300, abs=100)
    assert deadlines["c"] == far


def test_a_grant_that_may_lapse_before_its_renewal_is_written_is_not_confirmed(caller, source):
    caller.limit(max=2)
    holders = [gate.Ask(key(), "lasting", "n1", ttl=600), gate.Ask(key(), "ending", "n1", ttl=10)]
    gate.acquire_all(source.pk, holders)
    told = {ticket.allocation: answer.status for ticket, answer in answers.interim_answers(source.pk, holders)}
    assert told == {"lasting": 200, "ending": 202}


@contextmanager
def write_lock(product):
    """Holds the lock from another process, as a long write would."""
    if product.postgres:
        with psycopg.connect(product.env["DATABASE_URL"]) as database:
            database.execute("SELECT 1 FROM ledger_source FOR NO KEY UPDATE")
            yield
    else:
        database = sqlite3.connect(product.folder / "data/whywait.sqlite3", timeout=60)
        database.execute("BEGIN IMMEDIATE")
        yield
        database.close()


def test_a_server_answers_while_the_database_is_locked_and_notices_what_changed_between_requests(product):
    client = product.client(product.token("gate", source="ci"))
    product.start(role="web")
    product.api.post("limits/", json={"source": "ci", "kind": "active", "per": "source", "max": 1}).raise_for_status()

    def ask(name, wait=0, **terms):
        body = {"job": "j", "name": "n", "allocation": name, **terms}
        return client.post("gate/acquire/", params={"wait": wait}, json=body)

    def deadline(name):
        return product.rows("gate/tickets", allocation=name)[0]["expires_at"]

    assert {name: ask(name).json().get("position") for name in "abc"} == {"a": None, "b": 1, "c": 2}
    before = {name: deadline(name) for name in "abc"}
    with write_lock(product), ThreadPoolExecutor() as pool:
        newcomer = pool.submit(ask, "d")
        assert ask("c", wait=0.1).json()["position"] == 2
        # These two queue behind the newcomer's write, so they are answered before their own has begun.
        holder, waiter = pool.submit(ask, "a", ttl=2 * models.DAY), pool.submit(ask, "b", ttl=600)
        assert waiter.result().json()["position"] == 1
        assert holder.result().status_code == 200
        assert newcomer.result().status_code == 202
        assert "whywait is busy" in newcomer.result().json()["summary"]
    eventually(lambda: all(deadline(name) > before[name] for name in "abc"))
    assert datetime.fromisoformat(deadline("a")).timestamp() > time.time() + models.DAY
    eventually(lambda: "number 3 in line" in ask("d").json()["summary"])

    client.post("gate/release/", json={"allocation": "c"})
    assert ask("c").json()["position"] == 3
    client.post("gate/release/", json={"allocation": "a"})
    assert ask("b").status_code == 200
    assert ask("c", wait="soon").status_code == 400
    product.python("from dashboard.access.models import Token; Token.objects.exclude(source=None).delete()")
    assert ask("c").status_code == 401
    assert "Traceback" not in product.log.read_text()


def secret_for(source, scope):
    return rights.mint(Token(name=scope, scopes=[scope], source=source, last_used_at=timezone.now()))


def request(secret, content_type="application/json", **body):
    content = json.dumps({"job": "j", "name": "n", "allocation": "a"} | body).encode()
    headers = {"host": "localhost", "authorization": f"Bearer {secret}", "content-type": content_type}
    headers["content-length"] = str(len(content))
    scope = {"type": "http", "method": "POST", "path": "/api/v1/gate/acquire/", "query_string": b"wait=0"}
    return scope | {"headers": [(name.encode(), value.encode()) for name, value in headers.items()]}, content


@pytest.mark.parametrize("parameters", ["a*=unknown''%41", "a*=x; a*0=y"])
def test_a_malformed_content_type_fails_no_other_request_of_its_batch(source, parameters):
    secret = secret_for(source, "gate")
    malformed, admitted = long_poll.call_views([request(secret, f"application/json; {parameters}"), request(secret)])
    assert malformed.status == 400
    assert admitted.ask.allocation == "a"


def test_a_burst_of_requests_is_checked_with_one_query_and_each_by_its_own_token(source, django_assert_num_queries):
    gating, reading = secret_for(source, "gate"), secret_for(source, "read")
    burst = [request(reading), request(gating, ttl="soon"), *(request(gating, allocation=f"a{n}") for n in range(20))]
    with django_assert_num_queries(1):
        forbidden, mistyped, *admitted = long_poll.call_views(burst)
    assert (forbidden.status_code, mistyped.status_code) == (403, 400)
    assert [response.ask.allocation for response in admitted] == [f"a{n}" for n in range(20)]
