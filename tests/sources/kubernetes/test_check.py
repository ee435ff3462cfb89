"""`whywait check` for manifests, and the Why page's nodes, on a real control plane with the least role."""

import json

import pytest
import yaml

from tests.support.kubernetes import SHARES_THE_LAB, container, deployment, job, manifest, node, pod
from tests.support.product import Product
from tests.support.programs import eventually
from tests.support.random_pods import HOST, REQUIRED, ZONE, claim, storage_class

pytestmark = SHARES_THE_LAB


@pytest.fixture
def product(kubernetes, tmp_path):
    kubernetes.create(node("a", labels={ZONE: "east"}))
    kubernetes.create(node("b", labels={ZONE: "west"}))
    kubernetes.create(node("c", "8", "8Gi", unschedulable=True))
    product = Product(tmp_path)
    try:
        product.start(WHYWAIT_KUBECONFIG=str(kubernetes.reader_kubeconfig))
        product.env["WHYWAIT_TOKEN"] = product.token("read")
        eventually(lambda: product.state("kubernetes") == "live")
        yield product
    finally:
        product.close()


def apart(*apps):
    terms = [{"topologyKey": HOST, "labelSelector": {"matchLabels": {"app": app}}} for app in apps]
    return {"podAntiAffinity": {REQUIRED: terms}}


def as_kind(kind, workload, **spec):
    return workload | {"kind": kind, "spec": workload["spec"] | spec}


def test_manifests_are_checked_as_the_cluster_would_treat_them(kubernetes, product, tmp_path):
    lab, namespace, limited = kubernetes, kubernetes.namespace(), kubernetes.namespace()
    lab.create(deployment("web", 2, cpu=1, affinity=apart("web")), namespace)
    lab.create(manifest("scheduling.k8s.io/v1", "PriorityClass", "urgent", value=100))
    lab.create(storage_class("local"))
    defaults = {"limits": [{"type": "Container", "defaultRequest": {"cpu": "20"}}]}
    lab.create(manifest("v1", "LimitRange", "sizes", spec=defaults), limited)
    quota = lab.create(manifest("v1", "ResourceQuota", "few", spec={"hard": {"pods": "2"}}), limited)
    eventually(lambda: lab.read(quota)["status"].get("used"))
    eventually(lambda: len(product.rows("allocations", open="true")) == 2)

    def check(*things, namespace=namespace):
        reply = product.api.post("check/", json={"job": yaml.safe_dump_all(things), "namespace": namespace})
        assert reply.is_success, reply.text
        return reply.json()["results"]

    def brief(*things, **where):
        return [(each["reason"], each["verdict"], each["starting_now"]) for each in check(*things, **where)]

    assert brief(job("small", 4, cpu="500m")) == [(None, "clears", 4)]
    assert brief(job("turns", 5, cpu="500m")) == [("capacity", "clears", 4)]
    assert brief(deployment("one", 2, cpu=1), deployment("two", cpu=1))[1] == ("capacity", "needs_action", 0)
    assert brief(pod("large", cpu=4)) == [("nodes_unavailable", "needs_action", 0)]
    assert brief(pod("like-web", {"app": "web"})) == [("distinct", "needs_action", 0)]
    assert brief(deployment("lone", 3, affinity=apart("lone"))) == [("distinct", "needs_action", 2)]
    assert brief(as_kind("DaemonSet", deployment("agent"))) == [(None, "clears", 3)]
    assert brief(job("later", options={"suspend": True})) == [("paused", "needs_action", 0)]
    nightly = manifest("batch/v1", "CronJob", "nightly", spec={"jobTemplate": job("nightly", cpu=9)})
    assert brief(nightly) == [("too_large", "needs_action", 0)]
    templates = {"volumeClaimTemplates": [claim("data", "local")]}
    assert brief(as_kind("StatefulSet", deployment("db"), **templates)) == [("constraint", "needs_action", 0)]
    mounts = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    disks = storage_class("disks", "example.com/disks", "Immediate")
    assert brief(disks, claim("data", "disks"), pod("stores", volumes=mounts)) == [(None, "clears", 1)]

    [update] = check(deployment("web", 2, cpu=1, affinity=apart("web")))
    assert (update["reason"], "maxUnavailable: 1" in update["advice"]) == ("distinct", True)
    [small] = check(job("small"), deployment("slow") | {"apiVersion": "argoproj.io/v1alpha1", "kind": "Rollout"})
    assert small["notes"] == ["whywait cannot check Rollout slow, whose pods are not counted."]
    [urgent] = check(pod("urgent", cpu=2, priorityClassName="urgent"))
    assert (urgent["reason"], urgent["notes"]) == (None, ["It would evict work of a lower priority on 1 node."])
    [misspelt] = check(pod("urgent", priorityClassName="urgnet"))
    assert (misspelt["reason"], "Did you mean urgent?" in misspelt["advice"]) == ("rejected", True)

    assert brief(job("turns", 3), namespace=limited) == [("quota", "clears", 2)]
    assert brief(deployment("many", 3), namespace=limited) == [("quota", "needs_action", 2)]
    [unsized] = check(pod("unsized", containers=[container(resources={})]), namespace=limited)
    assert "needs 20 cores of CPU" in unsized["summary"]

    file = tmp_path / "shop.yaml"
    file.write_text(yaml.safe_dump_all([job("small"), pod("huge", memory="9Gi")]), "utf-16")
    done = product.run("check", file, "-n", namespace, check=False, NOMAD_NAMESPACE="other")
    assert done.returncode == 3, done.stderr
    assert "small job (1 copy): [would start now]" in done.stdout
    assert "huge pod (1 copy): [needs a person] Too large for any node: needs 9,216 MiB of memory" in done.stdout
    assert product.run("check", "-", input=json.dumps(job("small")).encode()).returncode == 0


def test_each_nodes_obstacles_count_the_pods_on_other_nodes(kubernetes, product):
    spread = [{"topologyKey": ZONE, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", "minDomains": 3}]
    spread[0]["labelSelector"] = {"matchLabels": {"app": "spread"}}
    kubernetes.create(deployment("spread", 3, topologySpreadConstraints=spread))
    kubernetes.create(deployment("shy", 2, affinity=apart("shy", "loud")))
    kubernetes.bound("shy", 2)
    kubernetes.create(deployment("loud"))

    def obstacles(name):
        [wait] = eventually(lambda: product.rows("waits", open="true", job=name, reason="distinct"))
        return {each["name"]: each["obstacles"] for each in product.api.get(f"waits/{wait['id']}/").json()["nodes"]}

    assert '"east" has 1, and the emptiest counts as having 0' in obstacles("spread")["a"][0]
    assert "no other pod's anti-affinity" in obstacles("loud")["b"][0]
    assert obstacles("loud")["c"] == ["It is cordoned."]
