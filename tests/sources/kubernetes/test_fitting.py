"""What whywait says about a pending pod. `test_against_scheduler.py` checks which nodes it fits."""

import random
from collections import Counter
from types import SimpleNamespace

import msgspec
import pytest
from msgspec.structs import replace

from dashboard.explain import fit
from dashboard.explain.assessment import Assessment
from dashboard.explain.checks import Matcher
from dashboard.explain.diagnose import describe, diagnose
from dashboard.explain.others import name_others
from dashboard.explain.tracking import NeedTracker
from dashboard.facts import BATCH, SERVICE, WorkKey
from dashboard.sources.kubernetes.dialect import KUBERNETES_DIALECT
from dashboard.sources.kubernetes.needs import queued_need
from dashboard.sources.kubernetes.nodes import node_fact
from dashboard.sources.kubernetes.quantities import amount_of
from dashboard.sources.kubernetes.resources import requests_of
from dashboard.sources.kubernetes.scheduler_words import overruled
from tests.support.kubernetes import container, node, pod
from tests.support.random_pods import (
    GPU,
    HOST,
    REQUIRED,
    ZONE,
    ClusterModel,
    claim,
    parsed,
    random_node,
    random_pod,
    storage_class,
    volume,
)

pytestmark = pytest.mark.one_database
DEDICATED = [{"key": "dedicated", "value": "ml", "effect": "NoSchedule"}]
WEB = {"labelSelector": {"matchLabels": {"app": "web"}}}
SPREAD = [{"topologyKey": ZONE, "maxSkew": 1} | WEB]
APART = {"podAntiAffinity": {REQUIRED: [{"topologyKey": HOST} | WEB]}}


def mixed(*things):
    return ClusterModel(
        node("a", labels={ZONE: "east", "disk": "ssd"}),
        node("b", labels={ZONE: "east", "disk": "hdd"}),
        node("gpu", memory="4Gi", labels={ZONE: "west"}, resources={GPU: "1"}, taints=DEDICATED),
        node("big", 16, "64Gi", unschedulable=True),
        *things,
    )


def told(model, pending, waiting=0, sees=lambda namespace: True):
    """Returns the reason, the verdict, and the sentences as a reader gets them."""
    need = model.needs.need_of(parsed(pending))
    why = diagnose(queued_need(need, SERVICE, waiting, waiting + 1), model.table, 0).explanation
    summary = name_others(why.summary, why.others, WorkKey("default", "waiting", "pod"), sees)
    return why.reason, why.verdict, f"{summary} {why.advice}"


def limited(**limits):
    return {"containers": [{"name": "main", "resources": {"limits": limits}}]}


