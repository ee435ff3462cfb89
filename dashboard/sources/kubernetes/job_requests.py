"""Works out what the workloads of a manifest would ask for, with all that Kubernetes adds to their pods."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from dashboard.explain.reasons import usual
from dashboard.facts import Need, Reason, Verdict, WorkKey
from dashboard.sources.base import Admission, GroupRequest, InvalidJob, JobRequest, JobText, Settings
from dashboard.sources.kubernetes import admission, wire
from dashboard.sources.kubernetes.admission import ClusterObjects, MarkedStorageClass
from dashboard.sources.kubernetes.api import reader
from dashboard.sources.kubernetes.manifests import ManifestObject, objects_in
from dashboard.sources.kubernetes.needs import NeedBuilder
from dashboard.sources.kubernetes.owners import kind_of
from dashboard.sources.kubernetes.quota_room import QuotaRoom
from dashboard.sources.kubernetes.selectors import NODE_NAME, node_rule
from dashboard.sources.kubernetes.volumes import claim_names
from dashboard.wording import listed

KINDS = ("Pod", "Deployment", "StatefulSet", "DaemonSet", "Job", "CronJob", "ReplicaSet", "ReplicationController")
GROUPS = ("", "apps", "batch", "extensions")
MOST_WORKLOADS, MOST_NAMESPACES, MOST_COPIES = 500, 20, 2**31
NEW = "(new)"  # No pod has a label with this value, so it stands for a hash or id that is yet to be made.
DAEMON_TOLERATIONS = (
    *(
        wire.Toleration(f"node.kubernetes.io/{name}", "Exists", "", "NoExecute")
        for name in ("not-ready", "unreachable")
    ),
    *(
        wire.Toleration(f"node.kubernetes.io/{name}", "Exists", "", "NoSchedule")
        for name in ("disk-pressure", "memory-pressure", "pid-pressure", "unschedulable")
    ),
)
SURGE = "A rolling update first needs room for one more pod, because its maxUnavailable comes to 0."


class RolloutBounds(wire.KubeStruct, frozen=True):
    max_unavailable: int | str = "25%"
    max_surge: int | str = "25%"


class DeploymentStrategy(wire.KubeStruct, frozen=True):
    type: str = "RollingUpdate"
    rolling_update: RolloutBounds = RolloutBounds()


def read_job(settings: Settings, text: JobText) -> JobRequest:
    if text.variables or any(each.strip() for each in text.variable_files):
        raise InvalidJob("Variables apply only to Nomad's HCL.")
    objects = objects_in(text.content, text.namespace)
    # As with kubectl, the last of two objects with one name is what the cluster ends up with.
    workloads = list({(each.namespace, str(each)): each for each in objects if is_workload(each)}.values())
    skipped = [each for each in objects if has_pods(each) and not is_workload(each)]
    if misspelt := next((each for each in skipped if api_group(each).lower() in GROUPS), None):
        raise InvalidJob(f"{misspelt} is not valid: Kubernetes has no such kind in its apiVersion. Letter case counts.")
    if not workloads:
        found = listed(list(dict.fromkeys(each.kind[:60] for each in objects)), 5) or "nothing"
        raise InvalidJob(f"The manifest has {found}, and no {listed(KINDS[:6], 6, 'or')} to check.")
    if len(workloads) > MOST_WORKLOADS or len({each.namespace for each in workloads}) > MOST_NAMESPACES:
        raise InvalidJob(f"A manifest may have {MOST_WORKLOADS} workloads, in {MOST_NAMESPACES} namespaces.")
    plans = [plan_of(each) for each in workloads]
    with reader(settings) as get:
        manifest = ManifestReader(ClusterObjects(get, objects))
        groups = tuple(map(manifest.group_of, workloads, plans))
    if skipped:
        note = f"whywait cannot check {listed(list(map(str, skipped)))}, whose pods are not counted."
        groups = (groups[0]._replace(notes=(*groups[0].notes, note)), *groups[1:])
    first = workloads[0]
    return JobRequest(first.namespace, first.name, groups, canary_note=SURGE, without_canary="maxUnavailable: 1")


def is_workload(thing: ManifestObject) -> bool:
    """Other projects define kinds of the same names, such as Volcano's Job."""
    return thing.kind in KINDS and api_group(thing) in GROUPS


