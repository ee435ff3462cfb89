"""Histories with known answers are pushed, and then replayed through the API and the pages."""

import json
from heapq import heappop, heappush

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from playwright.sync_api import expect

from dashboard.facts import WorkKey
from dashboard.limits import gate
from dashboard.limits.models import Limit
from dashboard.whatif import running
from tests.security.test_teams import leaks
from tests.support.browser import signed_in
from tests.support.delays import measure
from tests.support.events import START, event, lines, push, seen
from tests.support.people import client_of
from tests.support.teams import member_of, two_teams

ONE_MORE = {"add_nodes": {"pool": "main", "count": 1}}
NODE, SIZE = {"cpu": 2000, "memory": 2000}, {"cpu": 100, "memory": 1000}


def run(name, node, wanted, placed, starting=1, lasts=9, size=None, **work):
    work = {"job": "build", "name": str(name)} | work
    copy = work | {"allocation": f"a{name}", "node": node}
    return [
        event("work.waiting", wanted, pool="main", **work, **size or {}),
        event("allocation.placed", placed, **copy),
        event("allocation.started", placed + starting, **copy),
        event("allocation.ended", placed + starting + lasts, outcome="succeeded", **copy),
    ]


def burst(copies=12, nodes=2, node=NODE, size=SIZE):
    """All copies are wanted at once, and take 10 s each on nodes that hold two."""
    events, free = [seen(0, f"n{n}", pool="main", **node) for n in range(nodes)], []
    for slot in range(2 * nodes):
        heappush(free, (10, f"n{slot // 2}"))
    for number in range(copies):
        time, name = heappop(free)
        events += run(number, name, 10, time, size=size)
        heappush(free, (time + 10, name))
    return events


def crowded(slowdown):
    """One node sees crowds of 1, 2 and 8 starts. A start takes `slowdown(crowd)` seconds."""
    events = [seen(0, pool="main")]
    for wave, crowd in enumerate([1] * 6 + [2] * 3 + [8] * 3):
        for n in range(crowd):
            events += run(f"{wave}-{n}", "n1", 10 + 200 * wave, 10 + 200 * wave, slowdown(crowd))
    return events


@pytest.fixture
def pushed(source, client_with):
    return lambda events: push(client_with("ingest", source=source), *events)


@pytest.fixture
def ask(source, client_with):
    reader = client_with("read")

    def post(question, status=200):
        reply = reader.post("/api/v1/what-if/", {"source": "ci"} | question, "application/json")
        assert reply.status_code == status, reply.text
        return reply.json()

    return post


def limit(kind, per, most, **more):
    return {"limit": {"kind": kind, "per": per, "max": most, **more}}


def streamed(reply):
    return [json.loads(line) for line in reply.getvalue().splitlines()]


@pytest.mark.parametrize(("node", "size"), [(NODE, SIZE), ({"max_active": 2}, None), ({}, None), (NODE, None)])
def test_nodes_are_added_and_taken_away_with_or_without_sizes(pushed, ask, api, node, size):
    pushed(burst(node=node, size=size))
    measure()
    with CaptureQueriesContext(connection) as queries:
        more = ask(ONE_MORE)
    assert [q["sql"] for q in queries if q["sql"].startswith(("INSERT", "DELETE"))] == []
    assert more["actual"] == more["replayed"] == api.get("/api/v1/delays/").json()["total"]
    assert (more["actual"]["max"], more["changed"]["max"], more["changed"]["count"]) == (21, 11, 12)
    assert more["trusted"]
    assert ask({"add_nodes": {"pool": "main", "count": -1}})["changed"]["max"] == 51


def test_new_nodes_have_the_size_that_is_asked_for(pushed, ask):
    pushed(burst())
    assert ask({"add_nodes": {"count": 1, "memory": 8000}})["changed"]["max"] == 1
    assert ask({"add_nodes": {"count": 9, "memory": 500}})["changed"]["max"] == 21


