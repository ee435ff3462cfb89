"""What a developer reads."""

import json

import pytest

from dashboard.common.viewer import READER
from dashboard.ledger.models import AllocationRecord, WorkRecord
from dashboard.ledger.search import find_work
from tests.sources.concourse.following import expected
from tests.support.concourse import route
from tests.support.programs import eventually


def obstacles(why):
    return {node["name"]: " ".join(node["obstacles"]) for node in why["nodes"]}


def evidence(why):
    return " ".join(item["text"] for item in why["evidence"])


def test_a_waiting_step_shows_each_worker_and_what_fills_it(replay, follow):
    following = follow(replay("capacity", 1))
    why = following.why("shop/docs")
    assert why["summary"] == (
        "Waiting for worker capacity: task build-docs needs a worker, and the 2 workers that match "
        "(worker-1 and worker-2) are full."
    )
    assert why["nodes_inferred"]
    assert "tagged worker never takes" in obstacles(why)["gpu-1"]
    assert "limit of tasks" in obstacles(why)["worker-1"]
    assert sorted(holder["node"] for holder in why["holders"]) == ["worker-1", "worker-2"]
    assert [holder["labels"] for holder in why["holders"] if holder["job"] == "shop/unit"] == [["run-unit"]]
    assert {node["pool"] for node in following.rows("nodes")} == {"linux", "linux+gpu"}
    following.polls(5)
    assert "active_tasks" not in evidence(following.why("shop/docs"))


def test_an_idle_shared_worker_yields_to_the_teams_own(replay, follow):
    why = follow(replay("team_workers")).why("ledger/audit")
    assert "uses only its own workers" in obstacles(why)["shared-1"]
    assert why["pool"] == "payments:linux"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"platform": "darwin"}, "platform is not linux"),
        ({"team": "other"}, "team other than main"),
        ({"state": "landing"}, "It is landing"),
        ({"version": "3.0"}, "version"),
    ],
)
def test_an_idle_worker_says_why_it_cannot(change, words, replay, follow):
    server = replay("capacity", 1)
    workers = server.body("/api/v1/workers")
    server.answer(
        "/api/v1/workers", [*workers, workers[0] | {"name": "idle", "tags": None, "active_tasks": 0} | change]
    )
    why = follow(server).why("shop/docs")
    assert words in obstacles(why)["idle"]
    assert "idle" not in why["summary"]


def with_task_files(server, active_tasks):
    """On 8.x nothing shows the platform of a task whose configuration is in a file."""
    path = "/api/v1/teams/main/pipelines/shop/config"
    config = server.body(path)
    for job in config["config"]["jobs"]:
        job["plan"] = [{**step, "config": None, "file": "ci/task.yml"} for step in job["plan"]]
    server.answer(path, config)
    workers = server.body("/api/v1/workers")
    windows = workers[0] | {"name": "win-1", "platform": "windows", "tags": None, "active_tasks": active_tasks}
    server.answer("/api/v1/workers", [*workers, windows])
    return server


def test_an_idle_worker_is_not_called_full_when_the_platform_is_unknown(replay, follow):
    why = follow(with_task_files(replay("capacity", 1), active_tasks=0)).why("shop/docs")
    assert "the 2 workers that match (worker-1 and worker-2) are full" in why["summary"]
    assert "probably asks for another platform" in obstacles(why)["win-1"]


def test_busy_workers_of_several_platforms_only_may_match(replay, follow):
    why = follow(with_task_files(replay("capacity", 1), active_tasks=1)).why("shop/docs")
    assert "cannot tell which of win-1, worker-1 and worker-2 match" in why["summary"]
    assert obstacles(why)["win-1"].startswith("If it matches")


@pytest.mark.parametrize(
    ("name", "words", "verdict"),
    [("leaked_slot", "has leaked, or belongs", "needs_action"), ("other_teams", "only an admin can tell", "clears")],
)
def test_a_count_that_stays_above_the_tasks_seen_is_flagged(name, words, verdict, replay, follow):
    following = follow(replay(name))
    eventually(lambda: "active_tasks" in evidence(following.why("shop/unit")))
    assert words in evidence(following.why("shop/unit"))
    assert following.why("shop/unit")["verdict"] == verdict


def test_a_step_on_a_worker_that_vanishes_is_unreachable(replay, follow):
    server = replay("worker_lost")
    following = follow(server)
    following.becomes("live")
    workers = server.body("/api/v1/workers")
    server.answer("/api/v1/workers", [worker for worker in workers if worker["name"] != "gpu-1"])
    assert "no longer lists" in following.why("shop/train", reason="node_unreachable")["summary"]
    server.answer("/api/v1/workers", workers)
    following.shows(expected("worker_lost")[0])


def test_inputs_tell_a_failing_check_from_a_running_and_an_empty_one(replay, follow):
    following = follow(replay("inputs"))
    failing = following.why("shop/vendor")
    assert "deps (resource private-repo) has no version, and its check fails" in failing["summary"]
    assert "The latest check of private-repo failed." in evidence(failing)
    assert "permission denied" not in repr(following.sent)
    assert failing["verdict"] == "needs_action"
    assert failing["at_least"]
    assert "check has been running since" in following.why("shop/mirror")["summary"]
    assert "its check found none" in following.why("shop/report")["summary"]


