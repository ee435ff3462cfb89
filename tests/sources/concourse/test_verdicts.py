"""These tests edit recordings so that what a build waits on is itself stuck."""

import json
import re
import time

import pytest

from tests.support.programs import eventually

BUILDS, WORKERS, SHOP = "/api/v1/builds", "/api/v1/workers", "/api/v1/teams/main/pipelines/shop"


def edit_builds(server, changes):
    server.answer(BUILDS, [build | changes.get(build["id"], {}) for build in server.body(BUILDS)])


def ids_of(server, job):
    return sorted(build["id"] for build in server.body(BUILDS) if build.get("job_name") == job)


def edit_events(server, pk, edit):
    path = f"{BUILDS}/{pk}/events"
    reply = server.recorded(path)
    server.answer(path, **reply | {"body": edit(reply["body"])})


def backdate(server, pk, seconds):
    edit_events(server, pk, lambda body: re.sub(r'"time":(\d+)', lambda m: f'"time":{int(m[1]) - seconds}', body))


def add_stalled_worker(server, name):
    workers = server.body(WORKERS)
    server.answer(WORKERS, [*workers, workers[0] | {"name": name, "state": "stalled", "active_tasks": 0}])


def with_verdict(following, job, verdict, **filters):
    eventually(lambda: following.why(job, **filters)["verdict"] == verdict, 10)
    return following.why(job, **filters)


def test_a_rerun_and_a_build_at_the_limit_with_nothing_running_need_an_abort(replay, follow):
    server = replay("in_flight")
    ended = {"status": "succeeded", "end_time": int(time.time()) - 20}
    edit_builds(server, {1: ended, 6: {"name": "1.1", "rerun_of": {"id": 1, "name": "1"}}})
    following = follow(server)
    following.becomes("live")
    waits = {(wait["job"], wait["name"]): wait for wait in following.rows("waits", open="true")}
    for name in "1.1", "2":
        wait = waits["shop/release", name]
        assert (wait["reason"], wait["verdict"]) == ("max_in_flight", "needs_action")
        assert "though none is running" in wait["summary"]
        assert "`fly abort-build --build=6`" in wait["advice"]
    assert waits["shop/deploy", "1"]["verdict"] == waits["shop/load", "3"]["verdict"] == "clears"


def test_a_check_on_a_stalled_worker_needs_the_worker_pruned_and_is_read_once(replay, follow):
    server = replay("hidden_check")
    add_stalled_worker(server, "worker-old")
    edit_events(server, 8, lambda body: body.replace("worker-1", "worker-old"))
    server.answer(BUILDS, [server.body(BUILDS)[0] | {"id": 9, "name": "3"}, *server.body(BUILDS)])
    server.answer(f"{BUILDS}/9/preparation", server.body(f"{BUILDS}/7/preparation"))
    following = follow(server)
    following.polls(6)
    waits = following.rows("waits", open="true")
    assert [wait["verdict"] for wait in waits] == ["needs_action"] * 2
    assert "on worker-old, which is stalled" in waits[0]["summary"]
    assert "`fly prune-worker --worker=worker-old`" in waits[0]["advice"]
    assert server.requests.count(f"{BUILDS}/8/events") == 1


def test_an_ordinary_check_is_not_read(replay, follow):
    server = replay("hidden_check")
    assert follow(server).why("shop/unit")["verdict"] == "clears"
    assert f"{BUILDS}/8/events" not in server.requests


def test_a_build_behind_one_on_a_stalled_worker_clears_again_when_it_is_back(replay, follow):
    server = replay("in_flight")
    workers = server.body(WORKERS)
    server.answer(WORKERS, [worker | {"state": "stalled"} for worker in workers])
    following = follow(server)
    why = following.why("shop/deploy")
    assert why["summary"].endswith("The task migrate of shop/migrate #1 is on worker-1, which is stalled.")
    assert (why["verdict"], "`fly abort-build --build=2`" in why["advice"]) == ("unknown", True)
    server.answer(WORKERS, workers)
    assert "stalled" not in with_verdict(following, "shop/deploy", "clears")["summary"]


def test_a_holder_that_has_far_outlasted_its_job_does_not_clear_and_one_good_holder_is_enough(replay, follow):
    server = replay("in_flight")
    builds = server.body(BUILDS)
    past = {"status": "succeeded", "start_time": 1000, "end_time": 1060, "name": "0"}
    server.answer(
        BUILDS, builds + [build | past | {"id": build["id"] + 20} for build in builds if build["id"] in (2, 3)]
    )
    for pk in 2, 3:
        backdate(server, pk, 3600)
        server.answer(f"{BUILDS}/{pk + 20}/events", "event: end\ndata\n\n")
    following = follow(server)
    why = following.why("shop/deploy")
    assert (why["verdict"], "recent builds took at most 1 min" in why["summary"]) == ("unknown", True)
    assert following.why("shop/load")["verdict"] == "clears"


