"""Waits that the real controllers and the real scheduler make, and what `whywait wait` is told of them."""

import time

from dashboard.sources.base import Locator, Settings
from dashboard.sources.kubernetes.submissions import submissions
from dashboard.sources.kubernetes.workloads import FIRST_BACK_OFF
from tests.support.kubernetes import SHARES_THE_LAB, deployment, job, manifest, node, pod
from tests.support.pods import FedCluster, crash_looping, event, owned, waiting
from tests.support.programs import eventually

pytestmark = SHARES_THE_LAB


def limited(lab, hard):
    """Makes a namespace with a quota, and returns both once the quota is in force."""
    namespace = lab.namespace()
    quota = lab.create(manifest("v1", "ResourceQuota", "ci", spec={"hard": hard}), namespace)
    eventually(lambda: lab.read(quota)["status"].get("used"))
    return namespace, quota


def test_work_over_quota_waits_with_no_pod_until_its_holders_end(kubernetes):
    cluster, (namespace, quota) = FedCluster(), limited(kubernetes, {"requests.cpu": "1"})
    kubernetes.create(node("n1"))
    kubernetes.create(job("first", cpu="800m"), namespace)
    [holder] = kubernetes.bound("first")
    kubernetes.set_running(holder)
    kubernetes.create(job("second", cpu="500m"), namespace)
    kubernetes.create(deployment("web", 3, cpu="400m"), namespace)

    batch, service = cluster.wait_in(kubernetes, "second", "quota"), cluster.wait_in(kubernetes, "web", "quota")
    assert batch.explanation.summary == (
        "Its quota is used up: ResourceQuota ci limits requests.cpu to 1 core, each copy needs 500 millicores, "
        "and it has 800 millicores in use by other work."
    )
    assert (batch.explanation.verdict, [other.job for other in batch.explanation.others]) == ("clears", ["first"])
    assert (service.explanation.verdict, service.count) == ("needs_action", 3)
    assert "requests.cpu at 2 cores" in service.explanation.advice

    kubernetes.set_ended(holder)
    kubernetes.patch(quota, spec={"hard": {"requests.cpu": "2"}})
    kubernetes.bound("second")  # A pod that has only just been created is neither waiting nor placed.
    eventually(lambda: not any(cluster.read(kubernetes).queues.values()))
    placed = [each for each in cluster.allocations.values() if each.work.job == "second"]
    assert [each.wanted_at for each in placed] == [batch.since]


def test_refusals_pauses_and_gates_are_named(kubernetes):
    cluster, (strict, _) = FedCluster(), limited(kubernetes, {"limits.memory": "1Gi"})
    kubernetes.create(node("n1"))
    kubernetes.create(deployment("no-account", 2, serviceAccountName="deployer"))
    kubernetes.create(job("no-class", priorityClassName="urgent"))
    kubernetes.create(deployment("no-limit") | {"kind": "StatefulSet"}, strict)
    daemon = deployment("no-daemon", serviceAccountName="agent") | {"kind": "DaemonSet"}
    del daemon["spec"]["replicas"]
    kubernetes.create(daemon)
    suspended = kubernetes.create(job("later", 2, {"suspend": True}))
    gated = kubernetes.create(pod("gated", schedulingGates=[{"name": "example.com/approval"}]))
    kubernetes.create(pod("elsewhere", schedulerName="volcano"))

    for name, reason, count, words in [
        ("no-account", "rejected", 2, '"deployer" not found'),
        ("no-class", "rejected", 1, "no PriorityClass with name urgent"),
        ("no-limit", "rejected", 1, "pods: failed quota: ci: must specify limits.memory"),
        ("no-daemon", "rejected", 1, '"agent" not found'),
        ("later", "paused", 2, "suspended"),
        ("gated", "paused", 1, "example.com/approval"),
        ("elsewhere", "scheduler", 1, "volcano"),
    ]:
        wait = cluster.wait_in(kubernetes, name, reason)
        assert (wait.count, words in wait.explanation.summary) == (count, True), wait

    kubernetes.create(manifest("v1", "ServiceAccount", "deployer"))
    kubernetes.patch(suspended, spec={"suspend": False})
    kubernetes.patch(gated, spec={"schedulingGates": None})
    eventually(lambda: not any(cluster.read(kubernetes).queues[name] for name in ("no-account", "later", "gated")))