def test_a_check_that_errored_gives_concourses_message_and_none_of_its_log(replay, follow):
    server, path = replay("inputs"), "/api/v1/teams/main/pipelines/shop/resources"
    resources = server.body(path)
    [check] = [resource["build"] for resource in resources if resource["name"] == "private-repo"]
    check["status"] = "errored"
    server.answer(path, resources)
    said = [("log", {"payload": "FAKE-log"}), ("error", {"message": "undefined vars: key\n\nstderr:\nFAKE-log"})]
    events = [{"event": kind, "event_id": str(number), "data": data} for number, (kind, data) in enumerate(said)]
    server.answer(f"/api/v1/builds/{check['id']}/events", "".join(f"data: {json.dumps(e)}\n\n" for e in events))

    following = follow(server)
    assert "The latest check of private-repo errored: undefined vars: key." in evidence(following.why("shop/vendor"))
    assert "FAKE-" not in repr(following.sent)


def test_a_serial_group_names_its_holder(replay, follow):
    why = follow(replay("in_flight")).why("shop/deploy")
    assert "serial group staging" in why["summary"]
    assert [(h["job"], h["name"], h["node"]) for h in why["holders"]] == [("shop/migrate", "1", "worker-1")]


def test_failures_keep_their_cause_and_log(replay, follow):
    following = follow(replay("failures"))
    following.shows(expected("failures")[0])
    unit = following.failure("shop/unit")
    assert unit["cause"] == "Task run-unit exited with status 3."
    assert "expected 4, got 5" in str(unit["logs"])
    assert [event["type"] for event in unit["events"]][-2:] == ["start-task", "finish-task"]
    assert "may use has tag gpu." in following.failure("shop/train")["cause"]
    assert "may use has platform windows." in following.failure("shop/windows")["cause"]
    assert "timeout exceeded" in following.failure("shop/slow")["cause"]


def test_a_failure_names_the_stalled_worker_that_could_have_taken_it(replay, follow):
    assert "gpu-1 is stalled" in follow(replay("worker_lost", 1)).failure("shop/score")["cause"]


def test_a_failure_reaped_before_it_was_read_says_so(replay, follow):
    assert "reaped" in follow(replay("failures", 1)).failure("shop/unit")["cause"]


def test_a_build_followed_from_its_start_has_its_timeline(replay, follow):
    server, moments = replay("capacity"), expected("capacity")
    following = follow(server)
    following.becomes("live")
    server.moment = 4
    eventually(lambda: AllocationRecord.objects.filter(work__job="shop/docs", outcome="succeeded").exists())
    following.shows(moments[4])
    step = AllocationRecord.objects.get(work__job="shop/docs")
    wait = WorkRecord.objects.get(job="shop/docs").waits.get(reason="capacity")
    assert (wait.since, wait.ended_at) == (step.wanted_at, step.placed_at)
    assert step.placed_at > step.wanted_at


def test_a_pipeline_that_is_made_again_uses_its_build_names_again(replay, follow):
    server, moments = replay("capacity", 4), expected("capacity")
    following = follow(server)
    following.becomes("live")
    builds = server.body("/api/v1/builds", 1)
    for build in builds:
        for leaf in ("plan", "events"):
            reply = server.moments[1]["replies"][route(f"/api/v1/builds/{build['id']}/{leaf}")]
            server.answer(f"/api/v1/builds/{build['id'] + 500}/{leaf}", **reply)
    server.answer("/api/v1/builds", [build | {"id": build["id"] + 500, "pipeline_id": 9} for build in builds])
    following.shows(moments[1])
    work = WorkRecord.objects.get(job="shop/docs")
    assert (work.ended_at, int(work.reference) > 500) == (None, True)


def test_a_pasted_url_finds_its_build_which_links_back(replay, follow):
    server = replay("identity", 1)
    follow(server).becomes("live")
    instance = "/teams/main/pipelines/preview/jobs/unit/builds/1?vars.branch=%22feature%2Fcart%22&vars.pr=12"
    assert find_work(READER, server.url + instance).get().job == 'preview/branch:"feature/cart",pr:12/unit'
    rerun = f"{server.url}/teams/main/pipelines/shop/jobs/unit/builds/1.1"
    assert find_work(READER, rerun + "#L6b2e:1").get().link == rerun
    for work in WorkRecord.objects.all():
        assert find_work(READER, work.link).get() == work
        assert find_work(READER, f"{server.url}/builds/{work.reference}").get() == work


def test_the_product_follows_the_concourse_of_its_environment(replay, product):
    server = replay("capacity", 1)
    product.start(CONCOURSE_URL=server.url, CONCOURSE_USERNAME="whywait", CONCOURSE_PASSWORD="whywait")
    eventually(lambda: product.state("concourse") == "live")
    assert sorted(wait["job"] for wait in product.rows("waits", open="true")) == ["shop/docs", "shop/e2e"]
    said = product.run("why", "shop/docs", WHYWAIT_TOKEN=product.token("read")).stdout
    assert "shop/unit 1 (run-unit on worker-" in said
    assert "Which nodes match is inferred." in said
    server.moment = 3
    eventually(lambda: not product.rows("waits", open="true"))
    assert product.stop() == 0
    assert "Traceback" not in product.log.read_text()
