"""Finds the work that a pod or a workload belongs to, which is its topmost owner."""

from collections.abc import Callable
from typing import NamedTuple

from dashboard.facts import BATCH, SERVICE, WorkKey
from dashboard.sources.kubernetes import wire

WORKLOAD_KINDS = frozenset(each.kind for each in wire.RESOURCES.values() if each.type is wire.Workload)
# Each of these custom owners has one above it, whose kind is given here and whose name is in this label of the pod.
LABELLED_OWNERS = {
    "EphemeralRunner": ("autoscalingrunnerset", "actions.github.com/scale-set-name"),
    "TaskRun": ("pipelinerun", "tekton.dev/pipelineRun"),
}
LONGEST_CHAIN = 10  # Nothing stops objects from owning each other in a circle.


class Lineage(NamedTuple):
    work: WorkKey
    parent: str = ""
    complete: bool = True  # Otherwise an owner of a kind that whywait watches has not been seen.


def owner_of(meta: wire.ObjectMeta) -> wire.OwnerReference | None:
    owners = meta.owner_references
    return next((owner for owner in owners if owner.controller), owners[0] if owners else None)


def lineage_of(
    kind: str, meta: wire.ObjectMeta, find: Callable[[wire.OwnerReference], wire.ObjectMeta | None]
) -> Lineage:
    """Follows owners for as long as `find` knows them. One that it does not know, such as a custom one, is the top."""
    for _ in range(LONGEST_CHAIN):
        owner = owner_of(meta)
        if owner is None:
            break
        if (kind, owner.kind) == ("Job", "CronJob"):
            return Lineage(WorkKey(meta.namespace, meta.name, "job"), owner.name)
        if (found := find(owner)) is None:
            return Lineage(unseen_owner(owner, meta), complete=owner.kind not in WORKLOAD_KINDS)
        kind, meta = owner.kind, found
    return Lineage(WorkKey(meta.namespace, meta.name, kind.lower()))


def unseen_owner(owner: wire.OwnerReference, owned: wire.ObjectMeta) -> WorkKey:
    """A deleted Deployment's pods outlive its ReplicaSet, whose name is the Deployment's and the pods' hash."""
    suffix = f"-{owned.labels.get('pod-template-hash')}"
    if owner.kind == "ReplicaSet" and owner.name.endswith(suffix):
        return WorkKey(owned.namespace, owner.name.removesuffix(suffix), "deployment")
    kind, label = LABELLED_OWNERS.get(owner.kind, ("", ""))
    if name := owned.labels.get(label):
        return WorkKey(owned.namespace, name, kind)
    return WorkKey(owned.namespace, owner.name, owner.kind.lower())


def kind_of(spec: wire.PodSpec) -> str:
    """Says whether a pod ends by itself. A Job's pods cannot restart `Always`, and the other workloads' must."""
    return SERVICE if spec.restart_policy == "Always" and spec.active_deadline_seconds is None else BATCH
