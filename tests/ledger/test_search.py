import pytest
from django.db import connection
from hypothesis import given, settings
from hypothesis import strategies as st

from dashboard.common.viewer import READER
from dashboard.ingest import ingest
from dashboard.ledger import deletion, search
from dashboard.ledger.models import Source, WorkRecord
from tests.support.facts import key, queue

NAMES = st.text('abB-_%"*\\é漢😀', min_size=1, max_size=6)


def found(text):
    return {work.key for work in WorkRecord.objects.filter(search.matching(text))}


@pytest.mark.parametrize("common", [1, search.COMMON])
@settings(max_examples=40)
@given(works=st.sets(st.builds(key, NAMES, NAMES, NAMES), min_size=2, max_size=6), data=st.data())
def test_a_search_finds_exactly_the_work_that_contains_every_word(db, common, works, data):
    part = st.builds(lambda name, start: name[start:] or name, st.sampled_from(min(works)), st.integers(0, 2))
    words = data.draw(st.lists(part | NAMES, min_size=1, max_size=2))
    source = Source.objects.create(name="searched", kind="pushed")
    ingest(source.pk, [queue(0, work=work) for work in works])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "COMMON", common)
        result = found(" ".join(words).replace("a", "A"))
    deletion.delete_source(source.pk)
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
