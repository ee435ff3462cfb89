"""Converts a Kubernetes Node into a `Node` fact."""

from sys import intern

from dashboard import facts
from dashboard.sources.kubernetes import wire
from dashboard.sources.kubernetes.quantities import amount_of
from dashboard.sources.kubernetes.resources import devices_of, room_of
from dashboard.sources.kubernetes.selectors import NODE_NAME

CORDONED, NOT_READY, UNREACHABLE = "cordoned", "not ready", "unreachable"
NO_POD_SLOTS = "without pod slots"  # No toleration gets a pod onto a node in this state.
CORDON = "node.kubernetes.io/unschedulable"
# Kubernetes and its autoscalers put these taints on a node that is out of service, and take them off again.
STATE_TAINTS = {
    "node.kubernetes.io/unreachable": UNREACHABLE,
    "node.kubernetes.io/not-ready": NOT_READY,
    CORDON: CORDONED,
    "node.kubernetes.io/memory-pressure": "under memory pressure",
    "node.kubernetes.io/disk-pressure": "under disk pressure",
    "node.kubernetes.io/pid-pressure": "under PID pressure",
    "node.kubernetes.io/network-unavailable": "without a network",
    "node.kubernetes.io/out-of-service": "out of service",
    "node.cloudprovider.kubernetes.io/uninitialized": "initializing",
    "node.cloudprovider.kubernetes.io/shutdown": "shut down",
    "ToBeDeletedByClusterAutoscaler": "being removed",
    "karpenter.sh/disrupted": "being removed",
    "karpenter.sh/unregistered": "initializing",
}


def node_fact(node: wire.KubeNode, pool: str, now: float) -> facts.Node:
    name, labels = node.metadata.name, node.metadata.labels
    amounts = {resource: amount_of(resource, quantity) for resource, quantity in node.status.allocatable.items()}
    shape = facts.Shape(
        attributes={intern(key): intern(value) for key, value in labels.items()} | {NODE_NAME: name},
        devices=dict(devices_of(amounts)),
        room=room_of(amounts),
        max_allocations=amounts.get("pods", 0),
        taints=taints_of(node.spec),
    )
    return facts.Node(name, name, now, pool, state_of(node, shape), shape)


def taints_of(spec: wire.KubeNodeSpec) -> tuple[facts.NodeTaint, ...]:
    """Returns the taints that keep pods away. The scheduler treats a cordon as one even before it is listed."""
    found = [
        facts.NodeTaint(taint.key, taint.value, taint.effect, STATE_TAINTS.get(taint.key, ""))
        for taint in spec.taints
        if taint.effect in ("NoSchedule", "NoExecute")
    ]
    if spec.unschedulable and facts.NodeTaint(CORDON, "", "NoSchedule", CORDONED) not in found:
        found.append(facts.NodeTaint(CORDON, "", "NoSchedule", CORDONED, implied=True))
    return tuple(found)


def state_of(node: wire.KubeNode, shape: facts.Shape) -> str:
    """Returns the state that people are shown. The scheduler does not read conditions, so taints decide what fits."""
    if not shape.max_allocations:
        return NO_POD_SLOTS
    if wire.condition(node.status.conditions, "Ready", "Unknown"):
        return UNREACHABLE
    if wire.condition(node.status.conditions, "Ready", "False"):
        return NOT_READY
    states = {taint.state for taint in shape.taints}
    return next((state for state in STATE_TAINTS.values() if state in states), facts.READY)
