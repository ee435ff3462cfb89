"""Keeping many diagnoses current while nodes and allocations change."""

import random
import threading

from dashboard.explain.diagnose import diagnose
from dashboard.explain.fit import PlacedAllocation
from dashboard.explain.tracking import BLAME_SCHEDULER_AFTER, REWORDINGS
from dashboard.facts import Claim, Need, Node, Room, Shape, WorkKey
from dashboard.follow.importing import import_stream
from dashboard.sources.nomad import follow, replay
from dashboard.sources.nomad.cluster import Cluster
from dashboard.sources.nomad.intake import Intake
from tests.support.following import add_source, following, rows, state_of
from tests.support.nodes import change, random_need
from tests.support.programs import eventually
from tests.support.recordings import Recorded, stream_of


def holding(memory):
    return PlacedAllocation(WorkKey("default", "holder", "g"), Claim(Room(memory=memory), kind="batch"))


def full_node(state="ready"):
    return Node("n", "n", 0, state=state, shape=Shape(room=Room(memory=10_000)))


def waiting_on_a_full_node(needs):
    cluster = Cluster()
    cluster.set_node(full_node())
    cluster.add("n", "a", holding(10_000))
    for number in range(needs):
        cluster.subscribe(Need(room=Room(memory=1000 + number)), number, 0)
    cluster.unsent.clear()
    return cluster


def test_after_any_change_every_reason_is_that_of_a_fresh_diagnosis(monkeypatch):
    monkeypatch.setattr("dashboard.explain.tracking.BLAME_SCHEDULER_AFTER", 0)
    monkeypatch.setattr(Cluster, "doubt_of", lambda *_: None)
    rng, cluster = random.Random(3), Cluster()
    cluster.rewordings = 0
    for _ in range(50):
        change(rng, cluster.table, 4)
    plain = [Need(room=Room(rng.randrange(3000), rng.randrange(2000)), service_copies=n % 3) for n in range(10)]
    needs = [*plain, *(random_need(rng) for _ in range(10)), Need(node="key-1", room=Room(memory=500))]
    for need in needs:
        cluster.subscribe(need, need, 0)
    for now in range(1, 120):
        for _ in range(rng.randrange(4)):
            change(rng, cluster.table, 4)
        before = {need: cluster.needs[need].diagnosis.explanation.reason for need in needs}
        told = set(cluster.review(now))
        for need in needs[:-1]:
            kept, fresh = cluster.needs[need].diagnosis.explanation, diagnose(need, cluster.table, now).explanation
            assert (kept.reason, kept.verdict) == (fresh.reason, fresh.verdict)
            assert need in told or kept.reason == before[need]


def test_figures_are_refreshed_in_turn_and_reasons_all_at_once():
    cluster = waiting_on_a_full_node(REWORDINGS * 2)
    cluster.add("n", "a", holding(9_900))
    for now in (1, 2):
        assert cluster.next_review == now
        assert list(cluster.review(now)) == []
        assert len({diagnosis.key for diagnosis in cluster.unsent}) == REWORDINGS * now
    assert all("has 100 MB free" in diagnosis.explanation.summary for diagnosis in cluster.unsent)
    assert cluster.next_review == float("inf")
    cluster.set_node(full_node("down"))
    assert len(list(cluster.review(3))) == REWORDINGS * 2
    assert {waiting.diagnosis.explanation.reason for waiting in cluster.needs.values()} == {"nodes_unavailable"}


def test_the_scheduler_is_not_blamed_for_room_on_a_node_where_it_keeps_placing_work():
    cluster = waiting_on_a_full_node(1)
    [waiting] = cluster.needs.values()
    cluster.remove("n", "a")
    for now in range(1, 20):
        cluster.add("n", str(now), holding(1))
        assert list(cluster.review(now)) == []
    assert list(cluster.review(19 + BLAME_SCHEDULER_AFTER)) == [0]
    assert waiting.diagnosis.explanation.reason == "scheduler"


def test_a_follower_that_falls_behind_says_so_until_it_has_caught_up(transactional_db, api, monkeypatch):
    unhindered, process = threading.Event(), Intake.process
    monkeypatch.setattr(Intake, "process", lambda *arguments: unhindered.wait(60) and process(*arguments))
    monkeypatch.setattr(follow, "MAX_LAG", 1)
    monkeypatch.setattr(follow, "TICK", 0.1)
    unhindered.set()
    with Recorded("no_nodes") as nomad:
        add_source("nomad", nomad.url)
        with following():
            eventually(lambda: state_of(api, "nomad")["state"] == "live")
            unhindered.clear()
            eventually(lambda: state_of(api, "nomad")["detail"] == follow.BEHIND)
            assert state_of(api, "nomad")["state"] == "stale"
            unhindered.set()
            eventually(lambda: state_of(api, "nomad")["state"] == "live")
        assert nomad.requests.count("event/stream") == 1


def test_an_import_that_has_to_skip_reviews_ends_with_the_right_reasons_and_says_so(api, monkeypatch):
    monkeypatch.setattr(replay, "FREE_EFFORT", -1000)
    import_stream("late", "nomad", replay.Replay(), stream_of("memory_exhausted"))
    assert [wait["reason"] for wait in rows(api, "waits", open="true")] == ["capacity"]
    assert "may be dated up to" in state_of(api, "late")["detail"]
