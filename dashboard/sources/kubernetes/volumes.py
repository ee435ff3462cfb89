"""Works out where a pod's volume claims let it run, or why they let it run nowhere."""

from collections import defaultdict
from collections.abc import Iterator

from dashboard.explain import peers
from dashboard.explain.rules import closest_name
from dashboard.facts import Alternatives, PlacementBlocker, Verdict
from dashboard.sources.kubernetes import wire
from dashboard.sources.kubernetes.quantities import amount_of
from dashboard.sources.kubernetes.selectors import Term, label_tests, merged, node_rule, terms_of

NO_PROVISIONER = "kubernetes.io/no-provisioner"
# Each label that can tie a volume to a zone or region maps to the label that has replaced it, or to itself.
ZONE_LABELS = {
    f"{prefix}.kubernetes.io/{name}": f"topology.kubernetes.io/{name}"
    for prefix in ("topology", "failure-domain.beta")
    for name in ("zone", "region")
}


def claim_names(pod: wire.Pod) -> Iterator[tuple[str, bool]]:
    """Yields the name of each claim, and whether it is an ephemeral one, which Kubernetes makes for the pod."""
    for volume in pod.spec.volumes:
        if volume.persistent_volume_claim:
            yield volume.persistent_volume_claim.claim_name, False
        elif volume.ephemeral is not None:
            yield f"{pod.metadata.name}-{volume.name}", True


def near_name(name: str, known: frozenset[str]) -> str:
    guess = closest_name(name, known) if len(known) <= 1000 else None
    return f" Did you mean {guess}?" if guess else ""


class Storage:
    def __init__(self) -> None:
        self.claims: dict[str, dict[str, wire.PersistentVolumeClaim]] = defaultdict(dict)  # The key is a namespace.
        self.volumes: dict[str, wire.PersistentVolume] = {}
        self.classes: dict[str, wire.StorageClass] = {}

    def requirements(self, pod: wire.Pod) -> Iterator[Alternatives | PlacementBlocker]:
        claims = self.claims.get(pod.metadata.namespace, {})
        for name, ephemeral in dict.fromkeys(claim_names(pod)):
            wanted, claim = f"the volume claim {name}", claims.get(name)
            if claim is None and ephemeral:
                advice = (
                    "The controller manager makes an ephemeral volume's claim. If it does not, see the pod's events."
                )
                yield PlacementBlocker(wanted, "it has not been made yet", advice, Verdict.UNKNOWN)
            elif claim is None:
                advice = f"Create the claim, or correct claimName.{near_name(name, frozenset(claims))}"
                yield PlacementBlocker(wanted, "its namespace has no such claim", advice)
            elif claim.metadata.deletion_timestamp:
                yield PlacementBlocker(wanted, "it is being deleted", "Create the claim again once it has gone.")
            elif claim.spec.volume_name:
                yield from self.of_named_volume(claim, wanted)
            else:
                yield from self.of_unbound_claim(claim, wanted)

    def of_named_volume(
        self, claim: wire.PersistentVolumeClaim, wanted: str
    ) -> Iterator[Alternatives | PlacementBlocker]:
        name = claim.spec.volume_name
        volume = self.volumes.get(name)
        if volume is None or claim.status.phase == "Lost":
            yield PlacementBlocker(
                wanted, f"its volume {name} is missing", "Restore the volume, or create the claim again."
            )
        elif claim.status.phase != "Bound":
            advice = "Make the claim and the volume agree in size, access modes and class, and see that it is free."
            verdict = Verdict.UNKNOWN if could_bind(claim, volume) else Verdict.NEEDS_ACTION
            yield PlacementBlocker(wanted, f"it is not bound to the volume {name} that it names", advice, verdict)
        else:
            origin = f"the volume {name} of its claim {claim.metadata.name}"
            if required := volume.spec.node_affinity.required:
                yield Alternatives(terms_of(required), origin)
            yield from (Alternatives(terms, origin) for terms in zone_terms(volume))

    def of_unbound_claim(
        self, claim: wire.PersistentVolumeClaim, wanted: str
    ) -> Iterator[Alternatives | PlacementBlocker]:
        name = claim.spec.storage_class_name or ""
        storage_class = self.classes.get(name)
        provisions = storage_class is not None and storage_class.provisioner != NO_PROVISIONER
        if storage_class and storage_class.volume_binding_mode == "WaitForFirstConsumer":
            yield from self.of_delayed_claim(claim, storage_class, wanted)
        elif any(could_bind(claim, volume) for volume in self.volumes.values()):
            advice = "A volume suits it, so it should be bound soon. If it is not, check the controller manager."
            yield PlacementBlocker(wanted, "it is not bound yet", advice, Verdict.UNKNOWN)
        elif storage_class and provisions:
            advice = f"If this lasts, see the claim's events, and check that {storage_class.provisioner} is running."
            yield PlacementBlocker(
                wanted, f"it is not bound, as {name} has not provisioned it", advice, Verdict.UNKNOWN
            )
        elif name and not storage_class:
            advice = f"Create the class, or correct storageClassName.{near_name(name, frozenset(self.classes))}"
            yield PlacementBlocker(wanted, f"it cannot be bound, as its storage class {name} does not exist", advice)
        else:
            yield no_volume(wanted)

    def of_delayed_claim(
        self, claim: wire.PersistentVolumeClaim, storage_class: wire.StorageClass, wanted: str
    ) -> Iterator[Alternatives | PlacementBlocker]:
        """The scheduler binds such a claim itself, on a node that a free volume or a new one can serve."""
        places = [volume.spec.node_affinity.required for volume in self.volumes.values() if could_bind(claim, volume)]
        provisions = storage_class.provisioner != NO_PROVISIONER
        if None in places or (provisions and not storage_class.allowed_topologies):
            return
        terms = [term for place in places if place for term in terms_of(place)]
        for allowed in storage_class.allowed_topologies if provisions else ():
            terms.append(tuple(node_rule(each.key, "In", each.values) for each in allowed.match_label_expressions))
        found = merged(filter(None, terms))
        yield Alternatives(found, f"a volume for its claim {claim.metadata.name}") if found else no_volume(wanted)


