"""What a team can do and see. tests/security/test_teams.py has what it cannot."""

import json
import time

import pytest
from click import ClickException
from django.contrib.auth.models import User
from django.test import Client

from dashboard import facts
from dashboard.access import rights
from dashboard.access.models import Team, Token
from dashboard.alerts.models import Alert, Delivery, Silence
from dashboard.ingest import ingest
from dashboard.ledger.models import NodeRecord, Source, WaitRecord
from dashboard.limits.models import Limit, Ticket
from dashboard.retention.models import FailureRecord
from dashboard.site import commands
from tests.support import alerts
from tests.support.people import client_of
from tests.support.teams import MARK, THEIRS, member_of, two_teams

JSON = "application/json"


def rows(client, name):
    return client.get(f"/api/v1/{name}").json()["results"]


@pytest.fixture
def ann(db):
    two_teams()
    return client_of(member_of("shop"))


def test_a_member_gets_the_whole_explanation_of_their_own_work(ann):
    home = ann.get("/")
    assert (sum(home.context["verdicts"].values()), len(home.context["waits"].rows)) == (5, 5)
    waits = {wait["job"]: wait for wait in rows(ann, "waits/?open=true")}
    room = ann.get(f"/api/v1/waits/{waits['room']['id']}/").json()
    assert "another team's work (1,700 MB" in room["summary"]
    assert any("another team's work in its pool outranks it" in item["text"] for item in room["evidence"])
    assert "348 MB" in room["nodes"][0]["obstacles"][0]
    assert {holder["job"]: holder["memory"] for holder in room["holders"]} == {
        "another team's work": 1700,
        "quick": None,
    }
    assert "held by 2 placed copies of other work. More nodes" in waits["old-room"]["advice"]
    assert waits["old-port"]["summary"].endswith("(n1), held by other work.")
    assert "number 2 in line" in waits["gated"]["summary"]
    assert "which holds 1,700 MB" in ann.get(NodeRecord.objects.get().get_absolute_url()).text
    failure = ann.get(f"/api/v1/failures/{rows(ann, 'failures/')[0]['id']}/").json()
    assert [other["job"] for other in failure["neighbours"]] == ["another team's work"]


def test_a_members_figures_are_of_their_own_work(ann):
    total = ann.get("/api/v1/delays/").json()["total"]
    assert (total["count"], total["max"]) == (1, 7)
    assert ann.get("/delays/").context["copies"] == 5
    assert ann.get("/limits/").context["stages"] == {"waiting": 1, "starting": 0, "active": 0}
    assert {row["pool"]: row["waiting"] for row in rows(ann, "demand/?source=ci")} == {"": 1, "main": 2}
    metrics = ann.get("/metrics").text
    assert 'whywait_waiting_copies{pool="main",reason="capacity",source="ci"} 1.0' in metrics
    assert "whywait_failures_total{" not in metrics
    assert "whywait_delay_seconds_count" not in metrics


def test_logs_need_a_grant_with_logs_for_that_namespace(ann):
    Team.objects.get(members__username="ann").grants.create(namespace=THEIRS, logs=True)
    ours, theirs = (FailureRecord.objects.get(namespace=name) for name in ("shop", THEIRS))
    assert "logs" not in ann.get(f"/api/v1/failures/{ours.pk}/").json()
    assert "our password" not in ann.get(ours.get_absolute_url()).text
    assert f"{MARK} password" in ann.get(theirs.get_absolute_url()).text
    assert [row["id"] for row in rows(ann, "failures/?q=password")] == [theirs.pk]


def test_a_member_pins_their_failure(ann):
    failure = FailureRecord.objects.get(namespace="shop")
    assert f"/failures/{failure.pk}/pin/" in ann.get(failure.get_absolute_url()).text
    ann.post(f"/failures/{failure.pk}/pin/")
    assert list(FailureRecord.objects.filter(pinned=True)) == [failure]
    assert ann.patch(f"/api/v1/failures/{failure.pk}/", {"pinned": False}, JSON).json()["pinned"] is False


