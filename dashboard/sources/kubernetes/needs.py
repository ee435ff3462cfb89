"""Works out what a pod requires of a node, and what a bound pod takes from one."""

from collections.abc import Iterator, MutableMapping
from functools import lru_cache
from typing import Any, TypeVar

from msgspec.structs import replace

from dashboard.explain import peers
from dashboard.explain.rules import attribute_of
from dashboard.facts import (
    SERVICE,
    Alternatives,
    Claim,
    Labels,
    Need,
    PeerRelation,
    PeerRule,
    PlacementBlocker,
    Port,
    Preemption,
    Rule,
    TaintToleration,
)
from dashboard.sources.kubernetes import resources, wire
from dashboard.sources.kubernetes.selectors import NODE_NAME, label_tests, node_rule, terms_of, with_own_labels
from dashboard.sources.kubernetes.volumes import Storage, claim_names

ANY_ADDRESS = "0.0.0.0"
T = TypeVar("T")


class NeedBuilder:
    """Builds needs, which also depend on claims, volumes, namespaces, and the anti-affinity of bound pods."""

    def __init__(self, *, all_labels: bool = False) -> None:
        self.version = 0  # When this rises, the needs that were built before may be out of date.
        self.storage = Storage()
        self.namespaces: dict[str, wire.KubeNamespace] = {}
        self.pool_labels: tuple[str, ...] = ()
        # Bound pods repel others by these label keys. A need leaves out other labels, so that more pods share it.
        self.repelled_keys: set[str] = set()
        self.all_labels = all_labels

    def shelf_of(self, thing: wire.KubeObject) -> MutableMapping[str, Any]:
        if isinstance(thing, wire.PersistentVolumeClaim):
            return self.storage.claims[thing.metadata.namespace]
        if isinstance(thing, wire.PersistentVolume):
            return self.storage.volumes
        return self.storage.classes if isinstance(thing, wire.StorageClass) else self.namespaces

    def put(self, thing: wire.KubeObject) -> None:
        """Takes a namespace, a volume, a volume claim or a storage class."""
        shelf, thing = self.shelf_of(thing), replace(thing, metadata=replace(thing.metadata, resource_version=""))
        self.version += shelf.get(thing.metadata.name) != thing
        shelf[thing.metadata.name] = thing

    def delete(self, thing: wire.KubeObject) -> None:
        shelf = self.shelf_of(thing)
        self.version += shelf.pop(thing.metadata.name, None) is not None
        if not shelf and isinstance(thing, wire.PersistentVolumeClaim):
            del self.storage.claims[thing.metadata.namespace]

    def claim_of(self, pod: wire.Pod, kind: str) -> Claim:
        amounts = resources.requests_of(pod.spec, pod.status)
        repels = tuple(affinity_rule(PeerRelation.REPELS, t, pod) for t in pod.spec.affinity.pod_anti_affinity.required)
        if keys := {key for rule in repels for key in keys_in(rule)} - self.repelled_keys:
            self.repelled_keys |= keys
            self.version += 1
        return Claim(
            resources.room_of(amounts),
            host_ports(pod.spec),
            resources.devices_of(amounts),
            kind,
            pod.spec.priority or 0,
            labels=shared(tuple(sorted(pod.metadata.labels.items()))),
            repels=shared(repels),
            leaving=pod.metadata.deletion_timestamp is not None,
        )

    def need_of(self, pod: wire.Pod) -> Need:
        spec, namespace = pod.spec, pod.metadata.namespace
        amounts, priority = resources.requests_of(spec), spec.priority or 0
        rules, alternatives = node_requirements(spec)
        of_volumes = list(self.storage.requirements(pod))
        peer_rules = tuple(dict.fromkeys(map(self.with_namespaces, peer_rules_of(pod))))
        own_keys, unchecked = {key for rule in peer_rules for key in keys_in(rule)}, tuple(self.unchecked(pod))
        return Need(
            node="" if peer_rules else daemon_node(pod, rules),
            rules=rules,
            alternatives=(*alternatives, *(each for each in of_volumes if isinstance(each, Alternatives))),
            blockers=tuple(each for each in of_volumes if isinstance(each, PlacementBlocker)),
            tolerations=tuple(dict.fromkeys(map(toleration_of, spec.tolerations))),
            devices=resources.devices_of(amounts),
            ports=tuple(Port(*port) for port in host_ports(spec)),
            room=resources.room_of(amounts),
            room_note=resources.room_note(spec),
            peers=peer_rules,
            namespace=namespace,
            labels=self.relevant(pod.metadata.labels, own_keys),
            namespace_labels=self.relevant(self.labels_of(namespace), set()),
            priority=priority,
            preemption=Preemption(priority - 1, "its preemptionPolicy is Never" * (spec.preemption_policy == "Never")),
            unchecked=unchecked,
            inferred=bool(unchecked),
        )

    def relevant(self, labels: dict[str, str], own_keys: set[str]) -> Labels:
        kept = (key for key in labels if self.all_labels or key in own_keys or key in self.repelled_keys)
        return tuple((key, labels[key]) for key in sorted(kept))

    def labels_of(self, namespace: str) -> dict[str, str]:
        found = self.namespaces.get(namespace)
        return found.metadata.labels if found else {"kubernetes.io/metadata.name": namespace}

    def with_namespaces(self, rule: PeerRule) -> PeerRule:
        """Lists the namespaces that a rule selects by label, since a claim does not carry its namespace's labels."""
        if not (tests := rule.namespace_labels):
            return rule
        names = {name for name in self.namespaces if peers.passes(tests, tuple(self.labels_of(name).items()))}
        return replace(rule, namespaces=tuple(sorted({*names, *rule.namespaces})), namespace_labels=None)

    def unchecked(self, pod: wire.Pod) -> Iterator[str]:
        if pod.spec.resource_claims:
            yield "its resource claims (dynamic resource allocation)"
        claims = self.storage.claims.get(pod.metadata.namespace, {})
        for name, _ in claim_names(pod):
            if name in claims and "ReadWriteOncePod" in claims[name].spec.access_modes:
                yield f"whether another pod uses its ReadWriteOncePod claim {name}"

    def pool_of(self, pod: wire.Pod) -> str:
        """Returns the one pool that a pod's selector or affinity asks for, or "" if it asks for none or several."""
        rules, _ = node_requirements(pod.spec)
        asked = {attribute_of(r.left): r.right for r in rules if r.operator in ("=", "In") and "," not in r.right}
        return next((asked[label] for label in self.pool_labels if label in asked), "")


