"""Asks the real scheduler and whywait about the same generated pods, one at a time, on mixed nodes."""

import os
import random
import re
from collections import Counter

from dashboard.explain import fit, taints
from dashboard.explain.diagnose import describe
from dashboard.explain.fit import ObstacleKind
from dashboard.facts import Alternatives, PeerRelation, PeerRule, Rule
from dashboard.sources.kubernetes.scheduler_words import unevaluated
from tests.support.kubernetes import SHARES_THE_LAB, manifest, pod
from tests.support.programs import eventually
from tests.support.random_pods import HOST, ZONE, ClusterModel, claim, random_node, random_pod, storage_class, volume

pytestmark = SHARES_THE_LAB
NODES, PODS = 12, 320
CLAIMS = ("zoned", "labelled", "local", "oversized", "unbound", "missing")
# The scheduler tries its filters in this order, and counts each node under the first that fails.
FILTERS = {
    "cordon": "were unschedulable",
    "taint": "untolerated taint",
    "selector": "Pod's node affinity",
    "port": "free ports",
    "room": "Insufficient|Too many pods",
    "volume": "volume node affinity|PersistentVolume's node affinity|persistent volumes to bind|volume zone",
    "spread": "topology spread",
    "affinity": "affinity rules",
}


def filter_of(obstacle):
    subject = obstacle.subject
    if isinstance(subject, PeerRule):
        return "spread" if subject.relation is PeerRelation.SPREAD else "affinity"
    if isinstance(subject, Rule | Alternatives):
        return "volume" if getattr(subject, "origin", "") else "selector"
    if obstacle.kind is ObstacleKind.STATE or subject == taints.TAINT:
        return "cordon" if subject == "cordoned" else "taint"
    return "port" if obstacle.kind is ObstacleKind.PORT else "room"


def predicted(found):
    """Returns the first filter that each node fails, or None for a node that fits."""
    machines = found.table.machines.values()
    spread = fit.spread_of(found.need, machines, found.dialect)
    failed = {m.node.name: set(map(filter_of, fit.obstacles(found.need, m, spread, found.dialect))) for m in machines}
    return {node: next((name for name in FILTERS if name in names), None) for node, names in failed.items()}


def reported(message):
    counts = Counter()
    for number, words in re.findall(r"(\d+) ([^,.]+)", message.partition(": ")[2].partition(". ")[0]):
        counts[next((name for name, phrase in FILTERS.items() if re.search(phrase, words)), "prefilter")] += int(number)
    return counts


def decision(lab, created):
    def decided():
        now = lab.read(created)
        return now["status"].get("conditions") and now

    return eventually(decided, every=0.01)


def set_up(lab, rng):
    namespaces = [lab.namespace({"tier": "gold"}), lab.namespace()]
    model = ClusterModel(*(lab.create(random_node(rng, number)) for number in range(NODES)))
    runtime = manifest("node.k8s.io/v1", "RuntimeClass", "heavy", handler="heavy")
    lab.create(runtime | {"overhead": {"podFixed": {"cpu": "3", "memory": "1G"}}})
    model.put(lab.create(storage_class("local")))
    for namespace in namespaces:
        model.put(lab.get(f"/api/v1/namespaces/{namespace}"))
        lab.create(volume(f"local-{namespace}", "local", **{HOST: [f"node-{rng.randrange(5, NODES)}"]}))
        lab.create(volume(f"zoned-{namespace}", "fixed", **{ZONE: ["b"]}))
        lab.create(volume(f"labelled-{namespace}", "fixed", {ZONE: "a__c"}))
        for each in (claim("local", "local"), claim("oversized", "local", "2Gi"), claim("unbound", "none")):
            lab.create(each, namespace)
        for name in ("zoned", "labelled"):
            made = lab.create(claim(name, "fixed", volumeName=f"{name}-{namespace}"), namespace)
            eventually(lambda made=made: lab.read(made)["status"].get("phase") == "Bound")
    # Once this pod is bound, the scheduler has seen the last node and the last claim.
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "labelled"}}]
    last = lab.create(random_node(rng, NODES) | {"spec": {}, "metadata": {"name": "last", "labels": {HOST: "last"}}})
    first = lab.create(pod("first", nodeSelector={HOST: "last"}, volumes=volumes), namespaces[-1])
    model.put(last)
    model.put(eventually(lambda: (now := lab.read(first))["spec"].get("nodeName") and now))
    return model, namespaces


def read_storage(lab, model):
    for kind, path in (("PersistentVolume", "persistentvolumes"), ("PersistentVolumeClaim", "persistentvolumeclaims")):
        for each in lab.get(f"/api/v1/{path}")["items"]:
            model.put(each | {"kind": kind})


def test_whywait_and_the_scheduler_agree_on_every_pod(kubernetes):
    lab, rng, seen = kubernetes, random.Random(int(os.environ.get("SEED", "1"))), Counter()
    model, namespaces = set_up(lab, rng)
    for number in range(PODS):
        written = random_pod(rng, f"pod-{number}", NODES, namespaces, CLAIMS)
        if rng.random() < 0.05:
            written["spec"]["runtimeClassName"] = "heavy"
        if "volumes" in written["spec"]:
            read_storage(lab, model)
        created = lab.create(written)
        found = model.assess(created)
        filters, diagnosis = predicted(found), describe(found, 0).explanation
        fitting = {node for node, name in filters.items() if name is None}
        rows = [] if found.fitting is None else found.fitting.nonzero()[0]
        assert {model.table.keys[row] for row in rows} == fitting, written
        if "runtimeClassName" not in written["spec"]:
            # `whywait check` sees a pod without the defaults that the API server fills in.
            assert predicted(model.assess(written)) == filters, written
        decided = decision(lab, created)
        seen[diagnosis.reason] += 1
        if node := decided["spec"].get("nodeName"):
            assert node in fitting, (written, filters)
            model.put(decided)
            continue
        message = decided["status"]["conditions"][0]["message"]
        assert (fitting, unevaluated(message)) == (set(), []), (written, message, filters)
        theirs, ours = reported(message), Counter(filters.values())
        if not found.need.blockers and theirs and "prefilter" not in theirs:
            # A node that lacks several resources is counted once for each.
            assert theirs.pop("room", 0) >= ours.pop("room", 0), (written, message, filters)
            assert theirs == ours, (written, message, filters)
            seen.update(theirs.keys())
        lab.delete(created)
    reasons = {"scheduler", "capacity", "too_large", "constraint", "nodes_unavailable", "distinct"}
    assert seen.keys() >= reasons | (FILTERS.keys() - {"room"}), seen
    assert 60 < seen["scheduler"] < PODS - 100, seen
