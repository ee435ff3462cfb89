"""Whose work a pod is, and why copies wait for a node or have no pod."""

import pytest

from dashboard.facts import WorkKey
from dashboard.sources.kubernetes import names
from tests.support.kubernetes import deployment, job, manifest, node, pod
from tests.support.pods import (
    FedCluster,
    bound,
    condition,
    container_status,
    ending,
    event,
    owned,
    running,
    unschedulable,
    waiting,
)

T = 1_800_000_000
OVER_QUOTA = 'pods "b-x" is forbidden: exceeded quota: ci, requested: requests.cpu=1, used: requests.cpu=1, limited: 1'


@pytest.fixture
def cluster():
    return FedCluster(now=T).put(node("n1"))


def said(cluster, job):
    return [(wait.explanation.reason, wait.explanation.verdict, wait.count) for wait in cluster.queues[job]]


def replica_set(name, of, replicas=1, **spec):
    return owned(deployment(name, replicas, **spec) | {"kind": "ReplicaSet"}, "Deployment", of)


def quota(hard, used, name="requests.cpu", **spec):
    return manifest("v1", "ResourceQuota", "ci", spec=spec, status={"hard": {name: hard}, "used": {name: used}})


def holder(**spec):
    return bound("holder", T, running(T), phase="Running", **spec)


def test_work_is_named_after_the_topmost_owner(cluster):
    cluster.put(
        *(owned(deployment("web"), "Shop", "store"), replica_set("web-1", "web")),
        *(owned(bound("a", T), "ReplicaSet", "web-1"), owned(bound("b", T), "EphemeralRunner", "runner-7")),
        *(owned(job("nightly-29"), "CronJob", "nightly"), owned(bound("c", T), "Job", "nightly-29"), bound("d", T)),
    )
    works = [cluster.allocations[name].work[1:] for name in "abcd"]
    assert works == [("store", "shop"), ("runner-7", "ephemeralrunner"), ("nightly-29", "job"), ("d", "pod")]
    assert cluster.works["nightly-29"].parent == "nightly"


def test_a_custom_owners_owner_is_read_from_a_label_and_a_pod_may_own_pods(cluster):
    cluster.put(
        owned(bound("a", T, labels={"actions.github.com/scale-set-name": "linux"}), "EphemeralRunner", "linux-x7"),
        owned(bound("b", T, labels={"tekton.dev/pipelineRun": "release"}), "TaskRun", "release-test"),
        *(owned(bound("c", T), "Pod", "driver"), owned(bound("driver", T), "SparkApplication", "sums")),
    )
    works = [cluster.allocations[name].work[1:] for name in "abc"]
    assert works == [("linux", "autoscalingrunnerset"), ("release", "pipelinerun"), ("sums", "sparkapplication")]


@pytest.mark.parametrize("word", ["deployment.apps", "deployments", "deploy", "Deployment"])
def test_a_name_may_give_its_kind_in_any_way_that_kubectl_takes(word):
    assert names.split(f"{word}/web") == ("deployment", "web")
    assert names.split("service/web") == ("", "service/web")


@pytest.mark.parametrize(
    ("priority", "policy", "verdicts"),
    [(9, "Never", ["clears", "clears"]), (9, "Always", ["clears", "unknown"]), (0, "Never", ["unknown", "clears"])],
)
def test_freed_room_goes_to_the_highest_priority(cluster, priority, policy, verdicts):
    urgent = unschedulable("urgent", T, memory="2Gi", priority=priority, restartPolicy=policy)
    cluster.put(holder(memory="2Gi", restartPolicy="Never"), urgent, unschedulable("web", T, memory="2Gi", priority=0))
    cluster.after(30)
    assert [said(cluster, name)[0][1] for name in ("urgent", "web")] == verdicts


def test_the_largest_holder_is_named_though_small_services_decide_the_verdict(cluster):
    cluster.put(*(bound(name, T, running(T), phase="Running", memory="8Mi") for name in "abc"))
    cluster.put(holder(memory="1Gi", restartPolicy="Never"), unschedulable("web", T, memory="2Gi"))
    assert [other.job for other in cluster.queues["web"][0].explanation.others] == ["holder", "a", "b", ""]


def test_a_pod_waits_a_moment_for_its_owner_to_arrive(cluster):
    orphan = owned(bound("b", T, labels={"pod-template-hash": "7c"}), "ReplicaSet", "old-7c")
    assert not cluster.put(owned(bound("a", T), "ReplicaSet", "web-1"), orphan).allocations
    cluster.put(deployment("web"), replica_set("web-1", "web"))
    assert cluster.allocations["a"].work == WorkKey("default", "web", "deployment")
    assert cluster.after(4).allocations["b"].work == WorkKey("default", "old", "deployment")


@pytest.mark.parametrize(("policy", "verdict"), [("Never", "clears"), ("Always", "needs_action")])
def test_room_is_promised_only_if_its_holders_end(cluster, policy, verdict):
    cluster.put(holder(memory="2Gi", restartPolicy=policy), unschedulable("build", T, restartPolicy="Never"))
    assert said(cluster, "build") == [("capacity", verdict, 1)]
    assert cluster.queues["build"][0].pool == "default"


def test_a_scale_up_clears_a_wait_for_a_while(cluster):
    pending = unschedulable("build", T)
    pending["status"]["nominatedNodeName"] = "n1"
    cluster.put(
        holder(memory="2Gi"), pending, event("build", "TriggeredScaleUp", "pod triggered scale-up: [{ci 1->2}]", T)
    )
    explanation = cluster.queues["build"][0].explanation
    assert (explanation.verdict, "scale-up" in explanation.advice) == ("clears", True)
    assert all(words in repr(explanation.evidence) for words in ("nominated n1", "ci 1->2", "Insufficient memory"))
    assert said(cluster.after(901), "build") == [("capacity", "needs_action", 1)]