def mounting(name):
    return {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": name}}]}


@pytest.mark.parametrize(
    ("spec", "reason", "phrases"),
    [
        ({"cpu": "20500m"}, "too_large", ["needs 20.5 cores of CPU", "has 16 cores", "With 2 cores of CPU or less"]),
        ({"memory": "100G"}, "too_large", ["needs 95,367.4 MiB of memory", "has 65,536 MiB"]),
        ({"initContainers": [container("migrate", 30)]}, "too_large", ["30 cores", "init container migrate"]),
        ({"memory": "8Gi"}, "nodes_unavailable", ["big is cordoned", "kubectl uncordon big"]),
        ({"memory": "3Gi", "nodeSelector": {ZONE: "west"}}, "constraint", ["taint dedicated=ml:NoSchedule on gpu"]),
        (limited(**{GPU: 1}), "constraint", ['{key: dedicated, value: "ml", effect: NoSchedule}', f"lack 1 of {GPU}"]),
        (limited(**{GPU: 1}) | {"tolerations": [{"key": "dedicated", "value": "ai"}]}, "constraint", ["another value"]),
        (limited(**{f"{GPU}s": 1}), "constraint", ["(no node has any)", f"Did you mean {GPU}?"]),
        (limited(**{"hugepages-2Mi": "8Mi"}), "constraint", ["4 pages of hugepages-2Mi"]),
        ({"nodeSelector": {"dsik": "ssd"}}, "constraint", ["the label dsik=ssd", "Did you mean disk?"]),
        ({"nodeSelector": {"disk": "sdd"}}, "constraint", ['nodes have "hdd", "ssd"', "Did you mean disk=ssd?"]),
        ({"nodeSelector": {"zone": "east"}}, "constraint", [f"Did you mean {ZONE}?"]),
        (mounting("dta"), "constraint", ["volume claim dta", "no such claim", "Did you mean data?"]),
        (mounting("data"), "constraint", ["storage class fats does not exist", "Did you mean fast?"]),
        (mounting("waits"), "constraint", ["no free volume suits it"]),
        (mounting("far"), "constraint", [f"{ZONE} in (north) for the volume disk-1 of its claim far"]),
        (
            {"affinity": {"podAffinity": {REQUIRED: [{"topologyKey": ZONE} | WEB]}}},
            "distinct",
            ["a pod with app=web (pod affinity)", "Start one"],
        ),
        ({"topologySpreadConstraints": [SPREAD[0] | {"topologyKey": "zone"}]}, "distinct", [f"Did you mean {ZONE}?"]),
    ],
)
def test_the_obstacle_is_named_with_its_remedy(spec, reason, phrases):
    bound = claim("far", volumeName="disk-1") | {"status": {"phase": "Bound"}}
    storage = storage_class("fast"), claim("data", "fats"), claim("waits", "fast"), bound
    found, verdict, text = told(mixed(*storage, volume("disk-1", **{ZONE: ["north"]})), pod("p", **spec))
    assert (found, verdict, [phrase for phrase in phrases if phrase not in text]) == (reason, "needs_action", []), text
    assert "MHz" not in text
    assert " MB" not in text


@pytest.mark.parametrize(("kind", "verdict"), [(BATCH, "clears"), (SERVICE, "needs_action")])
@pytest.mark.parametrize(
    ("spec", "reason", "phrase"),
    [
        ({"cpu": "1500m"}, "capacity", "needs 1.5 cores of CPU; a has 500 millicores free"),
        ({"containers": [container(ports=[{"hostPort": 80}])]}, "port", "host port 80/TCP is in use"),
        ({"affinity": APART}, "distinct", "no pod with app=web (pod anti-affinity)"),
    ],
)
def test_a_wait_clears_only_if_the_pods_in_its_way_end(spec, reason, phrase, kind, verdict):
    model = ClusterModel(node("a"))
    model.put(pod("holder", {"app": "web"}, nodeName="a", **spec), kind)
    found = told(model, pod("p", {"app": "web"}, **spec))
    assert found[:2] == (reason, verdict)
    assert phrase in found[2]
    assert "holder (" in found[2]


def test_the_number_of_pods_is_a_resource():
    model = ClusterModel(node("a", pods=1), node("none", pods=0), pod("holder", nodeName="a"))
    reason, _, text = told(model, pod("p", tolerations=[{"operator": "Exists"}]))
    assert (reason, "needs a pod slot" in text) == ("capacity", True)


def test_bytes_are_not_rounded_before_they_are_added():
    model = ClusterModel(node("a", memory="1G"), pod("holder", nodeName="a", memory="500M"))
    assert [told(model, pod("p", memory=size))[0] for size in ("500M", "500000001")] == ["scheduler", "capacity"]


def test_a_tainted_zone_counts_as_an_empty_domain():
    model = mixed(pod("web-0", {"app": "web"}, nodeName="a"))
    reason, _, text = told(model, pod("p", {"app": "web"}, topologySpreadConstraints=SPREAD))
    assert reason == "distinct"
    assert "The fewest pods are in west" in text
    assert "nodeTaintsPolicy: Honor" in text


@pytest.mark.parametrize("rule", [{"affinity": APART}, {"topologySpreadConstraints": SPREAD}])
def test_a_service_clears_only_if_its_rules_admit_all_its_waiting_copies(rule):
    model = ClusterModel(node("a", labels={ZONE: "east"}), node("b", "1", labels={ZONE: "west"}))
    model.put(pod("build-a", nodeName="a", cpu=2), BATCH)
    model.put(pod("build-b", nodeName="b", cpu=1), BATCH)
    pending, most = pod("p", {"app": "web"}, cpu="501m", **rule), 2 if "affinity" in rule else 3
    assert [told(model, pending, copies)[1] for copies in (most, most + 1)] == ["clears", "needs_action"]


def test_another_teams_anti_affinity_is_given_without_its_names():
    term = {"topologyKey": HOST, "namespaceSelector": {}, "labelSelector": {"matchExpressions": []}}
    term["labelSelector"]["matchExpressions"].append({"key": "app", "operator": "NotIn", "values": ["secret"]})
    holder = pod("secret", {"app": "secret"}, nodeName="a", affinity={"podAntiAffinity": {REQUIRED: [term]}})
    holder["metadata"]["namespace"] = "secret"
    model, pending = ClusterModel(node("a"), holder), pod("p", {"app": "web"})
    why = describe(model.assess(pending), 0).explanation
    assert why.reason == "distinct"
    assert b"secret" not in msgspec.json.encode(replace(why, others=()))
    assert "another team's work" in told(model, pending, sees=lambda namespace: False)[2]


def test_pods_share_a_need_until_a_rule_tells_them_apart():
    model, pods = ClusterModel(node("a")), [parsed(pod("p", {"app": app})) for app in ("web", "db")]
    assert len(set(map(model.needs.need_of, pods))) == 1
    model.put(pod("holder", nodeName="a", affinity=APART))
    assert (model.needs.version, len(set(map(model.needs.need_of, pods)))) == (1, 2)


def test_a_pod_that_may_not_preempt_says_so():
    model = ClusterModel(node("a"), pod("holder", nodeName="a", cpu=2))
    text = told(model, pod("p", priority=5, preemptionPolicy="Never"))[2]
    assert "At priority 5 it outranks the holders on a, but its preemptionPolicy is Never." in text


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        ("0/1 nodes are available: 1 cannot allocate all claims. still not schedulable, preemption: 0/1", "constraint"),
        ("0/1 nodes are available: 1 node(s) exceed max volume count.", "constraint"),
        ("0/2 nodes are available: 1 Insufficient cpu, 1 gang is incomplete. preemption: none.", "unknown"),
        ("0/1 nodes are available: 1 Insufficient nvidia.com/gpu. no new claims to deallocate, preemption: 0/1", None),
    ],
)
def test_the_schedulers_words_are_repeated_for_a_rule_that_is_not_evaluated(message, reason):
    refusal = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}
    pending = pod("p") | {"status": {"conditions": [refusal]}}
    found = ClusterModel(node("a")).assess(pending)
    why = overruled(parsed(pending), SimpleNamespace(need=found.need, diagnosis=describe(found, 0)))
    assert (why and why.reason) == reason
    assert not why or (why.summary.startswith("whywait cannot evaluate") and why.summary.split('"')[1] in message)


