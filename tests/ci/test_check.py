"""Checks jobs against two nodes of 2,000 MHz and 2,048 MB. tests/ci/test_on_nomad.py compares with Nomad's planner."""

import json
import re
from datetime import datetime

import pytest
from click.testing import CliRunner
from django.db import connection
from django.test.utils import CaptureQueriesContext
from msgspec.structs import replace

from dashboard.ci.checking import NamespaceNotGranted, check_job
from dashboard.client.check import check as check_command
from dashboard.common.viewer import READER, NamespaceGrant, Viewer
from dashboard.facts import Claim, Room, Shape
from dashboard.ingest import ingest
from dashboard.ledger.models import AutoscaledPool, Source
from dashboard.sources.base import JobText
from dashboard.sources.nomad.hcl_variables import merged
from tests.support.facts import T, allocation, key, node
from tests.support.nomad import job, task

SHAPE = Shape("dc1", drivers={"raw_exec": ""}, room=Room(2000, 2048, 100_000))


@pytest.fixture
def cluster(db):
    source = Source.objects.create(name="nomad", kind="nomad", frozen_at=T + 10)
    ingest(source.pk, [node(name, pool="default", shape=SHAPE) for name in ("n1", "n2")])
    return source


@pytest.fixture
def ask(cluster, client_with):
    reader = client_with("read")
    return lambda spec, **more: reader.post("/api/v1/check/", {"job": spec, **more}, "application/json")


def occupy(source, name, memory, group="g", namespace="default", kind="batch", nodes=("n1", "n2")):
    work, claim = key(name, group, namespace), Claim(Room(20, memory), kind=kind)
    copies = [allocation(f"{work}{on}", 0, None, node=on, work=work, started=0) for on in nodes]
    ingest(source.pk, [replace(copy, claim=claim) for copy in copies])


def web(*sizes, count=1, **group):
    parts = [job("web", task(memory=size), count=count, group=group)["TaskGroups"][0] for size in sizes]
    return job("web", type="service") | {
        "TaskGroups": [each | {"Name": name} for each, name in zip(parts, "gh", strict=False)]
    }


@pytest.mark.parametrize(
    ("spec", "reasons", "change"),
    [
        (web(1048, count=2), [None], ""),
        (web(1049, count=2), ["capacity"], "at most 1,048 MB of memory for each copy."),
        (web(500, count=5), ["capacity"], "a count of 4, or with at most 349 MB of memory for each copy."),
        (web(900, 900), [None, None], ""),
        (web(900, 200, count=2), [None, "capacity"], "at most 148 MB of memory for each copy."),
        (
            web(500, count=2, Update={"Canary": 1}),
            ["capacity"],
            "no canary, or with at most 448 MB of memory for each copy.",
        ),
        (web(9000, count=0), [None], ""),
        (
            job("new", task(memory=3000, cpu=3000), count=2),
            ["too_large"],
            "at most 448 MB of memory and 1,960 MHz of CPU for each copy.",
        ),
        (job("new", task(memory=500), type="system"), ["capacity"], "at most 448 MB of memory for each copy."),
        (job("new", NodePool="gpu"), ["no_nodes"], ""),
        (
            job("web", task(memory=500), count=2, Namespace="other"),
            ["capacity"],
            "at most 448 MB of memory for each copy.",
        ),
    ],
)
def test_groups_and_copies_share_the_room_that_is_free_or_given_up(cluster, ask, spec, reasons, change):
    occupy(cluster, "other", 1000)
    occupy(cluster, "web", 600, kind="service")
    results = ask(spec).json()["results"]
    assert [result["reason"] for result in results] == reasons
    assert results[-1]["advice"].partition("The whole group would start now with ")[2] == change


def test_a_group_that_partly_fits_gets_one_suggestion_for_all_its_copies(ask):
    [result] = ask(web(1500, count=4)).json()["results"]
    assert (result["starting_now"], result["advice"].count("MB"), result["advice"].count("count")) == (2, 1, 1)
    assert "at most 1,024 MB" in result["advice"]


def test_a_group_that_shrinks_or_goes_makes_room_for_another(cluster, ask):
    occupy(cluster, "web", 100)
    occupy(cluster, "web", 1900, group="h")
    assert [result["reason"] for result in ask(web(1900, 100, count=2)).json()["results"]] == [None, None]
    assert ask(web(2048, count=2)).json()["results"][0]["reason"] is None


def test_the_verdict_follows_the_holders_and_the_autoscaler(cluster, ask):
    def verdict(spec):
        return ask(spec).json()["results"][0]["verdict"]

    assert (verdict(job("new", task(memory=1500), count=3)), verdict(web(1500, count=3))) == ("clears", "needs_action")
    AutoscaledPool.objects.create(source=cluster, pool="default")
    assert (verdict(web(1500, count=3)), verdict(web(9000))) == ("clears", "needs_action")


