"""Following a real Nomad."""

import re

import pytest
from playwright.sync_api import expect

from dashboard.sources.nomad import follow
from tests.support.browser import signed_in
from tests.support.following import add_source, following, rows, state_of
from tests.support.nomad import job, task
from tests.support.programs import eventually


def open_waits(api, **filters):
    return sorted((w["job"], w["reason"], w["count"]) for w in rows(api, "waits", open="true", **filters))


def shows(api, *waits):
    def check():
        assert open_waits(api) == sorted(waits)
        return True

    eventually(check)


def becomes(api, state):
    return eventually(lambda: (source := state_of(api, "nomad"))["state"] == state and source, 90)


@pytest.fixture(autouse=True)
def watchful(monkeypatch):
    monkeypatch.setattr(follow, "WATCH_EVERY", 0.5)


@pytest.mark.one_database
def test_a_job_that_cannot_be_placed_appears_in_the_browser_and_leaves_by_itself(lab, product, browser):
    nomad = lab()
    nomad.run(job("hog", task(memory=1800)))
    product.start(NOMAD_ADDR=nomad.url)
    page = signed_in(browser, product)
    expect(page.get_by_text("Nothing is waiting")).to_be_visible()

    nomad.run(job("crunch", task(memory=900), count=2))
    row = page.locator("[data-reason=capacity]")
    expect(row).to_contain_text(
        "Waiting for worker capacity: each copy needs 900 MB of memory; client-1 has 248 MB free"
    )
    expect(row).to_contain_text("2 copies")
    said = product.run("why", f"{nomad.url}/ui/jobs/crunch@default", WHYWAIT_TOKEN=product.token("read")).stdout
    assert "652 MB short" in said
    evaluations = nomad.http.get("job/crunch/evaluations").json()
    found = [[wait["job"] for wait in product.rows("waits", open="true", q=row["ID"][:8])] for row in evaluations]
    assert found == [["crunch"]] * max(len(evaluations), 2)
    assert "Held by hog g" in said

    nomad.stop("hog")
    expect(page.get_by_text("Nothing is waiting")).to_be_visible()
    page.get_by_role("searchbox").fill(f"{nomad.url}/ui/jobs/crunch@default")
    expect(page).to_have_url(re.compile(r"/work/\d+/"))
    expect(page.locator("#timeline")).to_contain_text("Capacity")
    assert page.errors == []
    assert product.stop() == 0


def test_later_namespaces_purges_and_collections_are_followed(lab, transactional_db, api):
    nomad = lab()
    add_source("nomad", nomad.url)
    with following():
        becomes(api, "live")
        nomad.put("namespace/late", {"Name": "late"})
        nomad.run(job("huge", task(memory=9000), Namespace="late"))
        shows(api, ("huge", "too_large", 1))
        nomad.run(job("huge", task(memory=9000), count=3))
        shows(api, ("huge", "too_large", 1), ("huge", "too_large", 3))
        nomad.stop("huge", namespace="late", purge="true")
        shows(api, ("huge", "too_large", 3))
        nomad.put("system/gc")
        nomad.run(job("huge", task(memory=9000), count=0))
        shows(api)


def test_a_failed_rollout_is_still_shown_once_its_deployment_is_collected(lab, transactional_db, api):
    nomad = lab()
    wary = {"MaxParallel": 1, "HealthCheck": "task_states", "MinHealthyTime": 200 * 10**9}
    nomad.run(job("web", task(script="exit 1"), count=2, type="service", group={"Update": wary}))
    add_source("nomad", nomad.url)
    with following():
        shows(api, ("web", "rollout_failed", 2))
    [before] = rows(api, "waits", open="true")
    eventually(lambda: nomad.put("system/gc") or not nomad.get("deployments"), 120)
    with following():
        eventually(lambda: "seems to have failed" in rows(api, "waits", open="true")[0]["summary"])
        [after] = rows(api, "waits", open="true")
        assert (after["id"], after["count"]) == (before["id"], 2)
        assert [item["basis"] for item in api.get(f"/api/v1/waits/{after['id']}/").json()["evidence"]] == ["inferred"]
        nomad.run(job("web", count=2, type="service", group={"Update": wary}))
        shows(api)


def test_a_purged_node_leaves_although_no_event_says_so(lab, transactional_db, api):
    nomad = lab()
    nomad.run(job("runner"))
    add_source("nomad", nomad.url)
    with following():
        eventually(lambda: [node["running"] for node in rows(api, "nodes")] == [1])
        nomad.kill("client-1")
        nomad.put(f"node/{nomad.node_id()}/purge")
        shows(api, ("runner", "no_nodes", 1))
        eventually(lambda: rows(api, "nodes") == [])  # What the lists lack is closed in the next transaction.


def test_after_a_restart_or_an_overrun_buffer_the_state_converges(lab, transactional_db, api):
    nomad = lab(server="server { event_buffer_size = 5 }")
    add_source("nomad", nomad.url)
    nomad.run(job("old", task(memory=9000)))
    nomad.run(job("runner", count=2))
    with following():
        shows(api, ("old", "too_large", 1))
        [first] = rows(api, "waits", job="old", reason="too_large")
        nomad.kill("server")
        assert nomad.url in becomes(api, "stale")["detail"] or "stream" in state_of(api, "nomad")["detail"]
        assert rows(api, "waits", job="old", open="true")[0]["stale"]
        nomad.start_server()
        becomes(api, "live")
        assert [wait["id"] for wait in rows(api, "waits", job="old", open="true")] == [first["id"]]

    nomad.stop("old", purge="true")
    nomad.stop("runner", purge="true")
    eventually(lambda: all(row["ClientStatus"] == "complete" for row in nomad.get("allocations")), 120)
    nomad.put("system/gc")
    for number in range(6):
        nomad.run(job(f"new-{number}", task(memory=9000)))
    with following():
        shows(api, *((f"new-{number}", "too_large", 1) for number in range(6)))
        assert [(n["starting"], n["held"], n["running"]) for n in rows(api, "nodes")] == [(0, 0, 0)]


def test_counts_stay_true_while_lists_are_read_again_and_again(lab, transactional_db, api, monkeypatch):
    monkeypatch.setattr(follow, "SNAPSHOT_EVERY", 0.05)
    nomad = lab()
    add_source("nomad", nomad.url)
    with following():
        becomes(api, "live")
        nomad.run(job("line", task(script="true", memory=900), count=8))
        nomad.run(job("stays", task(memory=100)))
        eventually(lambda: len(nomad.allocations("line", "complete")) == 8, 120)
        shows(api)
        eventually(lambda: [(n["starting"], n["running"]) for n in rows(api, "nodes")] == [(0, 1)])
        assert [row["outcome"] for row in rows(api, "allocations", job="line")] == ["succeeded"] * 8


def test_two_regions_are_followed_at_once(lab, transactional_db, api):
    east, west = lab(clients=(), server='region = "east"'), lab(clients=(), server='region = "west"')
    east.put("agent/join", address=f"127.0.0.1:{west.port + 2}")
    eventually(lambda: east.get("regions") == ["east", "west"])
    east.run(job("in-east"))
    west.run(job("in-west"))
    add_source("east", east.url)
    add_source("west", east.url, region="west")
    add_source("nomad", east.url, region="north")
    with following():
        shows(api, ("in-east", "no_nodes", 1), ("in-west", "no_nodes", 1))
        assert open_waits(api, source="west") == [("in-west", "no_nodes", 1)]
        assert "No path to region" in becomes(api, "refused")["detail"]
