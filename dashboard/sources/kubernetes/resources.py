"""Adds up what a pod requests, as the scheduler does."""

from collections.abc import Callable, Iterable, Mapping

from dashboard.explain.units import MIB
from dashboard.facts import Room
from dashboard.sources.kubernetes import wire
from dashboard.sources.kubernetes.quantities import amount_of, rounded_up, thousandths
from dashboard.wording import listed

HUGE_PAGES = "hugepages-"
Amounts = dict[str, int]  # Until they are rounded, these are thousandths, which add up exactly.
Reader = Callable[[wire.PodContainer], Amounts]


def read(quantities: wire.Quantities | None) -> Amounts:
    return {name: thousandths(quantity) or 0 for name, quantity in quantities.items()} if quantities else {}


def summed(first: Amounts, second: Amounts) -> Amounts:
    return first | {name: first.get(name, 0) + amount for name, amount in second.items()}


def larger(first: Amounts, second: Amounts) -> Amounts:
    return first | {name: max(first.get(name, 0), amount) for name, amount in second.items()}


def is_sidecar(container: wire.PodContainer) -> bool:
    return container.restart_policy == "Always"


def lasting_containers(spec: wire.PodSpec) -> Iterable[wire.PodContainer]:
    return (*spec.containers, *filter(is_sidecar, spec.init_containers))


def total(containers: Iterable[wire.PodContainer], amounts: Reader) -> Amounts:
    found: Amounts = {}
    for container in containers:
        found = summed(found, amounts(container))
    return found


def peak(spec: wire.PodSpec, amounts: Reader) -> Amounts:
    """Returns the most that is in use at once. An init container runs beside only the sidecars that precede it."""
    most = total(lasting_containers(spec), amounts)
    sidecars: Amounts = {}
    for container in spec.init_containers:
        running = summed(sidecars, amounts(container))
        sidecars, most = running if is_sidecar(container) else sidecars, larger(most, running)
    return most


def requested_by(container: wire.PodContainer) -> Amounts:
    """A limit is also the request if none is given. The API server fills that in for a pod, but not for a template."""
    return read(container.resources.limits | container.resources.requests)


def is_pod_level(name: str) -> bool:
    return name in ("cpu", "memory") or name.startswith(HUGE_PAGES)


def requests_of(spec: wire.PodSpec, status: wire.PodStatus | None = None) -> dict[str, int]:
    """Returns CPU in millicores and all else in whole units. With a status, a resize in progress counts too."""
    found = peak(spec, with_resizes(status) if status else requested_by)
    if spec.resources:
        limits = read(spec.resources.limits).items()
        own = {name: most for name, most in limits if name not in found or name.startswith(HUGE_PAGES)}
        found |= {name: amount for name, amount in (own | read(spec.resources.requests)).items() if is_pod_level(name)}
    return {name: rounded_up(name, amount) for name, amount in summed(found, read(spec.overhead)).items()}


def with_resizes(status: wire.PodStatus) -> Reader:
    """A container that is being resized holds the larger of its sizes, or its old one if the new cannot be had."""
    statuses = {each.name: each for each in (*status.container_statuses, *status.init_container_statuses)}
    pending = wire.condition(status.conditions, "PodResizePending")

    def amounts(container: wire.PodContainer) -> Amounts:
        present = statuses.get(container.name)
        if not (present and present.resources):
            return requested_by(container)
        held = larger(read(present.resources.requests), read(present.allocated_resources))
        return held if pending and pending.reason == "Infeasible" else larger(held, requested_by(container))

    return amounts


def limits_of(spec: wire.PodSpec) -> dict[str, int]:
    found = peak(spec, lambda container: read(container.resources.limits))
    if spec.resources:
        found |= {name: amount for name, amount in read(spec.resources.limits).items() if is_pod_level(name)}
    overhead = {name: amount for name, amount in read(spec.overhead).items() if found.get(name)}
    return {name: rounded_up(name, amount) for name, amount in summed(found, overhead).items()}


def room_of(amounts: Mapping[str, int]) -> Room:
    memory, disk = amounts.get("memory", 0), amounts.get("ephemeral-storage", 0)
    return Room(
        memory=round(memory / MIB),
        disk=round(disk / MIB),
        millicores=amounts.get("cpu", 0),
        memory_bytes=memory,
        disk_bytes=disk,
    )


def devices_of(amounts: Mapping[str, int]) -> tuple[tuple[str, int], ...]:
    """Returns the extended resources, and each size of huge page with its number of pages."""
    found = []
    for name, amount in amounts.items():
        if amount and name.startswith(HUGE_PAGES):
            found.append((name, -(-amount // (amount_of(name, name.removeprefix(HUGE_PAGES)) or 1))))
        elif amount and "/" in name:
            found.append((name, amount))
    return tuple(sorted(found))


def room_note(spec: wire.PodSpec) -> str:
    """Says what makes a pod's request larger than the sum of its containers' own."""
    lasting = total(lasting_containers(spec), requested_by)
    if spec.resources and (spec.resources.requests or spec.resources.limits):
        return "Its pod-level resources count in place of its containers' requests."
    large = [
        container.name
        for container in spec.init_containers
        if any(amount > lasting.get(name, 0) for name, amount in requested_by(container).items())
    ]
    if large:
        return f"The request of its init container {listed(large, joint='or')} counts, as it exceeds its containers'."
    sidecars = [each.name for each in spec.init_containers if is_sidecar(each) and requested_by(each)]
    extras = [f"its sidecar {name}" for name in sidecars] + ["its runtime's overhead"] * bool(spec.overhead)
    return f"Its request includes {listed(extras)}." if extras else ""
