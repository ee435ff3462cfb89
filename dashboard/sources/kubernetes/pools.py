"""Decides which pool a node is in, from its labels."""

from dashboard.sources.kubernetes import wire

USUAL_LABELS = (
    "karpenter.sh/nodepool",
    "eks.amazonaws.com/nodegroup",
    "alpha.eksctl.io/nodegroup-name",
    "cloud.google.com/gke-nodepool",
    "kubernetes.azure.com/agentpool",
    "agentpool",
    "doks.digitalocean.com/node-pool",
    "kops.k8s.io/instancegroup",
)
DEFAULT_POOL = "default"


def pool_labels(chosen: str) -> tuple[str, ...]:
    return (chosen.strip(),) if chosen.strip() else USUAL_LABELS


def pool_of(node: wire.KubeNode, labels: tuple[str, ...]) -> str:
    return next(filter(None, map(node.metadata.labels.get, labels)), DEFAULT_POOL)
