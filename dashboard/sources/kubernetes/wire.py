"""Declares the fields of Kubernetes' objects that whywait reads. No others are parsed or stored.

So no environment, command or annotation ever gets past the decoder. The API server leaves empty fields out.
"""

from datetime import datetime

from msgspec import Struct, field

Quantity = str | int | float  # The API server sends text, and a manifest may have a number.
Quantities = dict[str, Quantity]


def seconds(stamp: datetime | None) -> float | None:
    """Returns a time in Unix seconds, or None if it was never set, which a container runtime writes as 1970."""
    return stamp.timestamp() if stamp and 1970 < stamp.year < 3000 else None


class KubeStruct(Struct, frozen=True, gc=False, rename="camel", omit_defaults=True):
    pass


class OwnerReference(KubeStruct, frozen=True):
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False


class ObjectMeta(KubeStruct, frozen=True):
    name: str = ""
    generate_name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    deletion_grace_period_seconds: int = 0
    labels: dict[str, str] = {}
    owner_references: tuple[OwnerReference, ...] = ()


class KubeObject(KubeStruct, frozen=True):
    metadata: ObjectMeta = ObjectMeta()


class KubeCondition(KubeStruct, frozen=True):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None


def condition(conditions: tuple[KubeCondition, ...], name: str, status: str = "True") -> KubeCondition | None:
    return next((each for each in conditions if each.type == name and each.status == status), None)


class SelectorRequirement(KubeStruct, frozen=True):
    key: str = ""
    operator: str = ""
    values: tuple[str, ...] = ()


class LabelSelector(KubeStruct, frozen=True):
    match_labels: dict[str, str] = {}
    match_expressions: tuple[SelectorRequirement, ...] = ()


class NodeSelectorTerm(KubeStruct, frozen=True):
    match_expressions: tuple[SelectorRequirement, ...] = ()
    match_fields: tuple[SelectorRequirement, ...] = ()


class NodeSelector(KubeStruct, frozen=True):
    node_selector_terms: tuple[NodeSelectorTerm, ...] = ()


class Taint(KubeStruct, frozen=True):
    key: str = ""
    value: str = ""
    effect: str = ""
    time_added: datetime | None = None


class KubeNodeSpec(KubeStruct, frozen=True):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class KubeNodeStatus(KubeStruct, frozen=True):
    allocatable: Quantities = {}
    conditions: tuple[KubeCondition, ...] = ()


class KubeNode(KubeObject, frozen=True):
    spec: KubeNodeSpec = KubeNodeSpec()
    status: KubeNodeStatus = KubeNodeStatus()


class ResourceRequirements(KubeStruct, frozen=True):
    requests: Quantities = {}
    limits: Quantities = {}


class ContainerPort(KubeStruct, frozen=True):
    container_port: int = 0
    host_port: int = 0
    host_ip: str = field(default="", name="hostIP")
    protocol: str = "TCP"


class PodContainer(KubeStruct, frozen=True):
    name: str = ""
    resources: ResourceRequirements = ResourceRequirements()
    ports: tuple[ContainerPort, ...] = ()
    restart_policy: str = ""  # An init container with `Always` is a sidecar.


class Toleration(KubeStruct, frozen=True):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""
    toleration_seconds: int | None = None


class NodeAffinity(KubeStruct, frozen=True):
    required: NodeSelector | None = field(default=None, name="requiredDuringSchedulingIgnoredDuringExecution")


class PodAffinityTerm(KubeStruct, frozen=True):
    topology_key: str = ""
    label_selector: LabelSelector | None = None
    namespaces: tuple[str, ...] = ()
    namespace_selector: LabelSelector | None = None
    match_label_keys: tuple[str, ...] = ()
    mismatch_label_keys: tuple[str, ...] = ()


class PodAffinity(KubeStruct, frozen=True):
    required: tuple[PodAffinityTerm, ...] = field(default=(), name="requiredDuringSchedulingIgnoredDuringExecution")


class Affinity(KubeStruct, frozen=True):
    node_affinity: NodeAffinity = NodeAffinity()
    pod_affinity: PodAffinity = PodAffinity()
    pod_anti_affinity: PodAffinity = PodAffinity()


class SpreadConstraint(KubeStruct, frozen=True):
    max_skew: int = 1
    topology_key: str = ""
    when_unsatisfiable: str = "DoNotSchedule"
    label_selector: LabelSelector | None = None
    min_domains: int | None = None
    node_affinity_policy: str = "Honor"
    node_taints_policy: str = "Ignore"
    match_label_keys: tuple[str, ...] = ()