def no_volume(wanted: str) -> PlacementBlocker:
    advice = "Create a volume of its class, size and access modes, or give the claim a class that provisions volumes."
    return PlacementBlocker(wanted, "it cannot be bound, as no free volume suits it and none is provisioned", advice)


def could_bind(claim: wire.PersistentVolumeClaim, volume: wire.PersistentVolume) -> bool:
    asked, offered, holder = claim.spec, volume.spec, volume.spec.claim_ref
    if holder:
        if (holder.namespace, holder.name) != (claim.metadata.namespace, claim.metadata.name):
            return False
    elif (
        volume.status.phase != "Available"
        or offered.storage_class_name != (asked.storage_class_name or "")
        or not set(asked.access_modes) <= set(offered.access_modes)
        or not peers.passes(label_tests(asked.selector) or (), tuple(volume.metadata.labels.items()))
    ):
        return False
    size, has = (amount_of("storage", each.get("storage", 0)) for each in (asked.resources.requests, offered.capacity))
    is_own = not holder or holder.uid in ("", claim.metadata.uid)
    return (
        is_own and size <= has and asked.volume_mode == offered.volume_mode and not volume.metadata.deletion_timestamp
    )


def zone_terms(volume: wire.PersistentVolume) -> Iterator[tuple[Term, ...]]:
    """A volume's zone labels bind it too, except on a node that has no such labels at all."""
    for key, current in ZONE_LABELS.items():
        if zones := volume.metadata.labels.get(key):
            terms = [
                (node_rule(key, "In", zones.split("__")),),
                tuple(node_rule(k, "DoesNotExist") for k in ZONE_LABELS),
            ]
            if key != current:
                terms.insert(1, (node_rule(key, "DoesNotExist"), node_rule(current, "In", zones.split("__"))))
            yield tuple(terms)