def test_a_wait_that_clears_gets_an_estimate_from_past_runs(cluster, ask):
    work, claim = key("other"), Claim(Room(20, 2000), kind="batch")
    starts = [(number, -100 * (number // 2 + 1)) for number in range(60)]
    past = [
        allocation(
            f"past{n}",
            at + 90,
            None,
            node=f"n{n % 2 + 1}",
            work=work,
            placed=at,
            outcome="succeeded",
            wanted=at,
            started=at,
            ended=at + 90,
        )
        for n, at in starts
    ]
    ingest(cluster.pk, [replace(copy, claim=claim) for copy in reversed(past)])
    occupy(cluster, "other", 2000, nodes=["n1"])

    def waits_for(spec):
        result = ask(spec).json()["results"][-1]
        assert T + 60 < datetime.fromisoformat(result["estimate"]["p50"]).timestamp() < T + 120
        return result["starting_now"], result["estimate"]["ahead"]

    assert waits_for(web(1500, count=2)) == (1, 0)
    assert waits_for(web(1600, 1500)) == (0, 0)
    occupy(cluster, "web", 1500, kind="service", nodes=["n2"])
    assert waits_for(web(1500, count=2)) == (1, 0)
    assert waits_for(job("new", task(memory=600))) == (0, 0)


def test_advice_has_the_command_that_returns_a_node(cluster, ask):
    ingest(
        cluster.pk, [node("big", pool="default", state="ineligible", shape=replace(SHAPE, room=Room(2000, 9000, 900)))]
    )
    assert ask(web(5000)).json()["results"][0]["advice"].count("run: nomad node eligibility -enable big") == 1


def test_a_check_writes_and_logs_nothing(ask, caplog):
    ask(web(1))  # A token's first use is recorded.
    with CaptureQueriesContext(connection) as queries:
        assert ask(web(9000) | {"ID": "s3cret"}).json()["results"][0]["verdict"] == "needs_action"
        assert ask({"ID": "s3cret"}).status_code == 400
    # On PostgreSQL, a long read declares a cursor for its query.
    statements = [re.sub(r"^DECLARE .*? CURSOR .*?FOR ", "", query["sql"]) for query in queries]
    assert {statement.split()[0] for statement in statements} == {"SELECT"}
    assert "s3cret" not in caplog.text + str(queries.captured_queries)


def test_a_team_learns_nothing_of_another_teams_job(cluster):
    occupy(cluster, "payroll", 2000, namespace="finance", kind="service")
    team = Viewer(READER.scopes, grants=frozenset({NamespaceGrant("default")}))
    answer = repr(check_job(team, "", JobText(json.dumps(web(500)))))
    assert ("capacity" in answer, "payroll" in answer, "finance" in answer) == (True, False, False)
    assert "payroll" in repr(check_job(READER, "", JobText(json.dumps(web(500)))))
    with pytest.raises(NamespaceNotGranted):
        check_job(team, "", JobText(json.dumps(job("payroll")), namespace="finance"))


def test_a_stale_source_gives_no_answer(ask):
    Source.objects.update(frozen_at=None, enabled=False)
    reply = ask(web(1))
    assert (reply.status_code, "nomad is stale" in reply.json()["detail"]) == (503, True)


def test_a_mistake_is_named(ask):
    cases = [
        (web("lots"), "TaskGroups[0].Tasks[0].Resources.MemoryMB must be a whole number"),
        (web(-1), "MemoryMB must be from 0"),
        (web(1, count=2**40), "Count must be from 0"),
        (web(1) | {"Type": "cron"}, "Type must be one of"),
        (web(1) | {"NodePool": "a\0"}, "NodePool is not valid"),
        (web(1) | {"Constraints": [{}] * 501}, "too many"),
        (web(1, Tasks=[]), "Tasks is missing"),
        (json.dumps(web(1) | {"Name": "\ud800"}), "not valid Unicode"),
        ([], "not a Nomad job"),
        (" ", "empty"),
        ("{", "not JSON"),
        ('job "web" {}', "no Nomad to parse HCL"),
    ]
    for spec, cause in cases:
        reply = ask(spec)
        assert (reply.status_code, cause in reply.json()["detail"]) == (400, True), reply.json()
    assert "Choose nomad" in ask(web(1), source="nomda").json()["detail"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_reads_json_as_nomad_does(cluster, connect_as, client_with, encoding):
    connect_as(client_with("read"))
    for memory, status, said in (100, 0, "[would start now]"), (4000, 3, "[needs a person] Too large"):
        text = json.dumps({"Job": web(memory) | {"Namespace": None}}, indent=1).lower().replace("\n", "\r\n")
        result = CliRunner().invoke(check_command, ["-"], input=text.encode(encoding))
        assert (result.exit_code, said in result.output) == (status, True), result.output


def test_later_variables_replace_earlier_ones():
    first = '# a = 0\r\na = 1\nb = {\nc = "}" // }\n}\nd = <<EOT\na = 2 [\nEOT\ne = 5'
    expected = 'a = "$${x}"\nb = {\nc = "}" \n}\nd = <<EOT\na = 2 [\nEOT\ne = [6]\nc = ["x"]\n'
    assert merged([first, '{"e": [6]}'], {"a": "${x}", "c": '["x"]'}) == expected


def test_the_page_answers_and_keeps_the_job_as_text(cluster, viewer):
    page = viewer.post("/check/", {"job": json.dumps(web(4000, 10) | {"ID": "</textarea><i>"})}).text
    assert ("Too large" in page, "would start now" in page, "<i>" in page) == (True, True, False)
    assert "is not JSON" in viewer.post("/check/", {"job": "{"}).text
