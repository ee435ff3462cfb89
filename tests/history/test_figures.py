import itertools
import random
from datetime import datetime

import pytest
from django.db import connection
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from dashboard import facts
from dashboard.common.viewer import READER
from dashboard.delays.models import DAY, HOUR, Sample
from dashboard.delays.queues import queues
from dashboard.delays.selection import RANGES, Selection, rolled_up
from dashboard.follow import leases
from dashboard.history import queries
from dashboard.history.periods import Period
from dashboard.history.waiting import waits_in
from dashboard.ingest import ingest
from dashboard.ledger import counts
from dashboard.ledger.deletion import delete_source
from dashboard.ledger.models import Source, SourceState, WaitRecord
from dashboard.retention.models import FailureRecord
from dashboard.sources.demo import sample_cluster
from dashboard.sources.nomad import wire
from dashboard.sources.nomad.region import RegionState
from tests.support.delays import measure, measured, ran
from tests.support.facts import T, allocation, key, node, queue
from tests.support.people import client_of
from tests.support.teams import member_of


def history(client, since, until, **filters):
    reply = client.get("/api/v1/history/", {"since": T + since, "until": T + until, **filters})
    assert reply.status_code == 200, reply.text
    return reply.json()


def lost(found, by):
    return {row["name"]: row["seconds"] for row in found["lost"][by]}