class ClaimSource(KubeStruct, frozen=True):
    claim_name: str = ""


class PodVolume(KubeStruct, frozen=True):
    name: str = ""
    persistent_volume_claim: ClaimSource | None = None
    ephemeral: KubeStruct | None = None  # Its claim is named after the pod and the volume.


class NamedReference(KubeStruct, frozen=True):
    name: str = ""


class PodSpec(KubeStruct, frozen=True):
    node_name: str = ""
    containers: tuple[PodContainer, ...] = ()
    init_containers: tuple[PodContainer, ...] = ()
    resources: ResourceRequirements | None = None
    overhead: Quantities | None = None
    node_selector: dict[str, str] | None = None
    affinity: Affinity = Affinity()
    tolerations: tuple[Toleration, ...] = ()
    topology_spread_constraints: tuple[SpreadConstraint, ...] = ()
    volumes: tuple[PodVolume, ...] = ()
    resource_claims: tuple[NamedReference, ...] = ()
    scheduling_gates: tuple[NamedReference, ...] = ()
    scheduler_name: str = "default-scheduler"
    host_network: bool = False
    priority: int | None = None
    priority_class_name: str = ""
    preemption_policy: str = ""
    runtime_class_name: str = ""
    restart_policy: str = "Always"
    active_deadline_seconds: int | None = None


class ContainerWaiting(KubeStruct, frozen=True):
    reason: str = ""
    message: str = ""


class ContainerRunning(KubeStruct, frozen=True):
    started_at: datetime | None = None


class ContainerTerminated(KubeStruct, frozen=True):
    exit_code: int = 0
    signal: int = 0
    reason: str = ""
    message: str = ""  # Unless the container could not be started, this is its own output.
    started_at: datetime | None = None
    finished_at: datetime | None = None


class ContainerState(KubeStruct, frozen=True):
    waiting: ContainerWaiting | None = None
    running: ContainerRunning | None = None
    terminated: ContainerTerminated | None = None


class ContainerStatus(KubeStruct, frozen=True):
    name: str = ""
    image: str = ""
    state: ContainerState = ContainerState()
    last_state: ContainerState = ContainerState()
    restart_count: int = 0
    ready: bool = False
    started: bool | None = None
    # While a pod is resized in place, these differ from its spec.
    allocated_resources: Quantities | None = None
    resources: ResourceRequirements | None = None


class PodStatus(KubeStruct, frozen=True):
    phase: str = "Pending"
    reason: str = ""
    message: str = ""
    conditions: tuple[KubeCondition, ...] = ()
    nominated_node_name: str = ""
    start_time: datetime | None = None
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()


class Pod(KubeObject, frozen=True):
    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()


class VolumeClaimSpec(KubeStruct, frozen=True):
    access_modes: tuple[str, ...] = ()
    storage_class_name: str | None = None
    volume_name: str = ""
    volume_mode: str = "Filesystem"
    selector: LabelSelector | None = None
    resources: ResourceRequirements = ResourceRequirements()


class PhaseStatus(KubeStruct, frozen=True):
    phase: str = ""


class PersistentVolumeClaim(KubeObject, frozen=True):
    spec: VolumeClaimSpec = VolumeClaimSpec()
    status: PhaseStatus = PhaseStatus()


class ObjectReference(KubeStruct, frozen=True):
    kind: str = ""
    namespace: str = ""
    name: str = ""
    uid: str = ""
    field_path: str = ""


class VolumeNodeAffinity(KubeStruct, frozen=True):
    required: NodeSelector | None = None


class PersistentVolumeSpec(KubeStruct, frozen=True):
    capacity: Quantities = {}
    access_modes: tuple[str, ...] = ()
    storage_class_name: str = ""
    volume_mode: str = "Filesystem"
    claim_ref: ObjectReference | None = None
    node_affinity: VolumeNodeAffinity = VolumeNodeAffinity()


class PersistentVolume(KubeObject, frozen=True):
    spec: PersistentVolumeSpec = PersistentVolumeSpec()
    status: PhaseStatus = PhaseStatus()


class TopologyTerm(KubeStruct, frozen=True):
    match_label_expressions: tuple[SelectorRequirement, ...] = ()  # These have no operator, and mean `In`.


class StorageClass(KubeObject, frozen=True):
    provisioner: str = ""
    volume_binding_mode: str = "Immediate"
    allowed_topologies: tuple[TopologyTerm, ...] = ()


class KubeNamespace(KubeObject, frozen=True):
    pass


class QuotaScope(KubeStruct, frozen=True):
    scope_name: str = ""
    operator: str = "Exists"
    values: tuple[str, ...] = ()


