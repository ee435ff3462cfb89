"""Random Kubernetes nodes and pods that between them meet every rule that whywait evaluates."""

import msgspec

from dashboard.explain.assessment import Assessment
from dashboard.explain.checks import Matcher
from dashboard.explain.fit import PlacedAllocation
from dashboard.explain.table import NodeTable
from dashboard.facts import SERVICE, WorkKey
from dashboard.sources.kubernetes import wire
from dashboard.sources.kubernetes.dialect import KUBERNETES_DIALECT
from dashboard.sources.kubernetes.needs import NeedBuilder
from dashboard.sources.kubernetes.nodes import node_fact
from tests.support import kubernetes

HOST, ZONE, GPU = "kubernetes.io/hostname", "topology.kubernetes.io/zone", "example.com/gpu"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
APPS = ("web", "db", "cache", "ci")
MODELS = {resource.kind: resource.type for resource in wire.RESOURCES.values()}
TOLERATIONS = [
    {"key": "dedicated", "value": "ci"},
    {"key": "dedicated", "value": "ci", "effect": "NoExecute"},
    {"key": "dedicated", "operator": "Exists"},
    {"key": "spot", "operator": "Exists", "effect": "NoExecute"},
    {"operator": "Exists", "effect": "NoSchedule"},
    {"operator": "Exists"},
    {"key": "node.kubernetes.io/unschedulable", "operator": "Exists"},
]


class ClusterModel:
    """Holds what the connector would make of some objects."""

    def __init__(self, *things):
        self.table, self.needs = NodeTable(KUBERNETES_DIALECT), NeedBuilder()
        for thing in things:
            self.put(thing)

    def put(self, thing, kind=SERVICE):
        found = parsed(thing)
        if isinstance(found, wire.KubeNode):
            self.table.set_node(node_fact(found, "default", 0))
        elif isinstance(found, wire.Pod):
            work = WorkKey(found.metadata.namespace, found.metadata.name, "pod")
            self.table.add(
                found.spec.node_name, "/".join(work), PlacedAllocation(work, self.needs.claim_of(found, kind))
            )
        else:
            self.needs.put(found)

    def assess(self, pod):
        return Assessment(Matcher(self.needs.need_of(parsed(pod)), self.table))


def parsed(thing):
    return msgspec.convert(thing | {"metadata": {"namespace": "default"} | thing["metadata"]}, MODELS[thing["kind"]])


def maybe(rng, chance, **fields):
    return fields if rng.random() < chance else {}


def random_node(rng, number):
    labels = maybe(rng, 0.85, **{ZONE: "abc"[number % 3]}) | maybe(rng, 0.6, disk=rng.choice(["ssd", "hdd", ""]))
    labels |= maybe(rng, 0.7, generation=rng.choice(["3", "5", "12", "new"]))
    resources = maybe(rng, 0.4, **{GPU: rng.choice(["0", "4", "8"])}) | maybe(rng, 0.3, **{"hugepages-2Mi": "64Mi"})
    resources |= maybe(rng, 0.8, **{"ephemeral-storage": rng.choice(["10G", "20Gi"])})
    taints = [
        [{"key": "dedicated", "value": "ci", "effect": "NoSchedule"}],
        [{"key": "dedicated", "value": "db", "effect": "NoSchedule"}, {"key": "spot", "effect": "NoExecute"}],
        [{"key": "spot", "effect": "PreferNoSchedule"}],
        [{"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"}],
    ]
    spec = {"taints": taints[number % 12] if number % 12 < 4 else [], "unschedulable": number % 12 == 4}
    size = rng.choice(["3500m", "8", "16"]), rng.choice(["8G", "16Gi", "32779120Ki"]), rng.choice([6, 30, 110, 110])
    return kubernetes.node(f"node-{number}", *size, labels, resources, number % 12 != 3, **spec)


def random_container(rng, name):
    requests = maybe(rng, 0.8, cpu=rng.choice(["10m", "0.05", "100m", "250m", "1e-1", "1", "100u", "5", "20"]))
    requests |= maybe(rng, 0.8, memory=rng.choice(["64Mi", "100M", "0.1Gi", "129e6", "500000k", "2Gi", "12G"]))
    requests |= maybe(rng, 0.1, **{"ephemeral-storage": rng.choice(["1Gi", "10G", "10Gi"])})
    limits = maybe(rng, 0.06, **{GPU: rng.choice(["1", "5"])})
    limits |= maybe(rng, 0.04, **{"hugepages-2Mi": rng.choice(["32Mi", "128Mi"])}) if "cpu" in requests else {}
    resources = {"limits": limits | requests} if rng.random() < 0.2 else {"requests": requests, "limits": limits}
    return {"name": name, "image": "runner:1", "resources": resources}


def random_requirement(rng):
    key, operator, values = rng.choice(
        [
            (ZONE, rng.choice(["In", "NotIn"]), rng.sample("abcd", rng.choice([1, 2]))),
            ("disk", rng.choice(["In", "NotIn"]), [rng.choice(["ssd", "hdd", ""])]),
            (rng.choice(["disk", ZONE]), rng.choice(["Exists", "DoesNotExist"]), []),
            ("generation", rng.choice(["Gt", "Lt"]), [rng.choice(["4", "5"])]),
        ]
    )
    return {"key": key, "operator": operator, "values": values}


def random_node_term(rng, nodes):
    name = {"key": "metadata.name", "operator": rng.choice(["In", "In", "NotIn"])}
    fields = maybe(rng, 0.3, matchFields=[name | {"values": [f"node-{rng.randrange(nodes)}"]}])
    return {"matchExpressions": [random_requirement(rng) for _ in range(rng.choice([0, 1, 1, 1, 2]))]} | fields