def holding(name, placed, ended, memory, work, **more):
    fact = ran(name, placed, placed, work=work, **more, **({"ended": ended, "outcome": "succeeded"} if ended else {}))
    return replace(fact, claim=facts.Claim(facts.Room(cpu=memory // 2, memory=memory)))


def test_a_queue_that_drained_counts_only_what_was_left(api, source):
    measured(source, queue(-4 * HOUR, 100), queue(-3 * HOUR, 1), queue(0, 2, "port", key("web")))
    found = history(api, 0, 3000)
    assert [(row["name"], row["seconds"]) for row in found["lost"]["reason"]] == [("port", 6000), ("capacity", 3000)]
    assert (found["peak_waiting"], found["approximate"]) == (3, False)
    found = history(api, -5 * HOUR, 0)
    assert (found["peak_waiting"], datetime.fromisoformat(found["peak_at"]).timestamp()) == (100, T - 4 * HOUR)
    measured(source, queue(3500, 0))
    window = RANGES["1h"].ending(source.now)
    assert dict(queues(Selection([source]), window).reasons)["capacity"] == pytest.approx(T + 3500 - window.start)


@settings(max_examples=20)
@given(
    st.lists(st.tuples(st.integers(1, 2000), st.integers(0, 5), st.sampled_from("xy")), min_size=1, max_size=10),
    st.integers(0, 9000),
    st.integers(1, 9000),
)
def test_any_window_agrees_with_counting_each_second(db, changes, since, length):
    source = Source.objects.create(name="ci", kind="pushed", frozen_at=T + 20_001)
    now, levels = 0, {"x": [0] * 20_001, "y": [0] * 20_001}
    for gap, count, job in changes:
        now += gap
        measured(source, queue(now, count, work=key(job)))
        levels[job][now:] = [count] * (20_001 - now)

    def expected(first, last):
        return {
            job: total for job, level in levels.items() if (total := sum(level[max(int(first), 0) : max(int(last), 0)]))
        }

    period = Period(T + since, T + since + length)
    waiting = queries.window_totals(READER, Selection([source]), period).waiting
    assert dict(waiting.lost["job"]) == expected(since, since + length)
    both = list(map(sum, zip(*levels.values(), strict=True)))[since : since + length]
    assert waiting.peak == (max(both), period.since + both.index(max(both)))
    steps = [both[first : first + period.step] for first in range(0, length, period.step)]
    assert waiting.depth.get("capacity", [0] * len(steps)) == pytest.approx([sum(s) / len(s) for s in steps], abs=1e-3)
    window = rolled_up(*period, source.now)
    for selection in Selection([source]), Selection([source], job="x"):
        rolled, wanted = queues(selection, window), expected(window.start - T, window.end - T)
        wanted = {job: total for job, total in wanted.items() if selection.job in ("", job)}
        assert {job: seconds for (*_, job), seconds in rolled.jobs} == pytest.approx(wanted)
        assert sum(seconds for _, seconds in rolled.reasons) == pytest.approx(sum(wanted.values()))
    delete_source(source.pk)


def test_a_wait_with_only_a_mean_keeps_it_and_is_marked(api, source):
    ingest(
        source.pk,
        [queue(0, 9), queue(100, 1), queue(200, 2), queue(0, 4, work=key("steady")), queue(9, 0, work=key("steady"))],
    )
    WaitRecord.objects.update(counts_json=None)
    measure()
    measured(source, queue(300, 7), queue(400, 0))
    early, late = history(api, 50, 100), history(api, 200, 400)
    assert (lost(early, "job"), early["approximate"]) == ({"build": 250}, True)
    assert (lost(late, "job"), late["approximate"]) == ({"build": 900}, False)
    marks = {wait["job"]: wait["approximate"] for wait in api.get("/api/v1/waits/").json()["results"]}
    assert marks == {"build": True, "steady": False}
    assert queues(Selection([source]), RANGES["6h"].ending(source.now)).reasons == [("capacity", pytest.approx(1936))]


def test_a_wait_that_changes_without_end_stays_small_and_keeps_its_total(api, source, monkeypatch):
    monkeypatch.setattr(counts, "LONGEST", 1000)
    monkeypatch.setattr(counts, "MERGED_STEPS", 10)
    for first in range(0, 300, 100):
        measured(source, *(queue(at, 1 + at % 3) for at in range(first, first + 100)))
    assert len(WaitRecord.objects.get().counts_json) <= 1000
    whole, latest = history(api, 0, 300), history(api, 294, 300)
    assert (lost(whole, "job"), whole["approximate"]) == ({"build": pytest.approx(600)}, True)
    assert (lost(latest, "job"), latest["approximate"]) == ({"build": 12}, False)


def test_pushed_events_in_any_order_give_the_same_history(client_with):
    def event(kind, at, **more):
        return {"type": kind, "time": T + at, **more}

    work = {"job": "build", "name": "1"}
    events = [event("work.waiting", 10, count=3, pool="a", memory=100, **work)]
    events += [event("node.seen", at, node="n1", pool=pool) for at, pool in ((0, "a"), (100, "b"), (200, "a"))]
    for name, at in (("x", 20), ("y", 95), ("z", 150)):
        where = {"allocation": name, "node": "n1", **work}
        events += [event("allocation.placed", at, **where), event("allocation.started", at + 10, **where)]
    for seed in range(4):
        source = Source.objects.create(name=f"s{seed}", kind="pushed")
        client = client_with("ingest", "read", source=source)
        for each in events:
            assert client.post("/api/v1/events/", [each], content_type="application/json").status_code == 200
            measure()
        found = history(client, 0, 300)
        assert lost(found, "reason") == {"capacity": 3 * 10 + 2 * 75 + 55, "starting": 30}
        assert lost(found, "pool") == {"a": 235 + 15, "b": 15}
        assert lost(history(client, 0, 300, pool="b"), "node") == {"n1": 15}
        assert [change["text"] for change in found["changes"]] == [
            "Node n1 moved from pool a to b.",
            "Node n1 moved from pool b to a.",
        ]
        assert list(Sample.objects.filter(source=source).order_by("started_at").values_list("pool", flat=True)) == [
            "a",
            "b",
            "b",
        ]
        waits = WaitRecord.objects.filter(source=source, derived=True).order_by("since")
        assert [wait.pool for wait in waits] == ["a", "b", "b"]
        random.Random(seed).shuffle(events)


def test_a_followed_node_that_moves_leaves_its_past_behind(api, source):
    measured(source, node(pool="old"), allocation("a", 10), ran("a", 10, 20), allocation("b", 90))
    measured(source, facts.Failure(key(), "a", T + 50, "Killed", "n1"))
    measured(source, node(at=100, pool="new"), ran("b", 90, 130))
    assert FailureRecord.objects.get().pool == "old"
    assert [api.get("/api/v1/delays/", {"pool": pool}).json()["total"]["max"] for pool in ("old", "new")] == [10, 40]
    assert lost(history(api, 0, 200), "pool") == {"new": 30, "old": 20}


@pytest.fixture
def shared(source):
    hog = key("hog/dispatch-1", namespace="data")
    sized = node(at=-DAY, pool="p", shape=facts.Shape(room=facts.Room(1000, 2000)))
    ingest(source.pk, [sized, facts.Work(hog, T, "hog"), holding("h", -2 * HOUR, 3000, 1500, hog)])
    ingest(source.pk, [holding("w", 50, None, 400, key("web", namespace="shop")), queue(20, 5, work=hog, pool="p")])


def test_reserved_is_the_mean_over_the_window(api, shared):
    found = history(api, 0, 100)["reserved"]
    assert found["job"] == [
        {"name": "hog", "cpu": 750, "memory": 1500, "millicores": 0},
        {"name": "web", "cpu": 100, "memory": 200, "millicores": 0},
    ]
    assert [row["name"] for row in found["namespace"]] == ["data", "shop"]
    assert history(api, -5000, -4990, job="hog")["reserved"]["job"][0]["memory"] == 1500
    assert (
        history(api, 0, 100, pool="other")["reserved"]
        == history(api, 0, 100, node="n2")["reserved"]
        == {"namespace": [], "job": []}
    )


def test_a_team_sees_only_the_room_that_others_held(shared):
    member = client_of(member_of("shop"))
    found = history(member, 0, 100)
    assert (found["peak_waiting"], found["peak_at"], [row["name"] for row in found["reserved"]["job"]]) == (
        0,
        None,
        ["web"],
    )
    page = member.get("/delays/", {"since": T, "until": T + 100, "at": T + 60})
    assert "hog" not in page.text
    assert page.context["held_in_pools"][0].holders == [(None, 1500, 750, 0, 0), ("web", 400, 200, 1, 0)]


def test_capacity_follows_nodes_that_come_drain_and_grow(source, shared):
    def sized(name, at, memory, **more):
        return node(name, at, pool="p", shape=facts.Shape(room=facts.Room(1000, memory)), **more)

    ingest(source.pk, [sized("n2", 30, 500), sized("n1", 60, 2000, state="draining"), sized("n2", 90, 700)])
    review = queries.review_of(READER, Selection([source]), Period(T, T + 120), 100, stack="job", measure="memory")
    assert [(room, len(list(run))) for room, run in itertools.groupby(review.pools[0].capacity)] == [
        (2000, 30),
        (2500, 30),
        (500, 30),
        (700, 30),
    ]
    texts = ["Node n2 joined.", "Node n1 began to drain.", "Node n2 changed size to 1,000 MHz and 700 MB."]
    assert [change.text for change in review.changes] == texts


def test_versions_bursts_limits_and_silences_are_changes(api, source):
    region = RegionState(complete_view=True)
    for version, (at, count) in enumerate(((0, 1), (100, 1), (200, 4))):
        spec = sample_cluster.job(
            "api", 1, 1, count, Version=version, JobModifyIndex=version, SubmitTime=int(T + at) * 10**9
        )
        region.advance_clock(spec.SubmitTime)
        region.job("default", "api").set_spec(spec)
        region.set_allocation(
            wire.NomadAllocation(f"a{at}", "api", "main", "n1", CreateTime=spec.SubmitTime, ModifyTime=spec.SubmitTime)
        )
        ingest(source.pk, region.flush_facts() * 2)
    for job, gap in (("burst", 1), ("steady", 100)):
        works = [key(f"{job}/{n}") for n in range(12)]
        ingest(
            source.pk, [f for n, w in enumerate(works) for f in (facts.Work(w, T, job), queue(300 + n * gap, work=w))]
        )
    limit = {"source": "ci", "kind": "active", "per": "source", "max": 2}
    api.post("/api/v1/limits/", limit, content_type="application/json")
    Source.objects.update(kind="nomad", follower="me", last_heard_at=T + 3000)
    assert "has been stale" in history(api, 3100, 3200)["changes"][0]["text"]
    leases.report(source.pk, "me", SourceState.LIVE, "", changed=False)
    Source.objects.update(lease_until=T + DAY)
    *fixed, stale, edit = [change["text"] for change in history(api, -10, DAY)["changes"]]
    assert fixed == [
        "Job api was submitted.",
        "Job api was updated to version 1.",
        "Job api scaled main from 1 to 4 in version 2.",
        "12 runs of burst arrived within 11 s.",
    ]
    assert stale.startswith("ci was stale for")
    assert "added the limit 2 active in all" in edit


def test_a_bad_or_huge_window_is_refused(api, shared, monkeypatch):
    for bad in ({"since": "friday"}, {"since": T + 1, "until": T}, {"source": "typo"}):
        assert api.get("/api/v1/history/", bad).status_code == 400
    assert history(api, 5, 5)["peak_waiting"] == history(api, DAY, 2 * DAY)["peak_waiting"] == 0
    assert api.get("/api/v1/history/").json()["peak_waiting"] == 5
    monkeypatch.setattr(queries, "MOST_ROWS", 1)
    assert "more than 1 allocations" in api.get("/api/v1/history/").text


def test_each_part_of_a_window_is_read_through_an_index(source):
    if connection.vendor != "sqlite":
        pytest.skip("PostgreSQL scans a table this small.")
    plans = [part.explain() for part in waits_in(Selection([source]), Period(T, T + 60), 10)[0].parts]
    assert "ended_at>? AND ended_at<?" in plans[1]
    assert "wait_long" in plans[2]


def test_lists_take_a_window(api, source):
    ingest(source.pk, [queue(10, work=key("early")), queue(20, 0, work=key("early")), queue(30, work=key("open"))])
    ingest(source.pk, [holding("a", 10, 20, 1, key("early")), holding("b", 30, None, 1, key("open"))])
    windows = {
        (0, 10): [],
        (15, 16): ["early"],
        (15, 15): ["early"],
        (20, 30): [],
        (19, 31): ["open", "early"],
        (99, 100): ["open"],
    }
    for route, ((since, until), jobs) in itertools.product(("waits", "allocations"), windows.items()):
        rows = api.get(f"/api/v1/{route}/", {"since": T + since, "until": T + until}).json()["results"]
        assert [row["job"] for row in rows] == jobs, (route, since)


@pytest.mark.parametrize("route", ["waits", "allocations", "failures"])
def test_a_list_names_the_problem_of_a_window_and_does_not_refuse_it(api, source, route):
    ingest(source.pk, [queue(0), holding("a", 0, None, 1, key()), facts.Failure(key(), "x", T + 5, "Exit code 1")])
    address = f"/api/v1/{route}/"
    whole = api.get(address, {"since": ""}).json()
    assert whole["results"]
    assert "problem" not in whole
    unread = api.get(address, {"since": "friday", "until": T + 99}).json()
    assert (unread["results"], "since cannot be read" in unread["problem"]) == (whole["results"], True)
    assert api.get(f"{address}{whole['results'][0]['id']}/", {"until": "friday"}).status_code == 200
    swapped = api.get(address, {"since": T + 9, "until": T + 1}).json()
    assert (swapped["results"], "since is later" in swapped["problem"]) == ([], True)
    assert api.get(address, {"until": "friday", "format": "csv"}).status_code == 400


@pytest.mark.parametrize("noise", [-3e-7, 3e-7])
def test_a_window_takes_a_rows_times_as_they_are_shown(api, source, noise):
    ingest(source.pk, [queue(10), queue(20, 0)])
    WaitRecord.objects.update(since=T + 10 + noise, ended_at=T + 20 + noise)
    for since, until, found in ((0, 10, 0), (10, 10, 1), (10, 20, 1), (20, 20, 0), (20, 30, 0)):
        assert len(api.get("/api/v1/waits/", {"since": T + since, "until": T + until}).json()["results"]) == found
