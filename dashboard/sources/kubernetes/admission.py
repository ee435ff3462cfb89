"""Does to a pod that has not been submitted what the API server would: fills in its defaults, or refuses it."""

import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import msgspec
from msgspec import field
from msgspec.structs import replace

from dashboard.explain.reasons import usual
from dashboard.facts import Explanation, Reason
from dashboard.sources.base import InvalidJob, Unreachable
from dashboard.sources.kubernetes import wire
from dashboard.sources.kubernetes.api import Forbidden
from dashboard.sources.kubernetes.manifests import ManifestObject
from dashboard.sources.kubernetes.quantities import thousandths
from dashboard.sources.kubernetes.resources import read, requested_by
from dashboard.sources.kubernetes.volumes import near_name
from dashboard.wording import clipped, listed

T = TypeVar("T", bound=wire.KubeObject)
NAMESPACE = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")
SET_OPERATORS = ("In", "NotIn", "Exists", "DoesNotExist")


class LimitRangeItem(wire.KubeStruct, frozen=True):
    type: str = ""
    default: wire.Quantities = {}
    default_request: wire.Quantities = {}
    most: wire.Quantities = field(default={}, name="max")
    least: wire.Quantities = field(default={}, name="min")


class LimitRangeSpec(wire.KubeStruct, frozen=True):
    limits: tuple[LimitRangeItem, ...] = ()


class LimitRange(wire.KubeObject, frozen=True):
    spec: LimitRangeSpec = LimitRangeSpec()


class PriorityClass(wire.KubeObject, frozen=True):
    value: int = 0
    global_default: bool = False
    preemption_policy: str = ""


class RuntimeOverhead(wire.KubeStruct, frozen=True):
    pod_fixed: wire.Quantities | None = None


class RuntimeScheduling(wire.KubeStruct, frozen=True):
    node_selector: dict[str, str] = {}
    tolerations: tuple[wire.Toleration, ...] = ()


class RuntimeClass(wire.KubeObject, frozen=True):
    overhead: RuntimeOverhead = RuntimeOverhead()
    scheduling: RuntimeScheduling = RuntimeScheduling()


class DefaultMark(wire.KubeStruct, frozen=True):
    is_default: str = field(default="", name="storageclass.kubernetes.io/is-default-class")


class MarkedMeta(wire.ObjectMeta, frozen=True):
    annotations: DefaultMark = DefaultMark()


class MarkedStorageClass(wire.StorageClass, frozen=True):
    metadata: MarkedMeta = MarkedMeta()


# Each model maps to its kind, and to the path that lists it. `{}` stands for a namespace.
COLLECTIONS: dict[type[wire.KubeObject], tuple[str, str]] = {
    wire.KubeNamespace: ("Namespace", "/api/v1/namespaces"),
    wire.PersistentVolume: ("PersistentVolume", "/api/v1/persistentvolumes"),
    wire.PersistentVolumeClaim: ("PersistentVolumeClaim", "/api/v1/namespaces/{}/persistentvolumeclaims"),
    wire.ResourceQuota: ("ResourceQuota", "/api/v1/namespaces/{}/resourcequotas"),
    wire.Pod: ("Pod", "/api/v1/namespaces/{}/pods"),
    LimitRange: ("LimitRange", "/api/v1/namespaces/{}/limitranges"),
    MarkedStorageClass: ("StorageClass", "/apis/storage.k8s.io/v1/storageclasses"),
    PriorityClass: ("PriorityClass", "/apis/scheduling.k8s.io/v1/priorityclasses"),
    RuntimeClass: ("RuntimeClass", "/apis/node.k8s.io/v1/runtimeclasses"),
}
OPTIONAL = (LimitRange, PriorityClass, RuntimeClass)  # The source can be followed without the right to list these.


class ClusterObjects:
    """Lists the cluster's objects when they are first asked for, together with those that the manifest would add."""

    def __init__(self, get: Callable[..., bytes | None], objects: list[ManifestObject]) -> None:
        self.get, self.objects = get, objects
        self.lists: dict[str, dict[str, Any]] = {}
        self.unseen: set[str] = set()  # whywait may not list these kinds.

    def present(self, model: type[T], namespace: str = "") -> dict[str, T]:
        kind, path = COLLECTIONS[model][0], COLLECTIONS[model][1].format(namespace)
        if path not in self.lists:
            listing = msgspec.defstruct("Listing", [("items", list[model] | None, None)])  # type: ignore[valid-type]
            try:
                found: Any = msgspec.json.decode(self.get(path, resourceVersion="0") or b"{}", type=listing)
                self.lists[path] = {each.metadata.name: each for each in found.items or ()}
            except msgspec.DecodeError:
                raise Unreachable(f"Kubernetes' answer to {path} cannot be read.") from None
            except Forbidden:
                if model not in OPTIONAL:
                    raise
                self.lists[path] = {}
                self.unseen.add(kind)
        return self.lists[path]

    def added(self, model: type[T], namespace: str = "") -> dict[str, T]:
        own = (
            each for each in self.objects if each.kind == COLLECTIONS[model][0] and namespace in ("", each.namespace)
        )
        return {each.name: each.read(model) for each in own}

    def named(self, model: type[T], namespace: str = "") -> dict[str, T]:
        return self.present(model, namespace) | self.added(model, namespace)


def validate(spec: wire.PodSpec, owner: ManifestObject) -> None:
    """Raises `InvalidJob` for the mistakes that would otherwise give a wrong answer."""
    if problem := next(problems_of(spec, owner), None):
        raise InvalidJob(f"{owner} is not valid: {problem}.")


