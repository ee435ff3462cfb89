"""Cases that a lab cannot produce, made by editing recorded payloads to match Nomad's source."""

import json

import msgspec
import pytest

from dashboard.follow.importing import import_stream
from dashboard.sources.nomad import parsing, wire
from dashboard.sources.nomad.placement_failures import PlacementFailure
from dashboard.sources.nomad.replay import Replay
from tests.support.following import rows
from tests.support.recordings import stream_of


def import_edited(name, topic, edit):
    """Imports a recording after calling `edit` on each of its objects of one topic."""
    lines = [json.loads(line) for line in stream_of(name)]
    for event in (event for line in lines for event in line.get("Events", ())):
        if event["Topic"] == topic:
            edit(event["Payload"][topic])
    import_stream("edited", "nomad", Replay(), [json.dumps(line).encode() for line in lines])


@pytest.mark.parametrize(("mode", "reason"), [("none", "capacity"), ("cni/mesh", "constraint")])
def test_the_network_mode_none_fits_every_node(api, mode, reason):
    import_edited("memory_exhausted", "Job", lambda job: job["TaskGroups"][0].update(Networks=[{"Mode": mode}]))
    assert [wait["reason"] for wait in rows(api, "waits", open="true")] == [reason]


def task_events(allocation):
    return [event for state in (allocation.get("TaskStates") or {}).values() for event in state["Events"]]


@pytest.mark.parametrize(
    ("change", "exit_code"),
    [({"ExitCode": 3221226505}, 3221226505), ({"Signal": 2**40, "Details": {"oom_killed": 1}, "StartDelay": -1}, 42)],
)
def test_an_odd_field_does_not_cost_the_failure(api, change, exit_code):
    def edit(allocation):
        for event in task_events(allocation):
            if event["Type"] == "Terminated" and event["ExitCode"] == 42:
                event |= change

    import_edited("gc_failed", "Allocation", edit)
    assert sorted(failure["exit_code"] for failure in rows(api, "failures")) == [9, exit_code, exit_code]


def test_a_row_is_skipped_only_if_a_field_that_it_cannot_do_without_is_odd():
    good = {"ID": "a", "JobID": "j", "TaskGroup": "g", "NodeID": "n"}
    states = {"bad": 7, "x" * 600: {}, "main": {"StartedAt": "never", "Events": [7, {"Type": "Started"}]}}
    changes = [{"TaskStates": states, "Name": None}, {"NodeID": ""}, {"Namespace": 7}, {"CreateTime": -1}]
    listed = [msgspec.Raw(json.dumps(row)) for row in (*(good | change for change in changes), {"Name": 7}, [])]
    kept = {"main": wire.TaskState(Events=[wire.NomadTaskEvent("Started")])}
    assert parsing.parse_each(listed, wire.NomadAllocation) == ([wire.NomadAllocation(**good, TaskStates=kept)], 5)


def test_an_allocation_killed_for_its_max_run_duration_has_failed(api):
    def edit(allocation):
        if allocation["JobID"] == "churn-shards" and allocation["ClientStatus"] == "complete":
            allocation["ClientDescription"] = "allocation exceeded max_run_duration"

    import_edited("churn", "Allocation", edit)
    assert {row["outcome"] for row in rows(api, "allocations", job="churn-shards")} == {"failed"}
    causes = [failure["cause"] for failure in rows(api, "failures", job="churn-shards")]
    assert causes == ["Killed by Nomad: it ran for longer than its max_run_duration."] * 12


@pytest.mark.parametrize("status", ["initializing", "pending"])
def test_a_multiregion_deployment_waits_for_its_turn(api, status):
    import_edited("canary_promotion", "Deployment", lambda deployment: deployment.update(Status=status))
    waits = rows(api, "waits", open="true", reason="rollout")
    assert {(wait["verdict"], "region's turn has not come" in wait["summary"]) for wait in waits} == {("unknown", True)}


@pytest.mark.parametrize(("paused", "verdict"), [("scheduled_pause", "clears"), ("force_pause", "needs_action")])
def test_a_task_that_its_schedule_pauses_is_not_starting(api, paused, verdict):
    def edit(allocation):
        for state in (allocation.get("TaskStates") or {}).values():
            state |= {"Paused": paused, "Events": state["Events"][:1]}

    import_edited("template_blocked", "Allocation", edit)
    assert {(wait["reason"], wait["verdict"]) for wait in rows(api, "waits", open="true")} == {("paused", verdict)}


@pytest.mark.parametrize(
    ("exhausted", "filtered", "reason", "headline"),
    [
        (["network: reserved port collision http=80"], [], "port", "Its static port is taken or reserved"),
        (["network: port collision"], [], "port", "Other allocations collide"),
        (["reserved alloc port collision: port 80 already in use"], [], "port", "Other allocations collide"),
        (["reserved node port collision: error parsing"], [], "nodes_unavailable", "A node's network settings"),
        (["network: invalid node"], [], "nodes_unavailable", "A node's network settings"),
        (["network: no addresses available for front network"], [], "constraint", "No node matches"),
        (["network: dynamic port selection failed"], [], "capacity", "Waiting for worker capacity"),
        (["network: port collision", "memory"], ["missing drivers"], "capacity", "Waiting for worker capacity"),
        ([], ["CSI volume db has exhausted its available writer claims"], "constraint", "No node can mount"),
        ([], ["${meta.note} = port collision"], "constraint", "No node matches"),
    ],
)
def test_nomads_own_message_is_put_under_its_cause(exhausted, filtered, reason, headline):
    metric = wire.AllocationMetric(None, 1, dict.fromkeys(filtered, 1), dict.fromkeys(exhausted, 1))
    found = PlacementFailure(metric, 0).as_explanation()
    assert (found.reason, found.summary[: len(headline)]) == (reason, headline)


@pytest.mark.parametrize(("desired", "verdict"), [("stop", "clears"), ("run", "needs_action")])
def test_a_collision_between_others_clears_only_if_one_is_stopping(api, desired, verdict):
    def edit(allocation):
        if allocation["DesiredStatus"] == "stop":
            allocation["DesiredStatus"] = desired

    import_edited("misleading_causes", "Allocation", edit)
    [wait] = rows(api, "waits", open="true", job="portless")
    assert (wait["verdict"], "port 25572 is held by sysport (2 service copies)" in wait["summary"]) == (verdict, True)
