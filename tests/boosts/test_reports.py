import json
import time

import pytest

from dashboard.boosts.expiry import expired
from dashboard.boosts.models import Boost, Maximum
from dashboard.ledger.expiry import KEEP_HISTORY
from dashboard.ledger.models import NodeRecord, Source, WorkRecord
from dashboard.ledger.writer import write
from tests.support.facts import T, allocation, node


def boost(key="b1", **more):
    names = {"key": key, "namespace": "default", "job": "build", "name": "g", "allocation": "a1", "task": "<i>main"}
    sizes = {"factor": 4, "asked_factor": 20, "asked_seconds": 30, "usual_weight": 200, "raised_weight": 800}
    return names | sizes | {"started_at": T + 10, "until": T + 40} | more


def ended(key="b1", **more):
    return boost(key, ended_at=T + 40, ending="elapsed", **more)


def report(client, *boosts, node="n1"):
    return client.post("/api/v1/boosts/report/", json.dumps({"node": node, "boosts": boosts}), "application/json")


@pytest.fixture
def agent(client_with, source):
    write(source, [node(), allocation("a1", 0), allocation("a1", 10, None, placed=0, started=10)])
    return client_with("gate", source=source)


def test_an_agent_hears_the_maximum_that_the_operator_set(agent, operator, source):
    assert report(agent).json() == {"max_factor": None, "max_seconds": None}
    form = {"source": source.pk, "max_factor": 5, "max_seconds": 20}
    assert "Only a Nomad source" in operator.post("/admin/boosts/maximum/add/", form).text
    Source.objects.update(kind="nomad", address="http://127.0.0.1:1")
    for wrong in ({"max_factor": "nan"}, {"max_factor": 0.5}, {"max_seconds": 0}, {"max_seconds": 3601}):
        assert "errorlist" in operator.post("/admin/boosts/maximum/add/", form | wrong).text
    assert operator.post("/admin/boosts/maximum/add/", form).status_code == 302
    assert report(agent).json() == {"max_factor": 5, "max_seconds": 20}


def test_repeats_and_late_reports_never_take_back_an_end(agent, api):
    for reported in ([boost(), boost()], [ended(), ended(), boost()], [boost()]):
        assert report(agent, *reported).status_code == 200
    (row,) = api.get("/api/v1/boosts/?node=n1&job=build&source=ci").json()["results"]
    assert (row["node"], row["state"], row["ending"], row["raised_weight"]) == ("n1", "ended", "elapsed", 800)
    assert api.get("/api/v1/boosts/?open=true").json()["results"] == []


def test_reporting_needs_the_gate_scope_and_stays_in_the_tokens_source(agent, client_with, client):
    other = Source.objects.create(name="other", kind="pushed")
    Maximum.objects.create(source=other)
    assert report(client, boost()).status_code == 401
    assert report(client_with("read"), boost()).status_code == 403
    assert report(agent, boost()).json()["max_factor"] is None
    assert agent.get("/api/v1/boosts/").status_code == 403
    assert client_with("read", source=other).get("/api/v1/boosts/").json()["results"] == []
    assert report(client_with("gate"), node="unheard-of").status_code == 404


@pytest.mark.parametrize(
    "wrong",
    [
        {"factor": "nan"},
        {"factor": 10**400},
        {"until": 1e300},
        {"started_at": 9e10},
        {"raised_weight": 2**63},
        {"job": "a\0b"},
        {"task": "x" * 1001},
        {"ending": "exploded"},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_bad_report_names_its_field_and_stores_nothing(agent, wrong):
    reply = report(agent, boost("good"), boost(**wrong))
    assert reply.status_code == 400
    assert next(iter(wrong)) in reply.text
    assert not Boost.objects.exists()


def test_a_report_is_bounded_and_costs_no_query_for_each_boost(agent, django_assert_max_num_queries):
    assert report(agent, *[boost()] * 501).status_code == 400
    with django_assert_max_num_queries(12):
        assert report(agent, *(ended(f"b{number}") for number in range(100))).status_code == 200


def test_the_node_page_tells_active_from_past_from_unreported(agent, viewer):
    url = NodeRecord.objects.get().get_absolute_url()
    assert "CPU boosts" not in viewer.get(url).text
    report(agent, boost("on", started_at=time.time(), until=time.time() + 600), boost("silent"), ended("past"))
    report(agent, ended("elsewhere", task="on-another-node"), node="n2")
    page = viewer.get(url).text
    for words in (">boosted<", "has not reported the end", "Restored", "weight 200 → 800", "asked for 20", "&lt;i&gt;"):
        assert words in page
    assert "on-another-node" not in page


def test_the_timeline_shows_the_works_own_boosts(agent, viewer):
    report(agent, ended(), ended("b2", job="another"))
    page = viewer.get(WorkRecord.objects.get().get_absolute_url()).text
    assert page.count("CPU boost 4") == 1
    assert "margin-left:25.0%;width:75.0%" in page


def test_old_boosts_expire(agent):
    report(agent, boost(), ended("later", started_at=T + 20))
    ((_, rows),) = expired(T + KEEP_HISTORY + 15)
    assert [row.key for row in rows] == ["b1"]