def problems_of(spec: wire.PodSpec, owner: ManifestObject) -> Iterator[str]:
    if not owner.name:
        yield "it has no metadata.name"
    if not NAMESPACE.fullmatch(owner.namespace):
        yield f"{clipped(owner.namespace, 70)} cannot be a namespace's name"
    if not spec.containers:
        yield "its pod has no containers"
    for resources in (*(each.resources for each in (*spec.containers, *spec.init_containers)), spec.resources):
        for name, quantity in (*resources.requests.items(), *resources.limits.items()) if resources else ():
            if thousandths(quantity) is None:
                yield f"{clipped(f'{name}: {quantity}', 100)} is not a quantity such as 500m, 2 or 512Mi"
            if name not in ("cpu", "memory", "ephemeral-storage") and not re.search("^hugepages-|/", name):
                yield f"{clipped(name, 100)} is not a resource such as cpu, memory or nvidia.com/gpu"
    affinity = spec.affinity
    node_terms = affinity.node_affinity.required.node_selector_terms if affinity.node_affinity.required else ()
    tests = [(test, ("Gt", "Lt")) for term in node_terms for test in (*term.match_expressions, *term.match_fields)]
    peer_terms = (*affinity.pod_affinity.required, *affinity.pod_anti_affinity.required)
    selectors = [term.label_selector for term in peer_terms] + [term.namespace_selector for term in peer_terms]
    selectors += [spread.label_selector for spread in spec.topology_spread_constraints]
    for test, more in (*tests, *((test, ()) for each in selectors if each for test in each.match_expressions)):
        if test.operator not in (operators := (*SET_OPERATORS, *more)):
            yield f'the operator "{clipped(test.operator, 40)}" is not {listed(operators, 6, "or")}'
    if any(each.operator not in ("", "Equal", "Exists") for each in spec.tolerations):
        yield "a toleration's operator must be Equal or Exists"
    for spread in spec.topology_spread_constraints:
        if not (0 < spread.max_skew < 2**31 and spread.when_unsatisfiable in ("DoNotSchedule", "ScheduleAnyway")):
            yield "a topology spread needs a maxSkew of 1 or more, and DoNotSchedule or ScheduleAnyway"


def with_defaults(spec: wire.PodSpec, namespace: str, cluster: ClusterObjects) -> wire.PodSpec:
    for item in container_limits(namespace, cluster):
        containers, first = (tuple(limited(c, item) for c in part) for part in (spec.containers, spec.init_containers))
        spec = replace(spec, containers=containers, init_containers=first)
    classes = cluster.named(PriorityClass)
    usual_class = min((each for each in classes.values() if each.global_default), key=lambda c: c.value, default=None)
    if priority := classes.get(spec.priority_class_name) if spec.priority_class_name else usual_class:
        name, policy = priority.metadata.name, priority.preemption_policy
        spec = replace(spec, priority=priority.value, priority_class_name=name, preemption_policy=policy)
    if spec.runtime_class_name and (runtime := cluster.named(RuntimeClass).get(spec.runtime_class_name)):
        spec = replace(
            spec,
            overhead=runtime.overhead.pod_fixed,
            node_selector=runtime.scheduling.node_selector | (spec.node_selector or {}),
            tolerations=spec.tolerations + runtime.scheduling.tolerations,
        )
    return spec


def container_limits(namespace: str, cluster: ClusterObjects) -> list[LimitRangeItem]:
    ranges = cluster.named(LimitRange, namespace).values()
    return [item for each in ranges for item in each.spec.limits if item.type == "Container"]


def limited(container: wire.PodContainer, item: LimitRangeItem) -> wire.PodContainer:
    own, limits = container.resources, item.most | item.default
    requests = item.least | limits | item.default_request | own.limits | own.requests
    return replace(container, resources=wire.ResourceRequirements(requests, limits | own.limits))


def refusal_of(spec: wire.PodSpec, namespace: str, cluster: ClusterObjects) -> Explanation | None:
    """Takes a spec that has its defaults."""
    names: list[tuple[type[wire.KubeObject], str]] = [
        (wire.KubeNamespace, namespace),
        (PriorityClass, spec.priority_class_name),
        (RuntimeClass, spec.runtime_class_name),
    ]
    for model, name in names:
        kind = COLLECTIONS[model][0]
        if name and name not in (known := cluster.named(model)) and kind not in cluster.unseen:
            # The names of other namespaces may be other teams'.
            hint = "" if model is wire.KubeNamespace else near_name(name, frozenset(known))
            return usual(Reason.REJECTED, f"there is no {kind} named {name}", f"Create it, or correct the name.{hint}")
    for container in (*spec.containers, *spec.init_containers):
        if problem := next(amount_problems(container, container_limits(namespace, cluster)), None):
            return usual(Reason.REJECTED, f"the container {container.name} {problem}", "Correct its resources.")
    return None


def amount_problems(container: wire.PodContainer, items: list[LimitRangeItem]) -> Iterator[str]:
    requests, limits = requested_by(container), read(container.resources.limits)
    for name, most in limits.items():
        if requests[name] > most:
            yield f"requests more {name} than its limit of {container.resources.limits[name]}"
    for item in items:
        for name, most in read(item.most).items():
            if limits.get(name, 0) > most:
                yield f"has a {name} limit above the LimitRange's maximum of {item.most[name]}"
        for name, least in read(item.least).items():
            if requests.get(name, 0) < least:
                yield f"requests less {name} than the LimitRange's minimum of {item.least[name]}"
