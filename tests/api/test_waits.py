import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from dashboard.follow.importing import import_stream
from dashboard.ingest import ingest
from dashboard.sources.nomad.replay import Replay
from tests.support.facts import allocation, key, queue
from tests.support.following import rows
from tests.support.recordings import stream_of


def detail(api, recording, job):
    import_stream("saved", "nomad", Replay(), stream_of(recording))
    [wait] = rows(api, "waits", open="true", job=job)
    return api.get(f"/api/v1/waits/{wait['id']}/").json()


def test_a_wait_has_each_nodes_shortfall_the_holders_and_nomads_stale_word(api, viewer):
    wait = detail(api, "reblocked", "big")
    [node] = wait["nodes"]
    assert (node["fits"], node["matches"]) == (False, True)
    assert ["memory" in text and "short" in text for text in node["obstacles"]] == [True]
    assert [holder["node"] for holder in wait["holders"]] == ["client-1"]
    [said] = [item for item in wait["evidence"] if item["basis"] == "scheduler"]
    assert "cpu exhausted" in said["text"]
    assert said["time"].endswith("Z")
    assert node["obstacles"][0] in viewer.get(wait["url"]).text


def test_the_holder_of_a_port_is_named(api):
    wait = detail(api, "port_collision", "proxy")
    assert sorted((h["job"], h["node"], h["count"]) for h in wait["holders"]) == [
        ("proxy", "client-1", 2),
        ("proxy", "client-2", 2),
    ]


@pytest.mark.parametrize(
    "words",
    ["crunch", "CRUN", "https://nomad/ui/jobs/crunch@default", "http://n/ui/jobs/crunch/work?namespace=default"],
)
def test_a_name_or_a_url_finds_the_wait(api, words):
    import_stream("saved", "nomad", Replay(), stream_of("memory_exhausted"))
    assert [wait["count"] for wait in rows(api, "waits", open="true", q=words)] == [4]
    assert rows(api, "waits", q="https://nomad/ui/jobs/crunch@other") == []


def test_an_allocations_url_opens_its_why_page(api, viewer):
    import_stream("saved", "nomad", Replay(), stream_of("memory_exhausted"))
    placed = rows(api, "allocations")[0]
    assert viewer.get("/", {"q": f"http://nomad/ui/allocations/{placed['key']}/main"}).url == f"/work/{placed['work']}/"


def test_pages_follow_on_without_gap_or_repeat(api, viewer, source):
    ingest(source.pk, [queue(number, work=key(f"job-{number}")) for number in range(60)])
    page, jobs = {"next": "/api/v1/waits/?limit=25"}, []
    while page["next"]:
        page = api.get(page["next"]).json()
        jobs += [wait["job"] for wait in page["results"]]
    assert jobs == [f"job-{number}" for number in reversed(range(60))]
    assert viewer.get("/?page=2").text.count('data-reason="capacity"') == 10


@pytest.mark.parametrize("query", ["limit=1001", "limit=x", "open=maybe", "reason=tired", "cursor=-1"])
def test_a_bad_parameter_is_named(api, query):
    reply = api.get(f"/api/v1/waits/?{query}")
    assert (reply.status_code, list(reply.json())) == (400, [query.partition("=")[0]])


@pytest.mark.parametrize(
    "path", ["/", "/nodes/", *(f"/api/v1/{r}/" for r in ("waits", "nodes", "work", "allocations"))]
)
def test_queries_do_not_grow_with_the_rows(viewer, source, path):
    counts = []
    for size in (2, 30):
        ingest(source.pk, [allocation(f"a{n}", 0, node=f"n{n}", work=key(f"j{n}")) for n in range(size)])
        with CaptureQueriesContext(connection) as queries:
            assert viewer.get(path).status_code == 200
        counts.append(len(queries))
    assert counts[0] == counts[1]