@lru_cache(maxsize=8192)
def shared(value: T) -> T:
    """Returns an equal value that is already in use, if there is one, since a workload's pods are alike."""
    return value


def queued_need(need: Need, kind: str, waiting: int, replicas: int) -> Need:
    """Completes a need for a work's waiting copies. `replicas` is 0 if wanting fewer would not end their wait."""
    if kind != SERVICE or need.node:
        return need
    return replace(need, service_copies=waiting, service_count=replicas)


def node_requirements(spec: wire.PodSpec) -> tuple[tuple[Rule, ...], tuple[Alternatives, ...]]:
    rules = [node_rule(key, "=", [value]) for key, value in sorted((spec.node_selector or {}).items())]
    required = spec.affinity.node_affinity.required
    terms = terms_of(required) if required else ((),)
    if len(terms) == 1:
        return tuple(dict.fromkeys((*rules, *terms[0]))), ()
    return tuple(rules), (Alternatives(terms),)


def daemon_node(pod: wire.Pod, rules: tuple[Rule, ...]) -> str:
    """Returns the node for which a DaemonSet made this pod, or "" for any other pod."""
    if not any(owner.kind == "DaemonSet" for owner in pod.metadata.owner_references):
        return ""
    return next((rule.right for rule in rules if (attribute_of(rule.left), rule.operator) == (NODE_NAME, "In")), "")


def toleration_of(toleration: wire.Toleration) -> TaintToleration:
    value = None if toleration.operator == "Exists" else toleration.value
    return TaintToleration(toleration.key, value, toleration.effect)


def host_ports(spec: wire.PodSpec) -> tuple[tuple[str, int], ...]:
    """Returns each port with its `PROTOCOL/ADDRESS`. On the host's network, every container port is a host port."""
    found = (
        (f"{port.protocol or 'TCP'}/{port.host_ip or ANY_ADDRESS}", number)
        for container in resources.lasting_containers(spec)
        for port in container.ports
        if (number := port.host_port or port.container_port * spec.host_network) > 0
    )
    return tuple(dict.fromkeys(found))


def peer_rules_of(pod: wire.Pod) -> Iterator[PeerRule]:
    affinity = pod.spec.affinity
    yield from (affinity_rule(PeerRelation.NEAR, term, pod) for term in affinity.pod_affinity.required)
    yield from (affinity_rule(PeerRelation.APART, term, pod) for term in affinity.pod_anti_affinity.required)
    for spread in pod.spec.topology_spread_constraints:
        if spread.when_unsatisfiable == "DoNotSchedule":
            yield PeerRule(
                PeerRelation.SPREAD,
                spread.topology_key,
                with_own_labels(label_tests(spread.label_selector), pod.metadata.labels, spread.match_label_keys),
                (pod.metadata.namespace,),
                max_skew=spread.max_skew,
                min_domains=spread.min_domains or 1,
                only_matching=spread.node_affinity_policy != "Ignore",
                only_tolerated=spread.node_taints_policy == "Honor",
            )


def affinity_rule(relation: PeerRelation, term: wire.PodAffinityTerm, pod: wire.Pod) -> PeerRule:
    tests = label_tests(term.label_selector)
    tests = with_own_labels(tests, pod.metadata.labels, term.match_label_keys, term.mismatch_label_keys)
    namespaces = term.namespaces or (() if term.namespace_selector else (pod.metadata.namespace,))
    return PeerRule(relation, term.topology_key, tests, namespaces, label_tests(term.namespace_selector))


def keys_in(rule: PeerRule) -> Iterator[str]:
    return (test.key for test in (*(rule.labels or ()), *(rule.namespace_labels or ())))