@pytest.mark.parametrize("team", ["main", "secret"])
def test_a_step_that_waits_for_workers_whose_tasks_hang_does_not_clear(team, replay, follow):
    server = replay("capacity", 1)
    waiting = ids_of(server, "docs") + ids_of(server, "e2e")
    holders = [
        build["id"] for build in server.body(BUILDS) if build["status"] == "started" and build["id"] not in waiting
    ]
    for pk in holders:
        backdate(server, pk, 86400)
    edit_builds(server, {pk: {"team_name": team} for pk in holders})
    why = follow(server).why("shop/docs")
    assert (why["reason"], why["verdict"]) == ("capacity", "unknown")
    assert ("has been running since" in why["summary"], "abort-build" in why["advice"]) == (team == "main",) * 2


def test_a_build_behind_one_that_waits_for_a_leaked_slot_needs_action(replay, follow):
    server = replay("leaked_slot")
    [holder] = [build for build in server.body(BUILDS) if build["status"] == "started"]
    server.answer(
        BUILDS, [holder | {"id": 90, "name": "9", "status": "pending", "start_time": 0}, *server.body(BUILDS)]
    )
    server.answer(f"{BUILDS}/90/preparation", {"max_running_builds": "blocking"})
    why = with_verdict(follow(server), "shop/unit", "needs_action", reason="max_in_flight")
    assert "leaked active_tasks" in why["advice"]


def test_a_long_wait_for_tasks_that_cannot_be_seen_is_not_promised_to_clear(replay, follow):
    server = replay("other_teams")
    backdate(server, ids_of(server, "unit")[-1], 3600)
    assert "leaked slot" in with_verdict(follow(server), "shop/unit", "unknown")["advice"]


def test_containers_that_no_running_build_holds_are_not_promised_to_go(replay, follow):
    server = replay("capacity", 1)
    server.answer(BUILDS, [build for build in server.body(BUILDS) if build.get("job_name") == "docs"])
    server.answer(WORKERS, [worker | {"active_tasks": 0} for worker in server.body(WORKERS)])
    why = follow(server).why("shop/docs")
    assert (why["verdict"], "`fly containers`" in why["advice"]) == ("unknown", True)


def test_a_volume_from_a_stalled_worker_does_not_arrive(replay, follow):
    server = replay("starting", 1)
    following = follow(server)
    assert following.why("shop/train")["verdict"] == "clears"
    server.answer(WORKERS, [w | {"state": "stalled"} if w["name"] == "worker-1" else w for w in server.body(WORKERS)])
    assert "from worker-1, which is stalled" in with_verdict(following, "shop/train", "unknown")["summary"]


def test_a_step_that_has_been_starting_for_an_hour_may_hang(replay, follow):
    server = replay("starting")
    backdate(server, 2, 3600)
    why = follow(server).why("shop/pack")
    assert (why["reason"], why["verdict"]) == ("starting", "unknown")


def test_a_get_is_no_better_off_than_the_get_whose_lock_it_waits_for(replay, follow):
    server = replay("starting")
    [holder] = [build for build in server.body(BUILDS) if build["id"] == 1]
    origin = re.search(r'"origin":\{"id":"(\w+)"', server.recorded(f"{BUILDS}/1/events")["body"])[1]
    data = {"origin": {"id": origin}, "time": int(time.time()), "payload": "waiting to acquire resource lock"}
    server.answer(BUILDS, [holder | {"id": 90, "name": "2"}, *server.body(BUILDS)])
    server.answer(f"{BUILDS}/90/plan", server.body(f"{BUILDS}/1/plan"))
    server.answer(f"{BUILDS}/90/events", f"data: {json.dumps({'event': 'log', 'event_id': '0', 'data': data})}\n\n")
    following = follow(server)
    assert following.why("shop/train", reason="inputs")["verdict"] == "clears"
    server.answer(WORKERS, [worker | {"state": "stalled"} for worker in server.body(WORKERS)])
    why = with_verdict(following, "shop/train", "unknown", reason="inputs")
    assert "get big-repo of shop/train #1 is on" in why["summary"]


def test_a_build_older_than_a_later_one_is_not_taken_for_new(replay, follow):
    server = replay("in_flight")
    edit_builds(server, {2: {"status": "pending", "start_time": 0}})
    assert follow(server).why("shop/migrate")["verdict"] == "unknown"


def test_an_archived_pipeline_is_not_to_be_unpaused(replay, follow):
    server = replay("in_flight")
    server.answer(f"{BUILDS}/7/preparation", {"paused_pipeline": "blocking"})
    server.answer(SHOP, server.body(SHOP) | {"archived": True, "paused": True})
    following = follow(server)
    why = following.why("shop/deploy")
    assert (why["summary"], "set-pipeline" in why["advice"]) == ("Paused: pipeline shop is archived.", True)
    following.polls(5)
    assert server.requests.count(SHOP) == 1
