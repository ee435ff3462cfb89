import json
import re

import pytest
from django.db import connection
from hypothesis import given, settings
from hypothesis import strategies as st

from dashboard import facts
from dashboard.common.viewer import READER
from dashboard.follow.importing import import_stream
from dashboard.ingest import ingest
from dashboard.ledger import deletion, search
from dashboard.ledger.models import JobAliasRecord, Source, WorkRecord
from dashboard.site.expiry import sweep
from dashboard.sources.nomad.replay import Replay
from tests.support.databases import rolled_back
from tests.support.facts import T, allocation, key, node, queue
from tests.support.recordings import stream_of

NAMES = st.text('abB-_%"*\\?[]^éÉяЯ漢😀', min_size=1, max_size=6)


def found(text):
    return {work.key for work in WorkRecord.objects.filter(search.matching(text))}


@pytest.mark.parametrize("common", [1, search.COMMON])
@settings(max_examples=40)
@given(works=st.sets(st.builds(key, NAMES, NAMES, NAMES), min_size=2, max_size=6), data=st.data())
@rolled_back()
def test_a_search_finds_exactly_the_work_that_contains_every_word(db, common, works, data):
    part = st.builds(lambda name, start: name[start:] or name, st.sampled_from(min(works)), st.integers(0, 2))
    words = data.draw(st.lists(part | NAMES, min_size=1, max_size=2))
    source = Source.objects.create(name="searched", kind="pushed")
    ingest(source.pk, [queue(0, work=work) for work in works])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "COMMON", common)
        result = found(" ".join(words).replace("a", "A"))
    assert result == {work for work in works if all(word.lower() in " ".join(work).lower() for word in words)}


def test_part_of_a_name_is_found_by_the_index(source):
    ingest(source.pk, [queue(0, work=key("unit-tests")), queue(0, work=key("compile"))])
    if connection.vendor == "postgresql":
        connection.cursor().execute("SET LOCAL enable_seqscan = off; SET LOCAL enable_indexscan = off")
    plan = WorkRecord.objects.filter(search.matching("test")).explain()
    assert "work_trigrams" in plan
    assert found("test") == {key("unit-tests")}


@pytest.mark.parametrize("text", ["main/preview/unit", "preview/unit", "Preview/unit #12"])
def test_a_path_finds_work_with_its_team_and_without_its_variables(source, text):
    wanted = key("preview/pr:7/unit", "12", "main")
    ingest(source.pk, [queue(0, work=wanted), queue(0, work=key("preview/pr:7/lint", "12", "main"))])
    assert search.find_work(READER, text).get().key == wanted


def test_deleted_work_leaves_the_index(source):
    ingest(source.pk, [queue(0, work=key("unit-tests"))])
    deletion.delete_source(source.pk)
    assert found("test") == set()
    if connection.vendor == "sqlite":
        assert connection.cursor().execute(search.CANDIDATES, ["tes"]).fetchall() == []


@pytest.mark.parametrize("route", ["work", "waits"])
def test_an_exact_name_in_another_source_does_not_hide_a_bound_tokens_matches(source, client_with, api, route):
    ingest(source.pk, [queue(0, work=key("build-api"))])
    ingest(Source.objects.create(name="other", kind="pushed").pk, [queue(0, work=key("build"))])

    def jobs(client):
        return [row["job"] for row in client.get(f"/api/v1/{route}/?q=build").json()["results"]]

    assert jobs(client_with("read", source=source)) == ["build-api"]
    assert jobs(api) == ["build"]


def test_a_search_of_waits_is_paged(source, api):
    ingest(source.pk, [queue(0, work=key(job)) for job in ("unit-1", "lint", "unit-2", "unit-3")])
    first = api.get("/api/v1/waits/?q=unit&limit=2").json()
    second = api.get(first["next"]).json()
    assert [[row["job"] for row in page["results"]] for page in (first, second)] == [["unit-3", "unit-2"], ["unit-1"]]
    assert second["next"] is None