def test_a_member_sees_and_silences_only_their_part_of_a_shared_alert(ann):
    [alert] = [row for row in rows(ann, "alerts/?kind=wait_age") if row["reason"] == "capacity"]
    assert (alert["title"], alert["count"]) == ("Capacity: 2 copies of your teams' work waiting", 2)
    assert 3500 < alert["value"] < 7200
    assert f"/alerts/{alert['id']}/silence/" in ann.get("/alerts/").text
    ann.post(f"/alerts/{alert['id']}/silence/", {"for": "1 h"})
    for later in (0, 30):
        alerts.evaluate(later)
        assert [row["id"] for row in rows(ann, "alerts/?silenced=true")] == [alert["id"]]
        assert not Alert.objects.get(pk=alert["id"]).silenced
    [silence] = rows(ann, "silences/")
    assert (silence["namespace"], silence["changed_by"]) == ("shop", "ann")
    ann.post(f"/alerts/silences/{silence['id']}/end/")
    alerts.evaluate(60)
    assert rows(ann, "alerts/?silenced=true") == []


def test_a_members_silence_must_name_their_namespace(ann):
    def post(**terms):
        return ann.post("/api/v1/silences/", {"duration": 60, **terms}, JSON)

    assert [post(**terms).status_code for terms in ({}, {"namespace": THEIRS}, {"namespace": "*"})] == [403] * 3
    address = f"/api/v1/silences/{post(namespace='shop').json()['id']}/"
    assert ann.patch(address, {"namespace": None}, JSON).status_code == 403
    assert ann.delete(address).status_code == 204
    assert not Silence.objects.filter(changed_by="ann").exists()


def test_a_rule_for_one_namespace_sends_no_other_teams_names(ann):
    WaitRecord.objects.filter(work__job__startswith="old-").delete()
    hook = alerts.webhook(name="shop's chat")
    alerts.rule("wait_age", 0, hook, namespace="shop")
    alerts.evaluate(5)
    bodies = " ".join(str(json.loads(sent.body)) for sent in Delivery.objects.filter(webhook=hook))
    assert "another team" in bodies
    assert MARK not in bodies


def test_a_teams_token_asks_the_gate_only_for_its_own_work(ann):
    secret = rights.mint(Token(scopes=["gate"], team=Team.objects.get(members__username="ann")))
    client = Client(headers={"Authorization": f"Bearer {secret}"})

    def post(verb, allocation, namespace="shop"):
        body = {"source": "ci", "namespace": namespace, "job": "j", "name": "n", "node": "n1", "allocation": allocation}
        return client.post(f"/api/v1/gate/{verb}/?wait=0", body, JSON)

    assert (post("acquire", "new", THEIRS).status_code, post("acquire", f"{MARK}-t1").status_code) == (403, 409)
    assert post("release", f"{MARK}-t1").json() == {"released": False}
    assert Ticket.objects.get(allocation=f"{MARK}-t1").closed_at is None
    answer = post("acquire", "new")
    assert (answer.json()["position"], MARK in answer.text) == (3, False)
    assert post("release", "new").json() == {"released": True}
    assert client.post("/api/v1/boosts/report/", {"node": "n1"}, JSON).status_code == 403


def test_somebody_in_no_team_is_told_whom_to_ask_and_reads_nothing(ann):
    User.objects.create_superuser("olga", "olga@example.com")
    bob = client_of(member_of(name="bob"))
    for path in ("/", "/nodes/"):
        assert "You are in no team yet" in (page := bob.get(path).text)
        assert "mailto:olga@example.com" in page
    assert [rows(bob, f"{name}/") for name in ("sources", "nodes", "waits", "limits", "alert-rules")] == [[]] * 5


