import asyncio
from importlib import import_module

import httpx
import msgspec
import pytest
from django.apps import apps

from dashboard.ingest import ingest
from dashboard.retention import search
from dashboard.retention.likeness import gist_of
from dashboard.retention.models import FailureRecord, Tail
from dashboard.sources.nomad import logs, wire
from tests.retention.support import event, failure, tail
from tests.support.facts import key

LOG = 'GET https://repo.example.com/a?b=1 failed\n\x1b[31mERR\x1b[1mOR\x1b[0m: key "db" is missing\nÜberlauf in Größe'
OTHER_LOG = "missing is the key"
UPGRADE = import_module("dashboard.retention.migrations.0004_regroup_failures")


def found(api, text, **more):
    return [row["allocation"] for row in api.get("/api/v1/failures/", {"q": text, **more}).json()["results"]]


def test_text_copied_from_a_shown_log_is_found_even_if_the_release_stored_it(api, source):
    ingest(source.pk, [failure("a"), tail("a", LOG), failure("b"), tail("b", OTHER_LOG)])
    texts = ["ERROR: key", "https://repo.example.com/a?b=1", "https://repo.example.com/a?b=1 failed", "überlauf"]
    texts += ["GRÖSSE", '"is missing"', "“is missing”", "'is missing'", '"key "db" is missing"', 'key "db"']
    assert {text: found(api, text) for text in texts} == {text: ["a"] for text in texts}
    Tail.objects.update(searchable=None)
    UPGRADE.copy_logs(apps, None)
    assert {text: found(api, text) for text in texts} == {text: ["a"] for text in texts}
    assert Tail.objects.get(text=OTHER_LOG).searchable is None


def test_a_cause_is_found_in_any_case(api, source):
    ingest(source.pk, [failure("a", cause="Überlauf")])
    assert found(api, "üBERLAUF") == ["a"]


def test_logs_that_are_left_out_are_said_to_be_and_can_be_reached(api, operator, source, monkeypatch):
    monkeypatch.setattr(search, "LOG_BYTES_SEARCHED", 3 * search.SMALLEST_LOG)
    ingest(source.pk, [failure("old", 0, work=key("backup")), tail("old", "needle")])
    ingest(source.pk, [fact for n in range(1, 5) for fact in (failure(str(n), n + 0.1234567), tail(str(n), "hay"))])
    assert found(api, "backup needle") == found(api, "needle", job="backup") == ["old"]
    reply = api.get("/api/v1/failures/?q=needle")
    assert reply.json()["results"] == []
    earlier = api.get("/api/v1/failures/", {"q": "needle", "until": reply["Whywait-Logs-Searched-Since"]})
    assert (len(earlier.json()["results"]), "Whywait-Logs-Searched-Since" in earlier) == (1, False)
    page = operator.get("/failures/?q=needle").text
    link = page.partition('id="logs-left-out"')[2].split('href="')[1].split('"')[0].replace("&amp;", "&")
    assert operator.get(f"/failures/{link}").context["groups"].rows[0].latest.allocation == "old"


@pytest.mark.parametrize(
    ("one", "other", "alike"),
    [
        ("DATABASE_URL is not set", "AWS_SECRET is not set", False),
        ("S3_KEY is not set", "EC2_KEY is not set", False),
        ("test_login failed", "test_cart failed", False),
        ("test_case_1 failed", "test_case_2 failed", False),
        ("no module oauth2", "no module sqlite3", False),
        ("HTTP 404 from the registry", "HTTP 500 from the registry", False),
        (
            "runner7 timed out after 31.5s at 2030-01-01T10:00:00Z",
            "runner12 timed out after 2m at 2030-01-02T11:00Z",
            True,
        ),
        ("no /tmp/build_48213/x_4f0a9c", "no /tmp/build_90417/x_abc123", True),
        ("lost 3f9c2b1a-abcd-4c1e-9d0b-5e6f7a8b9c0d", "lost b41d8e02-1c2d-4e3f-8a9b-0c1d2e3f4a5b", True),
    ],
)
def test_causes_are_alike_only_if_they_differ_in_what_changes_with_each_attempt(one, other, alike):
    assert (list(gist_of(one)) == list(gist_of(other))) == alike


def test_an_upgrade_regroups_failures_and_corrects_a_false_reason(source):
    for name, types in (("A_X", ["Received", "Driver Failure"]), ("B_X", ["Received", "Started"])):
        stated = failure(name, 0, f"{name} is not set", events=tuple(event(0, type) for type in types))
        ingest(source.pk, [stated, tail(name, missing=logs.REASONS["Unknown allocation"])])
    current = set(FailureRecord.objects.values_list("likeness", flat=True))
    FailureRecord.objects.update(likeness=1)
    UPGRADE.regroup(apps, None)
    UPGRADE.correct_reasons(apps, None)
    assert (set(FailureRecord.objects.values_list("likeness", flat=True)), len(current)) == (current, 2)
    assert Tail.objects.get(missing=logs.NEVER_STARTED).failure.allocation == "A_X"


@pytest.mark.parametrize(
    ("started", "reason"), [(None, "never started"), ("2030-01-01T00:00:00Z", "already collected")]
)
def test_collection_is_not_blamed_for_the_log_of_a_task_that_never_started(started, reason):
    row = {"ID": "a", "JobID": "j", "TaskGroup": "g", "NodeID": "n", "ClientStatus": "failed"}
    allocation = msgspec.convert(
        row | {"TaskStates": {"t": {"Failed": True, "StartedAt": started}}}, wire.NomadAllocation
    )
    transport = httpx.MockTransport(lambda request: httpx.Response(404, text='Unknown allocation "a"'))
    tails = asyncio.run(logs.fetch_tails(httpx.AsyncClient(transport=transport, base_url="http://nomad"), allocation))
    assert [reason in fetched.missing for fetched in tails] == [True, True]