@pytest.mark.parametrize(
    ("question", "longest", "held"),
    [
        (limit("active", "source", 1), 111, 11),
        (limit("active", "pool", 2), 51, 10),
        (limit("active", "node", 1), 51, 10),
        (limit("active", "job", 2), 51, 10),
        (limit("starting", "node", 1), 22, 2),
        (limit("active", "namespace", 1, namespace="other"), 21, 0),
        (limit("active", "source", 1, mode="watch"), 21, 0),
    ],
)
def test_a_limit_holds_work_at_the_gate(pushed, ask, question, longest, held):
    pushed(burst())
    found = ask(question)
    assert (found["replayed"]["max"], found["changed"]["max"], found["held"]["count"]) == (21, longest, held)
    assert not Limit.objects.exists()


@pytest.mark.parametrize("small_placed", [10, 30], ids=["overtaking", "in order"])
def test_a_pushed_scheduler_is_replayed_as_it_behaved(pushed, ask, small_placed):
    first, large = run(1, "n1", 9, 9, lasts=10, size=SIZE), run(2, "n1", 9.5, 20, size={"cpu": 100, "memory": 2000})
    small = run(3, "n1", 10, small_placed, size=SIZE)
    pushed([seen(0, pool="main", **NODE), *sorted(first + large + small, key=lambda each: each["time"])])
    found = ask(ONE_MORE)
    assert found["replayed"] == found["actual"]


def test_work_stays_spread_over_the_nodes_as_it_was(pushed, ask):
    nodes = [seen(0, f"n{n}", pool="main", **NODE) for n in range(3)]
    pushed(nodes + [each for n in range(3) for each in run(n, f"n{n}", 10, 10, size=SIZE)])
    assert ask(limit("active", "node", 1))["held"]["count"] == 0


def test_a_window_that_begins_in_a_queue_counts_what_delays_counts(pushed, ask, api):
    pushed(burst(20))
    measure()
    window = {"since": START + 25, "until": START + 45}
    found = ask(ONE_MORE | window)
    assert found["actual"] == found["replayed"] == api.get("/api/v1/delays/", window).json()["total"]
    assert (found["actual"]["count"], found["actual"]["max"], found["changed"]["max"]) == (8, 31, 26)


def test_a_saved_limit_is_not_applied_to_starts_from_before_their_job_asked(pushed, ask, source):
    pushed(burst())
    Limit.objects.create(source=source, kind="active", per="source", max=1)
    gate.acquire(source.pk, gate.Ask(WorkKey("default", "build", "0"), "later", "n1"))
    found = ask(ONE_MORE)
    assert found["replayed"] == found["actual"]


def test_a_wait_for_something_else_is_not_relieved_by_nodes(pushed, ask):
    events = run(1, "n1", 10, 500)
    events[0]["reason"] = "inputs"
    pushed([seen(0, pool="main"), *events])
    found = ask(ONE_MORE)
    assert found["changed"] == found["replayed"] == found["actual"]


@pytest.mark.parametrize(
    "meanwhile",
    [
        [seen(20, state="draining"), seen(30, state="ready")],
        [seen(20, pool="old", **NODE), seen(30, pool="main", **NODE)],
        [seen(20, pool="main", cpu=3000, memory=2000)],
    ],
    ids=["drained", "moved", "resized"],
)
def test_a_node_that_changes_keeps_the_work_that_it_holds(pushed, ask, meanwhile):
    large = {"cpu": 100, "memory": 2000}
    holder = run(1, "n1", 10, 10, lasts=89, size=large)
    pushed([seen(0, pool="main", **NODE), *holder[:3], *meanwhile, holder[3], *run(2, "n1", 40, 100, size=large)])
    found = ask(ONE_MORE)
    assert [found[name]["max"] for name in ("actual", "replayed", "changed")] == [61, pytest.approx(61), 1]


def test_a_node_has_the_pool_and_size_of_the_time(pushed, ask):
    pushed([*burst(), *(seen(100, name, pool="new", cpu=9000, memory=9000) for name in ("n0", "n1"))])
    found = ask(ONE_MORE | {"until": START + 90})
    assert [found[name]["max"] for name in ("actual", "replayed", "changed")] == [21, 21, 11]