ALLOCATION, EVALUATION = "3f9c2b1a-77aa-4c1e-9d0b-5e6f7a8b9c0d", "b41d8e02-1c2d-4e3f-8a9b-0c1d2e3f4a5b"
CAFE = key("Café.v2", "web.api", "shop")


@pytest.mark.parametrize(
    "text",
    [
        *(ALLOCATION, ALLOCATION[:8], ALLOCATION[:11].upper(), EVALUATION, EVALUATION[:8], "held-at-gate"),
        *("Café.v2.web.api[3]", "Café.v2@shop", "Café.v2@*", "CAFÉ@SHOP", "CAFÉ", "É"),
        *("nomad.example.com:4646/ui/jobs/Caf%C3%A9.v2@shop", "/ui/jobs/Café.v2", f"n/ui/allocations/{ALLOCATION[:8]}"),
        *(f"https://n/ui/evaluations?currentEval={EVALUATION}", f"http://n/v1/evaluation/{EVALUATION}"),
    ],
)
def test_every_name_for_waiting_work_finds_it_and_nothing_else(db, api, viewer, text):
    source = Source.objects.create(name="nomad", kind="nomad")
    stated = [queue(0, work=CAFE), allocation(ALLOCATION, 0, None, work=CAFE), queue(0, work=key("cafe"))]
    stated += [facts.JobAlias("shop", "Café.v2", EVALUATION, T), allocation("3f9c2b1b-0000", 0, work=key("other"))]
    ingest(source.pk, [*stated, facts.Hold(CAFE, "held-at-gate", T, True)])
    assert {wait["job"] for wait in api.get("/api/v1/waits/", {"q": text}).json()["results"]} == {CAFE.job}
    page = viewer.get("/", {"q": text}, follow=True).text
    assert set(re.findall(r">([^<>\s]+) <span>", page)) == {CAFE.job}


@pytest.mark.parametrize(
    ("text", "jobs"),
    [
        ("https://ci.example.com/teams/main/pipelines/shop?group=all", {"shop/unit", "shop/pr:7/unit"}),
        ("ci.example.com/teams/main/pipelines/shop?vars.pr=7", {"shop/pr:7/unit"}),
        ("ci.example.com/teams/main/pipelines/shop/jobs/unit", {"shop/unit"}),
        ("ci.example.com/teams/other/pipelines/shop", set()),
        ("shop/builds/17", {"shop/builds/17-x"}),
    ],
)
def test_a_pipelines_url_finds_its_builds(db, text, jobs):
    source = Source.objects.create(name="concourse", kind="concourse")
    names = ["shop/unit", "shop/pr:7/unit", "shop-old/unit", *(jobs if "17" in text else ())]
    ingest(source.pk, [queue(0, work=key(name, "1", "main")) for name in names])
    assert {work.job for work in search.find_work(READER, text)} == jobs


def test_a_saved_streams_evaluations_find_their_job(db):
    import_stream("saved", "nomad", Replay(), stream_of("memory_exhausted"))
    events = [event for line in stream_of("memory_exhausted") for event in json.loads(line).get("Events", ())]
    ids = {e["Key"] for e in events if e["Topic"] == "Evaluation" and e["Payload"]["Evaluation"]["JobID"] == "crunch"}
    assert len(ids) > 1
    assert [{work.job for work in search.find_work(READER, id[:8])} for id in ids] == [{"crunch"}] * len(ids)


def test_an_alias_is_kept_for_a_day_or_while_its_job_waits(source):
    aliases = [
        facts.JobAlias("default", job, f"{job}-{age}", T - age) for job in ("build", "done") for age in (0, 90000)
    ]
    ingest(source.pk, [queue(0), *aliases])
    assert sweep() == {"job aliases": 1}
    assert not JobAliasRecord.objects.filter(key="done-90000").exists()


@pytest.mark.parametrize("text", ["MÜNCHEN", "ΟΔΟΣ", "οδοσ"])
def test_nodes_are_found_in_any_case(source, viewer, text):
    ingest(source.pk, [node("münchen-οδος"), node("munchen")])
    assert [row.name for row in viewer.get("/nodes/", {"q": text}).context["nodes"].rows] == ["münchen-οδος"]