class QuotaScopeSelector(KubeStruct, frozen=True):
    match_expressions: tuple[QuotaScope, ...] = ()


class QuotaSpec(KubeStruct, frozen=True):
    scopes: tuple[str, ...] = ()
    scope_selector: QuotaScopeSelector = QuotaScopeSelector()


class QuotaStatus(KubeStruct, frozen=True):
    hard: Quantities = {}
    used: Quantities = {}


class ResourceQuota(KubeObject, frozen=True):
    spec: QuotaSpec = QuotaSpec()
    status: QuotaStatus = QuotaStatus()


class EventSeries(KubeStruct, frozen=True):
    count: int = 0
    last_observed_time: datetime | None = None


class KubeEvent(KubeObject, frozen=True):
    involved_object: ObjectReference = ObjectReference()
    type: str = ""
    reason: str = ""
    message: str = ""
    count: int = 1
    first_timestamp: datetime | None = None
    last_timestamp: datetime | None = None
    event_time: datetime | None = None
    series: EventSeries | None = None


class PodTemplate(KubeObject, frozen=True):
    spec: PodSpec = PodSpec()


class RollingUpdate(KubeStruct, frozen=True):
    partition: int = 0


class PodUpdateStrategy(KubeStruct, frozen=True):
    type: str = ""
    rolling_update: RollingUpdate = RollingUpdate()


class WorkloadSpec(KubeStruct, frozen=True):
    template: PodTemplate = PodTemplate()
    update_strategy: PodUpdateStrategy = PodUpdateStrategy()
    replicas: int = 1
    paused: bool = False  # Only a Deployment has this.
    pod_management_policy: str = ""  # Only a StatefulSet has this and the next.
    volume_claim_templates: tuple[PersistentVolumeClaim, ...] = ()
    parallelism: int = 1  # Only a Job has this and the rest.
    completions: int | None = None
    suspend: bool = False
    backoff_limit: int = 6
    managed_by: str = ""


class UncountedPods(KubeStruct, frozen=True):
    succeeded: tuple[str, ...] = ()
    failed: tuple[str, ...] = ()


class WorkloadStatus(KubeStruct, frozen=True):
    conditions: tuple[KubeCondition, ...] = ()
    observed_generation: int = 0
    replicas: int = 0
    updated_replicas: int = 0
    available_replicas: int = 0
    desired_number_scheduled: int = 0  # Only a DaemonSet has this and the next two.
    updated_number_scheduled: int = 0
    number_available: int = 0
    active: int = 0  # Only a Job has this and the rest.
    succeeded: int = 0
    failed: int = 0
    failed_indexes: str = ""
    uncounted_terminated_pods: UncountedPods = UncountedPods()
    start_time: datetime | None = None
    completion_time: datetime | None = None


class Workload(KubeObject, frozen=True):
    """Stands for a Deployment, ReplicaSet, StatefulSet, DaemonSet or Job."""

    spec: WorkloadSpec = WorkloadSpec()
    status: WorkloadStatus = WorkloadStatus()


class ApiResource(Struct, frozen=True):
    """Describes one collection that whywait lists and watches."""

    name: str
    kind: str  # The items of a list do not say their kind.
    group_version: str
    type: type[KubeObject]

    @property
    def root(self) -> str:
        return f"/apis/{self.group_version}" if "/" in self.group_version else f"/api/{self.group_version}"


RESOURCES = {
    resource.name: resource
    for resource in (
        ApiResource("namespaces", "Namespace", "v1", KubeNamespace),
        ApiResource("nodes", "Node", "v1", KubeNode),
        ApiResource("storageclasses", "StorageClass", "storage.k8s.io/v1", StorageClass),
        ApiResource("persistentvolumes", "PersistentVolume", "v1", PersistentVolume),
        ApiResource("persistentvolumeclaims", "PersistentVolumeClaim", "v1", PersistentVolumeClaim),
        ApiResource("resourcequotas", "ResourceQuota", "v1", ResourceQuota),
        ApiResource("deployments", "Deployment", "apps/v1", Workload),
        ApiResource("replicasets", "ReplicaSet", "apps/v1", Workload),
        ApiResource("statefulsets", "StatefulSet", "apps/v1", Workload),
        ApiResource("daemonsets", "DaemonSet", "apps/v1", Workload),
        ApiResource("jobs", "Job", "batch/v1", Workload),
        ApiResource("events", "Event", "v1", KubeEvent),
        ApiResource("pods", "Pod", "v1", Pod),
    )
}