def random_selector(rng, app):
    """Returns a label selector, most often for the pod's own kind, with any keys to take from the pod."""
    if rng.random() < 0.7:
        selector = {"labelSelector": {"matchLabels": {"app": rng.choice([app, app, *APPS, "none"])}}}
        return selector | maybe(rng, 0.25, matchLabelKeys=["version"])
    tests = [
        {"key": "app", "operator": rng.choice(["In", "NotIn"]), "values": rng.sample(APPS, 2)},
        {"key": "version", "operator": rng.choice(["Exists", "DoesNotExist"])},
    ]
    return maybe(rng, 0.9, labelSelector={"matchExpressions": rng.sample(tests, rng.choice([0, 1, 1, 1, 2]))})


def random_peer_term(rng, app, namespaces, keys):
    term = {"topologyKey": rng.choice(keys)} | random_selector(rng, app)
    if "matchLabelKeys" in term and rng.random() < 0.3:
        term["mismatchLabelKeys"] = term.pop("matchLabelKeys")
    term |= maybe(rng, 0.2, namespaces=[rng.choice(namespaces)])
    return term | maybe(rng, 0.25, namespaceSelector=rng.choice([{}, {"matchLabels": {"tier": "gold"}}]))


def random_spread(rng, app, key):
    when = rng.choice(["DoNotSchedule"] * 7 + ["ScheduleAnyway"])
    spread = {"topologyKey": key, "maxSkew": rng.choice([1, 1, 2]), "whenUnsatisfiable": when}
    spread |= maybe(rng, 0.25 * (when == "DoNotSchedule"), minDomains=rng.choice([2, 4]))
    spread |= maybe(rng, 0.3, nodeAffinityPolicy="Ignore") | maybe(rng, 0.4, nodeTaintsPolicy="Honor")
    return spread | random_selector(rng, app)


def random_affinity(rng, app, nodes, namespaces):
    node_terms = [random_node_term(rng, nodes) for _ in range(rng.choice([1, 1, 2, 3]))]
    near = [random_peer_term(rng, app, namespaces, [HOST, ZONE, "disk"]) for _ in range(rng.choice([1, 1, 2]))]
    apart = [random_peer_term(rng, app, namespaces, [HOST] * 5 + [ZONE])]
    affinity = maybe(rng, 0.3, nodeAffinity={REQUIRED: {"nodeSelectorTerms": node_terms}})
    return (
        affinity | maybe(rng, 0.2, podAffinity={REQUIRED: near}) | maybe(rng, 0.15, podAntiAffinity={REQUIRED: apart})
    )


def random_pod(rng, name, nodes, namespaces, claims=()):
    app = rng.choice(APPS)
    containers = [random_container(rng, f"main-{n}") for n in range(rng.choice([1, 1, 1, 2]))]
    first = [
        random_container(rng, f"init-{n}") | maybe(rng, 0.5, restartPolicy="Always")
        for n in range(rng.choice([0] * 6 + [1, 2, 3]))
    ]
    spec = {"containers": containers, "initContainers": first, "affinity": random_affinity(rng, app, nodes, namespaces)}
    if rng.random() < 0.2:
        port = {"containerPort": 80, "protocol": rng.choice(["TCP", "TCP", "UDP"])}
        port |= maybe(rng, 0.4, hostIP=rng.choice(["127.0.0.1", "127.0.0.2"]))
        spec |= maybe(rng, 0.3, hostNetwork=True)
        rng.choice(containers + first)["ports"] = [port if spec.get("hostNetwork") else port | {"hostPort": 80}]
    if rng.random() < 0.08:
        spec["containers"] = [{"name": "main", "image": "runner:1", "resources": {"requests": {"cpu": "10m"}}}]
        sizes = {"cpu": rng.choice(["1", "12"]), "memory": rng.choice(["1Gi", "20Gi"])}
        spec |= {"initContainers": [], "resources": {rng.choice(["requests", "limits"]): sizes}}
    keys = rng.sample([ZONE, HOST], rng.choice([1, 1, 2]))
    spec |= maybe(rng, 0.3, topologySpreadConstraints=[random_spread(rng, app, key) for key in keys])
    spec |= maybe(rng, 0.2, nodeSelector=rng.choice([{"disk": "ssd"}, {"disk": ""}, {ZONE: "a"}, {"dsik": "ssd"}]))
    spec |= maybe(rng, 0.4, tolerations=rng.sample(TOLERATIONS, rng.choice([1, 2])))
    if claims and rng.random() < 0.15:
        spec["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": rng.choice(claims)}}]
    pod = kubernetes.manifest("v1", "Pod", name, {"app": app} | maybe(rng, 0.7, version=rng.choice("12")), spec=spec)
    pod["metadata"]["namespace"] = rng.choice(namespaces)
    return pod


def volume(name, storage_class="", labels=None, **node_labels):
    spec = {"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "storageClassName": storage_class}
    tests = [{"key": key, "operator": "In", "values": values} for key, values in node_labels.items()]
    affinity = {"nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": tests}]}}} if tests else {}
    made = kubernetes.manifest(
        "v1", "PersistentVolume", name, labels, spec=spec | affinity | {"hostPath": {"path": "/d"}}
    )
    return made | {"status": {"phase": "Available"}}


def claim(name, storage_class="", size="1Gi", **spec):
    spec |= {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}}
    return kubernetes.manifest("v1", "PersistentVolumeClaim", name, spec=spec | {"storageClassName": storage_class})


def storage_class(name, provisioner="kubernetes.io/no-provisioner", mode="WaitForFirstConsumer", **fields):
    fields |= {"provisioner": provisioner, "volumeBindingMode": mode}
    return kubernetes.manifest("storage.k8s.io/v1", "StorageClass", name, **fields)