def api_group(thing: ManifestObject) -> str:
    return str(thing.fields.get("apiVersion", "")).rpartition("/")[0]


def has_pods(thing: ManifestObject) -> bool:
    spec = thing.fields.get("spec")
    return isinstance(spec, dict) and not spec.keys().isdisjoint(("containers", "template", "jobTemplate"))


def plan_of(owner: ManifestObject) -> wire.WorkloadSpec:
    if owner.kind == "Pod":
        plan = wire.WorkloadSpec(owner.read(wire.PodTemplate))
    elif owner.kind == "CronJob":
        plan = owner.read(wire.WorkloadSpec, "spec", "jobTemplate", "spec")
    else:
        plan = owner.read(wire.WorkloadSpec, "spec")
    admission.validate(plan.template.spec, owner)
    if not all(0 <= count < MOST_COPIES for count in (plan.replicas, plan.parallelism, plan.completions or 0)):
        raise InvalidJob(f"{owner} is not valid: its number of pods is negative or too large.")
    return plan


def copies_of(kind: str, plan: wire.WorkloadSpec) -> int:
    if kind in ("Job", "CronJob"):
        return plan.parallelism if plan.completions is None else min(plan.parallelism, plan.completions)
    return 1 if kind in ("Pod", "DaemonSet") else plan.replicas


def pod_of(owner: ManifestObject, plan: wire.WorkloadSpec) -> wire.Pod:
    """Returns a pod as the workload's controller would submit it."""
    spec, labels = plan.template.spec, plan.template.metadata.labels
    if owner.kind == "Deployment":
        labels = labels | {"pod-template-hash": NEW}
    elif owner.kind in ("StatefulSet", "DaemonSet"):
        labels = labels | {"controller-revision-hash": NEW}
    elif owner.kind in ("Job", "CronJob"):
        own = {"job-name": owner.name if owner.kind == "Job" else NEW, "controller-uid": NEW}
        labels = labels | own | {f"batch.kubernetes.io/{key}": value for key, value in own.items()}
        spec = replace(spec, restart_policy="Never")
    tolerations = spec.tolerations
    if owner.kind == "DaemonSet":
        on_host = wire.Toleration("node.kubernetes.io/network-unavailable", "Exists", "", "NoSchedule")
        tolerations += DAEMON_TOLERATIONS + (on_host,) * spec.host_network
    if spec.node_name:  # It passes the scheduler by, and the kubelet minds only taints that evict.
        tolerations += (wire.Toleration("", "Exists", "", "NoSchedule"),)
    metadata = wire.ObjectMeta(name=owner.name, namespace=owner.namespace, labels=labels)
    return wire.Pod(metadata, replace(spec, tolerations=tolerations))


def needs_spare_pod(owner: ManifestObject, replicas: int) -> bool:
    if owner.kind != "Deployment":
        return False
    strategy = owner.read(DeploymentStrategy, "spec", "strategy")
    unavailable, surge = str(strategy.rolling_update.max_unavailable), str(strategy.rolling_update.max_surge)
    share = re.fullmatch(r"(\d{1,3})%", unavailable, re.A)
    none_unavailable = int(share[1]) * replicas < 100 if share else unavailable == "0"
    return strategy.type != "Recreate" and none_unavailable and surge not in ("0", "0%")