def test_a_node_counts_only_while_it_was_ready(pushed, ask):
    pushed([seen(0, pool="main", **NODE), seen(5, state="draining"), seen(50, state="ready")])
    pushed([seen(45, "n2", pool="main", **NODE), *run(1, "n2", 10, 45, size=SIZE)])
    found = ask(ONE_MORE)
    assert [found[name]["max"] for name in ("actual", "replayed", "changed")] == [36, 36, 1]


def test_smaller_crowds_are_assumed_faster_only_if_they_were(pushed, ask):
    pushed(crowded(lambda crowd: max(2, crowd**2 / 2)))
    found = ask(limit("starting", "node", 2))
    assert found["crowding"] == {"crowd": 8, "slowdown": 16, "suggested_max": 2}
    assert (found["replayed"]["max"], found["changed"]["max"]) == (32, pytest.approx(8))
    assert ask(limit("starting", "node", 50))["changed"] == found["replayed"]


def test_starts_that_were_no_slower_in_crowds_gain_nothing(pushed, ask):
    pushed(crowded(lambda crowd: 2))
    found = ask(limit("starting", "node", 2))
    assert (found["crowding"], found["changed"]["max"]) == (None, 8)


@pytest.mark.parametrize(
    ("question", "field"),
    [
        ({}, "non_field_errors"),
        (ONE_MORE | {"since": "2020-01-01T00:00:00Z"}, "since"),
        (ONE_MORE | {"since": START, "until": START - 1}, "since"),
        (ONE_MORE | {"source": "nope"}, "source"),
        ({"add_nodes": {"pool": "nope", "count": 1}}, "add_nodes"),
        ({"add_nodes": {"pool": "main", "count": -2}}, "add_nodes"),
        ({"add_nodes": {"pool": "main", "count": 10**9}}, "add_nodes"),
        (limit("active", "source", 0), "limit"),
        (limit("active", "source", 1, pol="main"), "limit"),
    ],
)
def test_a_bad_question_names_its_field(pushed, ask, question, field):
    pushed(burst(4))
    assert list(ask(question, 400)) == [field]


def test_an_empty_window_is_answered_and_a_large_one_is_refused(pushed, ask, monkeypatch):
    assert ask(ONE_MORE)["changed"] == {"count": 0, "p50": None, "p95": None, "p99": None, "max": None}
    pushed(burst())
    monkeypatch.setattr(running, "MOST_ALLOCATIONS", 11)
    assert "at most 11 allocations" in ask(ONE_MORE, 400)["since"][0]


def test_the_page_warns_when_the_replay_is_unlike_the_past(pushed, source, viewer):
    pushed([seen(0, pool="main", **NODE), *run(1, "n1", 10, 500, size=SIZE)])
    *progress, last = streamed(viewer.post("/capacity/replay/", {"target": f"{source.pk}:main", "count": 1}))
    assert progress[0]["text"] == "Reading the history"
    assert "Do not rely on these figures" in last["html"]


def test_the_page_gives_the_figures_of_the_pool_that_changes(pushed, source, viewer):
    pushed([*burst(), seen(0, "g1", pool="gpu", **NODE), *run("other", "g1", 10, 10, size=SIZE)])
    html = streamed(viewer.post("/capacity/replay/", {"target": f"{source.pk}:gpu", "count": 1}))[-1]["html"]
    assert "only 1 start" in html


def test_a_page_is_told_to_ask_again_while_others_replay(source, viewer):
    with running.turns, running.turns:
        assert streamed(viewer.post("/capacity/replay/", {"target": f"{source.pk}:", "count": 1}))[-1]["retry"]