def test_quantities_are_read_in_every_spelling():
    spellings = ["128974848", "129e6", "129M", "128974848000m", "123Mi", "+0.5Ki", "1E", 1.5, "1.1", "1MB", "-1", ""]
    amounts = [128974848, 129 * 10**6, 129 * 10**6, 128974848, 128974848, 512, 10**18, 2, 2, 0, 0, 0]
    assert [amount_of("memory", each) for each in spellings] == amounts
    assert [amount_of("cpu", each) for each in ("100m", ".5", 2, 0.1, "1e-1", "100u")] == [100, 500, 2000, 100, 100, 1]


def test_a_pod_that_is_being_resized_holds_the_larger_size():
    status = {"containerStatuses": [{"name": "main", "resources": {"requests": {"cpu": "1", "memory": "1"}}}]}
    found = parsed(pod("p", cpu="500m", memory="2") | {"status": status})
    assert requests_of(found.spec, found.status) == {"cpu": 1000, "memory": 2}


def test_columns_agree_with_each_node_taken_alone_while_pods_and_nodes_change():
    rng, model, seen, matchers = random.Random(2), ClusterModel(), Counter(), []
    table, namespaces = model.table, ["default", "other"]
    model.needs.all_labels = True
    for number in range(150):
        model.put(random_node(rng, rng.randrange(12)))
        holder = random_pod(rng, f"holder-{rng.randrange(25)}", 12, namespaces)
        holder["spec"]["nodeName"] = rng.choice(list(table.rows))
        model.put(holder, rng.choice([BATCH, SERVICE]))
        if number % 10 == 9:
            table.remove_node(rng.choice(list(table.rows)))
        need = model.needs.need_of(parsed(random_pod(rng, "p", 12, namespaces)))
        matchers = [*matchers[-4:], Matcher(queued_need(need, SERVICE, rng.randrange(3), 3), table)]
        for found in map(Assessment, matchers):
            need, machines, dialect = found.need, table.machines, table.dialect
            spread = fit.spread_of(need, machines.values(), dialect)
            kinds = {row: fit.lowest(fit.obstacles(need, each, spread, dialect)) for row, each in machines.items()}
            assert {row: kind for kind, mask in found.groups.items() for row in mask.nonzero()[0]} == kinds
            seen[describe(found, 0).explanation.reason] += 1
    assert len(seen) >= 6, seen
    for key in list(table.rows):
        table.remove_node(key)
    assert (table.tagged, table.repelling, table.tainted) == ({}, {}, 0)