def test_wait_follows_a_job_through_its_back_off_to_its_failure(kubernetes):
    cluster, settings = FedCluster(), Settings(kubernetes.url, {"kubeconfig": kubernetes.pasted_kubeconfig()})

    def states(name):
        return [(each.job, each.state) for each in submissions(settings, Locator(job=name))]

    kubernetes.create(node("n1"))
    kubernetes.create(job("build", options={"backoffLimit": 1}))
    kubernetes.create(deployment("web"))
    [first], [web] = kubernetes.bound("build"), kubernetes.bound("web")
    assert states("build") + states("deployment.apps/web") == [("build", "waiting"), ("web", "waiting")]
    assert states("job/web") == states("Not a name") == []
    kubernetes.set_running(first)
    kubernetes.set_running(web)
    assert states("job.batch/build") == states(first["metadata"]["name"]) == [("build", "running")]
    eventually(lambda: states("web") == [("web", "running")])

    plan = {"schedule": "0 0 1 1 *", "jobTemplate": {"spec": job("nightly", options={"suspend": True})["spec"]}}
    owner = kubernetes.create(manifest("batch/v1", "CronJob", "nightly", spec=plan))["metadata"]
    launch = owned(job("nightly-1", options={"suspend": True}), "CronJob", "nightly")
    launch["metadata"]["ownerReferences"][0] |= {"apiVersion": "batch/v1", "uid": owner["uid"]}
    kubernetes.create(launch)
    assert states("cronjob.batch/nightly") == [("nightly-1", "waiting")]

    kubernetes.set_ended(first, 3)
    [second] = [each for each in kubernetes.bound("build", 2) if each["status"]["phase"] == "Pending"]
    cluster.read(kubernetes)
    pause = cluster.allocations[second["metadata"]["name"]].wanted_at - cluster.failures["build"].time
    assert (pause >= FIRST_BACK_OFF, cluster.failures["build"].exit_code) == (True, 3)
    kubernetes.set_ended(second, 3)
    eventually(lambda: states("build") == [("build", "failed")])
    assert cluster.read(kubernetes).works["build"].outcome == "failed"
    assert not cluster.queues["build"]


def test_a_kubelets_statuses_and_events_survive_the_api_server(kubernetes):
    cluster, now = FedCluster(), time.time()
    kubernetes.create(node("n1"))
    for name in ("pull", "mount", "crash"):
        kubernetes.create(deployment(name))
    [pull], [mount], [crash] = map(kubernetes.bound, ("pull", "mount", "crash"))
    kubernetes.set_status(pull, containerStatuses=[waiting("ImagePullBackOff", 'Back-off pulling image "runner:1"')])
    kubernetes.set_status(mount, containerStatuses=[waiting("ContainerCreating")])
    missing = 'MountVolume.SetUp failed for volume "keys" : secret "deploy-key" not found'
    kubernetes.create(event(mount["metadata"]["name"], "FailedMount", missing, now))
    kubernetes.set_status(crash, phase="Running", containerStatuses=[crash_looping(now, 6, "5m0s", 137, "OOMKilled")])

    said = {each.work.job: each.waiting for each in cluster.read(kubernetes).allocations.values()}
    assert {job: (each.reason, each.verdict) for job, each in said.items()} == {
        "pull": ("image", "needs_action"),
        "mount": ("config", "needs_action"),
        "crash": ("retry_delay", "needs_action"),
    }
    assert cluster.failures["crash"].out_of_memory