class ManifestReader:
    def __init__(self, cluster: ClusterObjects) -> None:
        self.cluster, self.quotas = cluster, QuotaRoom(cluster)
        self.needs = NeedBuilder(all_labels=True)
        self.needs.namespaces = cluster.named(wire.KubeNamespace)

    def group_of(self, owner: ManifestObject, plan: wire.WorkloadSpec) -> GroupRequest:
        pod, copies = pod_of(owner, plan), copies_of(owner.kind, plan)
        pod = replace(pod, spec=admission.with_defaults(pod.spec, owner.namespace, self.cluster))
        need, notes = self.need_of(pod, plan)
        if pod.spec.node_name:
            need = replace(need, rules=(*need.rules, node_rule(NODE_NAME, "In", [pod.spec.node_name])), peers=())
        admitted = self.admitted(owner, plan, pod, copies) if copies else None
        return GroupRequest(
            owner.kind.lower(),
            need,
            copies,
            kind_of(pod.spec),
            per_node=owner.kind == "DaemonSet",
            canaries=int(needs_spare_pod(owner, copies)),
            work=WorkKey(owner.namespace, owner.name, owner.kind.lower()),
            preempts=not pod.spec.node_name,
            admission=admitted,
            notes=(*notes, *self.notes_on(owner, pod, need)),
        )

    def admitted(self, owner: ManifestObject, plan: wire.WorkloadSpec, pod: wire.Pod, copies: int) -> Admission | None:
        if plan.suspend or (owner.kind == "CronJob" and owner.read(wire.WorkloadSpec, "spec").suspend):
            return Admission(0, usual(Reason.PAUSED, "it is suspended", "Set suspend: false."))
        if plan.paused:
            return Admission(0, usual(Reason.PAUSED, "its rollout is paused", "Set paused: false."))
        if refusal := admission.refusal_of(pod.spec, owner.namespace, self.cluster):
            return Admission(0, refusal)
        if gates := [gate.name for gate in pod.spec.scheduling_gates]:
            detail = f"its pods would be held by the scheduling gate {listed(gates)}"
            return Admission(0, usual(Reason.PAUSED, detail, "Remove the gate, unless a controller lifts it."))
        return self.quotas.admit(owner, pod.spec, copies)

    def need_of(self, pod: wire.Pod, plan: wire.WorkloadSpec) -> tuple[Need, list[str]]:
        """Returns a pod's need, with notes on the claims that it leaves out."""
        namespace, notes = pod.metadata.namespace, []
        volumes = [volume for volume in pod.spec.volumes if volume.ephemeral is None]
        if len(volumes) < len(pod.spec.volumes):
            notes.append("Its ephemeral volumes are not counted.")
        if not (any(claim_names(pod)) or plan.volume_claim_templates):
            return self.needs.need_of(pod), notes
        present = self.cluster.present(wire.PersistentVolumeClaim, namespace)
        new = self.cluster.added(wire.PersistentVolumeClaim, namespace)
        for template in plan.volume_claim_templates:
            name = f"{template.metadata.name}-{pod.metadata.name}-0"
            if name in present and plan.replicas > 1:
                notes.append(f"Each pod has its own claim {template.metadata.name}, whose volume is not counted.")
            else:
                new[name] = replace(template, metadata=wire.ObjectMeta(name=name, namespace=namespace))
                volumes.append(wire.PodVolume(name, wire.ClaimSource(name)))
        self.stock_storage(namespace, new, present)
        need = self.needs.need_of(replace(pod, spec=replace(pod.spec, volumes=tuple(volumes))))
        # A claim that is only now created is bound in the ordinary course, if anything can bind it.
        made = {f"the volume claim {name}" for name in new.keys() - present.keys()}
        blockers = (each for each in need.blockers if each.verdict is Verdict.NEEDS_ACTION or each.wanted not in made)
        return replace(need, blockers=tuple(blockers)), notes

    def stock_storage(
        self, namespace: str, new: dict[str, wire.PersistentVolumeClaim], present: dict[str, wire.PersistentVolumeClaim]
    ) -> None:
        cluster, storage = self.cluster, self.needs.storage
        classes = cluster.named(MarkedStorageClass)
        default = next((name for name, each in classes.items() if each.metadata.annotations.is_default == "true"), None)
        storage.classes = dict(classes)
        added = cluster.added(wire.PersistentVolume).items()
        available = {name: replace(volume, status=wire.PhaseStatus("Available")) for name, volume in added}
        storage.volumes = available | cluster.present(wire.PersistentVolume)
        for name, claim in new.items():
            if claim.spec.storage_class_name is None:
                new[name] = replace(claim, spec=replace(claim.spec, storage_class_name=default))
        storage.claims[namespace] = new | present

    def notes_on(self, owner: ManifestObject, pod: wire.Pod, need: Need) -> Iterator[str]:
        if owner.kind == "CronJob":
            yield "This is for one run of it."
        if pod.spec.scheduler_name not in ("", "default-scheduler"):
            yield f"It names the scheduler {pod.spec.scheduler_name}, which is taken to run and to use the usual rules."
        if need.unchecked:
            yield f"whywait cannot evaluate {listed(need.unchecked)}, so it may fit fewer nodes."
        if unseen := sorted(self.cluster.unseen):
            yield f"whywait may not list {listed(unseen, joint='or')} objects, so what they add is not counted."