def test_the_trackers_shortcuts_give_the_reasons_of_a_fresh_diagnosis(monkeypatch):
    monkeypatch.setattr("dashboard.explain.tracking.BLAME_SCHEDULER_AFTER", 0)
    rng, tracker, builder = random.Random(4), NeedTracker(KUBERNETES_DIALECT), ClusterModel().needs
    builder.all_labels, tracker.rewordings, seen = True, 0, Counter()
    for number in range(6):
        tracker.set_node(node_fact(parsed(node(f"node-{number}", labels={ZONE: "abc"[number % 3]})), "default", 0))
    for number in range(40):
        spec = random_pod(rng, "p", 6, ["default"])["spec"]
        rules = {key: spec[key] for key in ("affinity", "topologySpreadConstraints") if key in spec}
        need = builder.need_of(parsed(pod("p", {"app": rng.choice(["web", "db"])}, cpu="1500m", **rules)))
        tracker.subscribe(need, number, 0)
    for now in range(1, 60):
        key, name = f"holder-{rng.randrange(14)}", f"node-{rng.randrange(6)}"
        tracker.remove(name, key)
        if rng.random() < 0.9:
            rules = {"podAntiAffinity": {REQUIRED: [{"topologyKey": ZONE} | WEB]}} if rng.random() < 0.2 else {}
            holder = parsed(pod(key, {"app": rng.choice(["web", "db", "ci"])}, cpu=1, affinity=rules))
            held = builder.claim_of(holder, rng.choice([BATCH, SERVICE]))
            tracker.add(name, key, fit.PlacedAllocation(WorkKey("default", key, "pod"), held))
        list(tracker.review(now))
        for need, waiting in tracker.needs.items():
            fresh = Assessment(Matcher(need, tracker.table))
            assert waiting.outcome[:2] == (fresh.kind, fresh.outlook.lifetime if fresh.held_up else None)
            seen[fresh.kind] += 1
    assert min(seen[fit.ObstacleKind.ROOM], seen[fit.ObstacleKind.DISTINCT]) > 100