@pytest.mark.parametrize(
    ("label", "labels", "pool"),
    [
        ("", {"cloud.google.com/gke-nodepool": "ci"}, "ci"),
        ("team", {"team": "a", "agentpool": "b"}, "a"),
        ("", {}, "default"),
    ],
)
def test_a_pool_comes_from_a_label(label, labels, pool):
    assert FedCluster(pool_label=label).put(node("n1", labels=labels)).sent[0].pool == pool


def test_a_pod_that_no_scheduler_looks_at_waits_after_a_moment(cluster):
    assert not said(cluster.put(pod("build", schedulerName="volcano")), "build")
    assert said(cluster.after(4), "build") == [("scheduler", "unknown", 1)]
    assert "volcano" in cluster.queues["build"][0].explanation.summary


@pytest.mark.parametrize(
    ("held_by", "hard", "verdict"),
    [
        (holder(cpu=1, restartPolicy="Never"), "1", "clears"),
        (holder(cpu=1), "1", "needs_action"),
        (bound("holder", T, waiting("ErrImagePull"), cpu=1, restartPolicy="Never"), "1", "needs_action"),
        (holder(cpu=1, restartPolicy="Never"), "500m", "needs_action"),
    ],
)
def test_a_quota_clears_only_if_what_holds_it_ends(cluster, held_by, hard, verdict):
    cluster.put(held_by, quota(hard, "1"), job("b", 3, cpu=1), event("b", "FailedCreate", OVER_QUOTA, T, "Job"))
    assert said(cluster.after(3), "b") == [("quota", verdict, 3)]
    assert cluster.queues["b"][0].since == T


def test_a_quota_of_another_scope_is_not_blamed(cluster):
    cluster.put(quota("0", "0", "pods", scopes=["BestEffort"]), job("b"))
    assert not said(cluster.after(3), "b")
    assert said(cluster.after(15), "b") == [("scheduler", "unknown", 1)]


def test_a_refusal_says_how_long_it_may_stand_and_how_to_end_it_sooner(cluster):
    refused = event("web", "FailedCreate", 'serviceaccount "ci" not found', T, "StatefulSet")
    [wait] = cluster.put(deployment("web") | {"kind": "StatefulSet"}, refused).after(3).queues["web"]
    assert wait.last_attempt_at == T
    assert "17 min. To have it try now, run: kubectl -n default annotate statefulset web" in wait.explanation.advice


def test_an_old_refusal_is_not_repeated(cluster):
    old = event("b", "FailedCreate", 'serviceaccount "ci" not found', T, "Job")
    assert said(cluster.put(job("b"), old).after(3), "b") == [("rejected", "needs_action", 1)]
    made = owned(bound("b-1", T + 60, restartPolicy="Never"), "Job", "b")
    assert not said(cluster.after(60).put(made), "b")
    assert cluster.allocations["b-1"].wanted_at == T
    assert "rejected" not in repr(said(cluster.after(60).delete(made).after(30), "b"))


def test_a_job_backs_off_and_stops_promising_when_it_keeps_failing(cluster):
    cluster.put(job("b", options={"backoffLimit": 6}))
    for number, (pause, verdict) in enumerate([(10, "clears"), (20, "unknown"), (40, "needs_action")]):
        now = cluster.now
        failed = bound(f"b-{number}", now, container_status(ending(2, now, now)), phase="Failed", restartPolicy="Never")
        cluster.put(owned(bound(f"b-{number}", now, restartPolicy="Never"), "Job", "b"))
        assert said(cluster.put(owned(failed, "Job", "b")).after(3), "b") == [("retry_delay", verdict, 1)]
        assert cluster.queues["b"][0].explanation.due_at == now + pause
        cluster.after(pause)


def test_a_finished_job_waits_for_nothing(cluster):
    done = job("b", 2) | {"status": {"succeeded": 2, "conditions": [condition("Complete", True, T - 5)]}}
    assert not said(cluster.put(done).after(60), "b")
    assert (cluster.works["b"].outcome, cluster.works["b"].time) == ("succeeded", T - 5)


def test_a_stateful_set_is_no_better_off_than_its_first_unready_pod(cluster):
    first = owned(unschedulable("db-0", T, memory="8Gi"), "StatefulSet", "db")
    cluster.put(deployment("db", 3) | {"kind": "StatefulSet"}, first)
    assert said(cluster.after(3), "db") == [("too_large", "needs_action", 1), ("rollout", "needs_action", 2)]


def test_a_change_costs_nothing_for_the_pods_that_it_does_not_touch(cluster):
    pods = [bound(f"web-{number}", T, running(T), phase="Running", cpu="1m", memory="1Mi") for number in range(50)]
    cluster.put(*pods)
    version = cluster.state.tracker.table.version
    assert not cluster.put(*pods, node("n1"), event("web-1", "Pulled", "Pulled.", T)).after(1).sent
    assert cluster.state.tracker.table.version == version


def test_a_paused_rollout_holds_the_copies_that_it_has_not_replaced(cluster):
    paused = deployment("web", 2) | {"status": {"replicas": 2, "updatedReplicas": 0}}
    paused["spec"]["paused"] = True
    old = [owned(bound(name, T, running(T), phase="Running"), "ReplicaSet", "web-1") for name in "ab"]
    assert said(cluster.put(paused, replica_set("web-1", "web", 2), *old), "web") == [("paused", "needs_action", 2)]