def test_teams_are_written_through_the_api(api, source, viewer):
    grants = [{"namespace": "shop-*", "source": "ci", "logs": True}, {"namespace": "web"}]
    body = {"name": "shop", "grants": grants, "groups": ["sellers"], "members": ["viewer"]}
    made = api.post("/api/v1/teams/", body, JSON).json()
    assert made == body | {"id": made["id"], "grants": [grants[0], {"namespace": "web", "source": None, "logs": False}]}
    address = f"/api/v1/teams/{made['id']}/"
    assert api.patch(address, {"groups": []}, JSON).json() == made | {"groups": []} == rows(api, "teams/")[0]
    for field, bad in [
        ("members", ["nobody"]),
        ("members", "viewer"),
        ("groups", ["*a*"]),
        ("grants", [{"logs": True}]),
        ("grants", [{"namespace": ""}]),
        ("grants", [{"namespace": "a", "source": "typo"}]),
        ("grants", [{"namespace": "a", "sorce": "ci"}]),
    ]:
        assert list(api.patch(address, {field: bad}, JSON).json()) == [field], bad
    assert api.post("/api/v1/teams/", {"name": "shop"}, JSON).status_code == 400
    assert api.patch(address, {"grants": [{"namespace": "a"}]}, JSON).json()["grants"][0]["namespace"] == "a"
    assert rows(viewer, "teams/") == []
    assert api.delete(address).status_code == 204


def test_an_operator_makes_a_team_and_a_team_member_in_the_admin(operator):
    inline = {"grants-TOTAL_FORMS": 1, "grants-INITIAL_FORMS": 0, "grants-0-namespace": "shop"}
    operator.post("/admin/access/team/add/", {"name": "shop", "groups": "sellers\r\n\r\n ns-* ", **inline})
    team = Team.objects.get()
    assert team.groups == ["sellers", "ns-*"]
    assert "sellers\nns-*" in operator.get(f"/admin/access/team/{team.pk}/change/").text
    person = {"username": "ann", "password1": "a long phrase 1", "password2": "a long phrase 1", "teams": [team.pk]}
    operator.post("/admin/auth/user/add/", person | {"role": "Team member"})
    ann = User.objects.get(username="ann")
    assert rights.of_user(ann).namespaces == ["shop"]
    operator.post(f"/admin/auth/user/{ann.pk}/change/", {"username": "ann", "role": "Viewer", "is_active": "on"})
    assert not rights.of_user(User.objects.get(pk=ann.pk)).restricted


def test_the_command_makes_a_teams_token(db, capsys):
    member_of("shop")
    commands.create.callback("bot", ("read",), None, "team of ann")
    assert rights.of_token(capsys.readouterr().out.strip()).namespaces == ["shop"]
    for scope, team, complaint in ("read", "typo", "no team named typo"), ("admin", "team of ann", "the admin scope"):
        with pytest.raises(ClickException, match=complaint):
            commands.create.callback("bot", (scope,), None, team)
    assert Token.objects.count() == 1


def test_another_teams_own_concourse_workers_are_hidden(db):
    pools = {"shared": "linux+zone:a", "ours": "shop-eu:linux", f"{MARK}-worker": f"{THEIRS}:linux+gpu"}
    concourse = Source.objects.create(name="builds", kind="concourse")
    ingest(concourse.pk, [facts.Node(name, name, time.time(), pool) for name, pool in pools.items()])
    ingest(Source.objects.create(name="ci", kind="pushed").pk, [facts.Node("n1", "n1", time.time(), "gpu:large")])
    for pool in pools.values():
        Limit.objects.create(source=concourse, kind="active", per="pool", pool=pool, max=1, mode="watch")
    ann = client_of(member_of("shop-*"))
    assert {row["name"] for row in rows(ann, "nodes/")} == {"shared", "ours", "n1"}
    assert {row["pool"] for row in rows(ann, "limits/")} == {"linux+zone:a", "shop-eu:linux"}
    assert [path for path in ("/nodes/", "/delays/", "/limits/", "/metrics") if MARK in ann.get(path).text] == []
    assert ann.get(NodeRecord.objects.get(name__startswith=MARK).get_absolute_url()).status_code == 404
