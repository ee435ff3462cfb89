"""Works out how many pods of a workload that has not been submitted its namespace's quotas would admit."""

from collections import Counter
from collections.abc import Iterator

from dashboard.explain.reasons import usual
from dashboard.facts import BATCH, Explanation, Reason, Verdict
from dashboard.sources.base import Admission
from dashboard.sources.kubernetes import wire
from dashboard.sources.kubernetes.admission import ClusterObjects
from dashboard.sources.kubernetes.manifests import ManifestObject
from dashboard.sources.kubernetes.owners import kind_of
from dashboard.sources.kubernetes.quantities import amount_of
from dashboard.sources.kubernetes.quotas import amount_used, covers, figure_of, resource_of, usage_of
from dashboard.sources.kubernetes.resources import requested_by


class QuotaRoom:
    def __init__(self, cluster: ClusterObjects) -> None:
        self.cluster = cluster
        # The manifest's earlier workloads take this much, by namespace, quota and resource.
        self.taken: Counter[tuple[str, str, str]] = Counter()

    def admit(self, owner: ManifestObject, spec: wire.PodSpec, copies: int) -> Admission | None:
        """Returns the tightest quota's answer, or None if all the copies fit."""
        quotas = self.cluster.present(wire.ResourceQuota, owner.namespace).values()
        found = [each for quota in quotas if covers(quota, spec) for each in self.shortages(quota, owner, spec, copies)]
        return min(found, key=lambda each: (each.explanation.verdict is Verdict.CLEARS, each.copies), default=None)

    def shortages(
        self, quota: wire.ResourceQuota, owner: ManifestObject, spec: wire.PodSpec, copies: int
    ) -> Iterator[Admission]:
        usage, title = usage_of(spec), f"ResourceQuota {quota.metadata.name}"
        pods = self.cluster.present(wire.Pod, owner.namespace).values()
        holders = [pod for pod in pods if pod.status.phase not in ("Succeeded", "Failed") and covers(quota, pod.spec)]
        own = sum((Counter(usage_of(pod.spec)) for pod in holders if belongs_to(pod, owner)), Counter[str]())
        others = (pod for pod in holders if kind_of(pod.spec) == BATCH and not belongs_to(pod, owner))
        ending = sum((Counter(usage_of(pod.spec)) for pod in others), Counter[str]())
        for name, limit in quota.status.hard.items():
            if container := unsized_container(spec, name):
                detail = f"{title} limits {name}, which the container {container} does not give"
                yield Admission(0, usual(Reason.REJECTED, detail, "Give it, or add a LimitRange with a default."))
            if not (wanted := usage.get(name)):
                continue
            key, hard = (owner.namespace, quota.metadata.name, name), amount_of(resource_of(name), limit)
            used = max(amount_used(quota, name) + self.taken[key] - own[name], 0)
            admitted = min(max(hard - used, 0) // wanted, copies)
            self.taken[key] += admitted * wanted - own[name]
            if admitted < copies:
                takes_turns = kind_of(spec) == BATCH
                clears = hard - used + ending[name] >= wanted * (1 if takes_turns else copies)
                summary = (
                    f"Its quota is used up: {title} limits {name} to {figure_of(name, hard)}, "
                    f"each copy needs {figure_of(name, wanted)}, and other work has {figure_of(name, used)} in use."
                )
                outlook = "Clears as work in its namespace ends." if clears else "Waiting would not free enough."
                advice = (
                    f"{outlook} With the quota's {name} at {figure_of(name, used + wanted * copies)} it all fits now."
                )
                verdict = Verdict.CLEARS if clears else Verdict.NEEDS_ACTION
                yield Admission(admitted, Explanation(Reason.QUOTA, verdict, summary, advice))


def unsized_container(spec: wire.PodSpec, name: str) -> str:
    """A quota on CPU or memory admits only pods that give that amount. This returns a container that does not."""
    if resource_of(name) not in ("cpu", "memory") or spec.resources:
        return ""
    for container in (*spec.containers, *spec.init_containers):
        stated = container.resources.limits if name.startswith("limits.") else requested_by(container)
        if resource_of(name) not in stated:
            return container.name
    return ""


def belongs_to(pod: wire.Pod, owner: ManifestObject) -> bool:
    kind, name = owner.kind, owner.name
    if kind == "Deployment":
        kind, name = "ReplicaSet", f"{name}-{pod.metadata.labels.get('pod-template-hash')}"
    owners = [(each.kind, each.name) for each in pod.metadata.owner_references]
    return (kind, name) in (*owners, ("Pod", pod.metadata.name))
