"""What whywait says of a pod after its binding, from statuses and events as the kubelet writes them."""

import pytest

from dashboard import facts
from tests.support.kubernetes import container, job, node, timestamp
from tests.support.pods import (
    FedCluster,
    bound,
    condition,
    container_status,
    crash_looping,
    deleted,
    ending,
    event,
    owned,
    running,
    waiting,
)

T = 1_800_000_000
CREATING = waiting("ContainerCreating")
NO_IMAGE = 'Failed to pull image "runner:1": rpc error: code = NotFound desc = docker.io/library/runner:1: not found'
LIVENESS = "Container main failed liveness probe, will be restarted"
NO_SECRET = 'MountVolume.SetUp failed for volume "keys" : secret "deploy-key" not found'


@pytest.fixture
def cluster():
    return FedCluster(now=T).put(node("n1"))


def said(cluster, name="web"):
    found = cluster.allocations[name].waiting
    return found and (found.reason, found.verdict)


def test_a_pod_starts_runs_and_ends_at_its_own_times(cluster):
    cluster.after(9).put(bound("web", T, CREATING, restartPolicy="Never"))
    assert said(cluster) == ("starting", "clears")
    cluster.put(bound("web", T, running(T + 4), phase="Running", restartPolicy="Never"))
    assert (said(cluster), cluster.allocations["web"].time) == (None, T + 4)
    cluster.put(bound("web", T, container_status(ending(0, T + 4, T + 8)), phase="Succeeded", restartPolicy="Never"))
    fact = cluster.allocations["web"]
    assert (fact.wanted_at, fact.placed_at, fact.started_at, fact.ended_at) == (T - 5, T, T + 4, T + 8)
    assert (fact.outcome, fact.claim.kind, fact.claim.room.millicores, fact.claim.room.cpu) == (
        "succeeded",
        "batch",
        100,
        0,
    )
    assert not cluster.failures
    assert not cluster.state.tracker.table.allocation_rows


@pytest.mark.parametrize(
    ("status", "events", "expected", "words"),
    [
        (CREATING, [("Pulling", 'Pulling image "runner:1"')], ("starting", "clears"), 'pulling image "runner:1"'),
        (waiting("ErrImagePull", NO_IMAGE), [], ("image", "needs_action"), "not found"),
        (
            waiting("ImagePullBackOff", 'Back-off pulling image "runner:1"'),
            [("Failed", NO_IMAGE), ("Failed", "Error: ErrImagePull")],
            ("image", "needs_action"),
            "not found",
        ),
        (waiting("ErrImagePull", "pull QPS exceeded"), [], ("image", "unknown"), "QPS"),
        (waiting("InvalidImageName", "invalid reference format"), [], ("image", "needs_action"), "runner:1"),
        (waiting("CreateContainerConfigError", 'configmap "env" not found'), [], ("config", "needs_action"), '"env"'),
        (
            CREATING,
            [("FailedMount", NO_SECRET), ("FailedMount", "Unable to attach or mount volumes: timed out")],
            ("config", "needs_action"),
            "deploy-key",
        ),
        (CREATING, [("FailedMount", NO_SECRET), ("Pulling", 'Pulling image "a"')], ("starting", "clears"), "pulling"),
        (CREATING, [("FailedMount", "Unable to attach or mount volumes: x")], ("starting", "unknown"), "volumes: x"),
        (crash_looping(T, 1, "10s"), [("Killing", LIVENESS)], ("retry_delay", "clears"), "failed liveness probe"),
        (CREATING, [("FailedAttachVolume", "Multi-Attach error")], ("starting", "unknown"), "Multi-Attach"),
        (CREATING, [("FailedCreatePodSandBox", "no IP addresses")], ("starting", "unknown"), "no IP addresses"),
        (crash_looping(T, 1, "10s"), [], ("retry_delay", "clears"), "08:00:10"),
        (crash_looping(T, 2, "20s"), [], ("retry_delay", "unknown"), "3 times in a row"),
        (crash_looping(T, 7, "5m0s", 137, "OOMKilled"), [], ("retry_delay", "needs_action"), "Out of memory"),
        (crash_looping(T, 5, "2m40s", 0), [], ("retry_delay", "needs_action"), "meant to keep running"),
    ],
)
def test_a_bound_pod_that_does_not_run_is_explained(cluster, status, events, expected, words):
    cluster.put(
        bound("web", T, status), *(event("web", *each, T + n, container="main") for n, each in enumerate(events))
    )
    assert said(cluster) == expected
    assert words in cluster.allocations["web"].waiting.summary


def test_restarts_that_were_got_over_long_ago_do_not_count(cluster):
    cluster.put(bound("web", T - 90 * 86400, crash_looping(T, 40, "10s"), phase="Running"))
    assert said(cluster) == ("retry_delay", "clears")
    assert cluster.allocations["web"].started_at == T - 90 * 86400


def test_an_init_container_is_named_until_it_is_overdue_or_keeps_failing(cluster):
    spec = {"initContainers": [container("migrate")]}
    cluster.put(bound("web", T, waiting("PodInitializing"), init=[running(T, name="migrate")], **spec))
    assert "init container migrate" in cluster.allocations["web"].waiting.summary
    assert said(cluster.after(599)) == ("starting", "clears")
    assert said(cluster.after(2)) == ("starting", "unknown")
    again = running(T + 600, name="migrate", restarts=4, last=ending(1, T + 500, T + 501))
    assert said(cluster.put(bound("web", T, waiting("PodInitializing"), init=[again], **spec)))[1] == "needs_action"