def test_the_form_of_a_limit_previews_it(pushed, source, operator):
    pushed(crowded(lambda crowd: max(2, crowd**2 / 2)))
    assert "/limits/replay/" in operator.get("/admin/limits/limit/add/").text
    form = {"kind": "starting", "per": "node", "max": 2, "mode": "enforce", "order": "oldest", "start_timeout": 600}
    saved = Limit.objects.create(source=source, kind="active", per="source", max=1)
    for which in {"source": source.pk}, {"saved": saved.pk}:
        html = streamed(operator.post("/limits/replay/", form | which))[-1]["html"]
        assert all(text in html for text in ("18 of 36 starts", "assumes", "Suggested cap: 2"))
    assert Limit.objects.get().max == 1


def test_the_page_shows_who_has_reserved_a_pool_and_what_waits(pushed, viewer):
    waiting = event("work.waiting", 20, job="test", name="1", pool="main", count=3)
    pushed([seen(0, pool="main", max_active=1, **NODE), *run(1, "n1", 10, 10, size=SIZE)[:3], waiting])
    page = viewer.get("/capacity/").text
    assert all(text in page for text in ("1,000 of 2,000 MB", "<b>build</b>", "3 copies wait", "3 more nodes"))


def test_a_team_is_answered_about_its_own_work_alone(db, api):
    two_teams()
    member, question = client_of(member_of("shop")), {"source": "ci", **limit("active", "source", 1)}
    assert leaks(api.post("/api/v1/what-if/", question, "application/json").text)
    reply = member.post("/api/v1/what-if/", question, "application/json")
    assert not leaks(reply.text)
    assert reply.json()["actual"] == member.get("/api/v1/delays/", {"source": "ci"}).json()["total"]


def test_a_team_cannot_find_other_names_by_trying_patterns(pushed, api):
    theirs = [each for n in (1, 2) for each in run(n, "n1", 10, 10, size=SIZE, namespace="secret")]
    pushed([seen(0, pool="main", **NODE), *theirs, *run(3, "n1", 22, 22, size={"memory": 2000}, namespace="shop")])

    def answers(client):
        questions = [{"source": "ci"} | limit("active", "source", 1, namespace=name) for name in ("sec*", "zzz*")]
        return [client.post("/api/v1/what-if/", question, "application/json").json() for question in questions]

    right, wrong = answers(api)
    assert right["changed"] != wrong["changed"]
    right, wrong = answers(client_of(member_of("shop")))
    assert right == wrong
    assert right["changed"]["count"] == 1


@pytest.mark.slow
def test_a_large_window_is_replayed_in_a_process_of_its_own(product):
    product.start()
    product.client(product.token("ingest", source="ci")).post("events/", content=lines(*burst(600))).raise_for_status()
    found = product.api.post("what-if/", json={"source": "ci"} | ONE_MORE).json()
    assert [found[name]["max"] for name in ("actual", "replayed", "changed")] == [1491, 1491, 991]
    assert product.api.post("what-if/", json={"source": "ci", "add_nodes": {"count": -2}}).status_code == 400


@pytest.mark.slow
@pytest.mark.one_database
def test_a_browser_replays_nodes_and_tries_the_suggested_cap(product, browser):
    product.start()
    history = lines(*crowded(lambda crowd: max(2, crowd**2 / 2)))
    product.client(product.token("ingest", source="ci")).post("events/", content=history).raise_for_status()
    page = signed_in(browser, product, "/capacity/")
    page.get_by_role("button", name="Replay").click()
    expect(page.locator("#replay")).to_contain_text("With the change")
    page.fill("[name=count]", "-1")
    page.get_by_role("button", name="Replay").click()
    expect(page.locator("#replay")).to_contain_text("one has to stay")

    page.goto(f"{product.url}/admin/limits/limit/add/")
    page.select_option("[name=source]", label="ci")
    page.check("[name=kind][value=active]")
    page.check("[name=per][value=source]")
    page.fill("[name=max]", "50")
    expect(page.locator("#replay")).to_contain_text("none of 36 starts")
    page.get_by_role("button", name="Try it").click()
    expect(page.locator("#replay")).to_contain_text("18 of 36 starts")
    assert (page.errors, product.rows("limits")) == ([], [])