def test_a_kubelet_that_never_reports_is_no_reason_to_keep_waiting(cluster):
    assert said(cluster.put(bound("web", T))) == ("starting", "clears")
    assert said(cluster.after(301)) == ("starting", "unknown")


def test_pods_wait_while_their_node_is_unready_or_gone(cluster):
    cluster.after(10).put(bound("web", T, running(T), phase="Running"))
    assert said(cluster.put(node("n1", ready="Unknown"))) == ("node_unreachable", "unknown")
    assert said(cluster.put(node("n1"))) is None
    assert said(cluster.delete(node("n1"))) == ("node_unreachable", "unknown")
    assert said(cluster.put(node("n1"))) is None
    assert list(cluster.state.tracker.table.allocation_rows) == ["uid-web"]


def test_a_service_that_stays_unready_is_unhealthy(cluster):
    pod = bound("web", T, running(T, ready=False), phase="Running", conditions=[condition("Ready", False, T)])
    cluster.put(owned(pod, "Rollout", "shop"), event("web", "Unhealthy", "Readiness probe failed: hunter2", T))
    assert said(cluster) is None
    assert said(cluster.after(121)) == ("unhealthy", "unknown")
    assert "hunter2" not in repr(cluster.sent)


def test_each_crash_restates_the_failure_and_asks_for_the_previous_log(cluster):
    cluster.put(bound("web", T - 20, crash_looping(T - 10, 1, "10s", 3), phase="Running"))
    cluster.put(bound("web", T - 20, running(T, restarts=2, last=ending(3, T - 11, T - 10)), phase="Running"))
    assert [request.previous for request in cluster.log_requests] == [True]
    cluster.after(2).put(bound("web", T - 20, crash_looping(T + 1, 2, "20s", 137, "OOMKilled"), phase="Running"))
    failure = cluster.failures["web"]
    assert (failure.exit_code, failure.out_of_memory, failure.time, len(cluster.log_requests)) == (137, True, T + 1, 2)


def killed(**more):
    return bound(
        "web", T - 60, container_status(ending(137, T - 50, T, message="its own output")), phase="Failed", **more
    )


def disrupted(reason, **more):
    return deleted(killed(conditions=[condition("DisruptionTarget", True, T - 9, reason=reason)], **more), T - 9)


@pytest.mark.parametrize(
    ("pod", "outcome", "cause"),
    [
        (killed(restartPolicy="Never"), "failed", "Exited with code 137."),
        (deleted(killed(restartPolicy="Never"), T - 9), "cancelled", None),
        (deleted(killed(restartPolicy="Never"), T + 5, 0), "failed", "Exited with code 137."),
        (killed(status={"reason": "Evicted", "message": "Low on memory. "}), "failed", "Evicted: Low on memory."),
        (killed(status={"reason": "DeadlineExceeded"}), "failed", "It passed its deadline."),
        (disrupted("PreemptionByScheduler", restartPolicy="Never"), "failed", "Preempted."),
        (disrupted("EvictionByEvictionAPI"), "cancelled", None),
        (disrupted("DeletionByTaintManager"), "lost", "Lost with its node."),
    ],
)
def test_how_a_pod_ended(cluster, pod, outcome, cause):
    cluster.delete(pod)
    assert cluster.allocations["web"].outcome == outcome
    assert [failure.cause for failure in cluster.failures.values()] == ([cause] if cause else [])
    assert "its own output" not in repr(cluster.sent)


def test_a_job_that_passes_its_deadline_fails_though_its_pod_is_only_deleted(cluster):
    pod = owned(bound("build-1", T, running(T), phase="Running", restartPolicy="Never"), "Job", "build")
    cluster.put(job("build"), pod)
    late = condition("FailureTarget", True, T, reason="DeadlineExceeded", message="Job was active too long")
    cluster.put(deleted(pod, T), job("build") | {"status": {"conditions": [late]}})
    assert (cluster.failures["build"].node, cluster.works["build"].outcome) == ("n1", "failed")
    assert [request.pod for request in cluster.log_requests] == ["build-1"]


def test_a_pod_that_will_not_stop_ceases_to_count_as_leaving(cluster):
    cluster.put(deleted(bound("web", T, running(T), phase="Running"), T))
    holders = cluster.state.tracker.table.get("n1").allocations
    assert holders["uid-web"].stopping
    cluster.after(91)
    assert not holders["uid-web"].stopping


def test_a_pod_that_a_new_list_lacks_is_gone(cluster):
    cluster.put(bound("web", T, running(T), phase="Running", status={"startTime": timestamp(T)}))
    cluster.state.keep_only("pods", set())
    assert cluster.after(5).allocations["web"].outcome == "gone"
    assert cluster.sent[-1] == facts.Census(T + 5, frozenset({"n1"}), frozenset(), frozenset())
    assert not any((cluster.state.pods, cluster.state.works, cluster.state.uids))
