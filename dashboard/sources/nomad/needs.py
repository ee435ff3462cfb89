"""Works out what a task group requires of a node, and what an allocation takes from one."""

from collections.abc import Iterable, Iterator

from dashboard.facts import BATCH, SERVICE, Claim, Distinct, Need, Port, Room, Rule
from dashboard.sources.nomad import wire
from dashboard.sources.nomad.constraints import OPERATORS
from dashboard.sources.nomad.nodes import device_name
from dashboard.sources.versions import satisfies

DISTINCT = ("distinct_hosts", "distinct_property")
MODES_OF_EVERY_NODE = ("host", "none")  # No node lists the network mode `none`, and Nomad lets it run on any.
KINDS = {"batch": BATCH, "sysbatch": BATCH, "service": SERVICE, "system": SERVICE}
OLD_ACCOUNTING = ("< 1.7.15", ">= 1.8.0, < 1.8.7", ">= 1.9.0, < 1.9.2")


def has_old_accounting(version: str) -> bool:
    """Says whether this version of Nomad adds up tasks as it did before 1.9.2, 1.8.7 and 1.7.15."""
    return any(satisfies(version.partition("-")[0], versions, semver=True) for versions in OLD_ACCOUNTING)


def peak(amounts: Iterable[tuple[wire.Lifecycle | None, int]], old_accounting: bool) -> int:
    """Returns what Nomad reserves, which is the largest total before, during or after the main tasks.

    The old accounting reserves nothing for poststart tasks, and keeps prestart sidecars' room during poststop tasks.
    """
    before = during = after = 0
    for lifecycle, amount in amounts:
        if lifecycle is None:
            during += amount
        elif lifecycle.Hook == "poststart":
            during += 0 if old_accounting else amount
        elif lifecycle.Hook == "poststop":
            after += amount
        else:
            before += amount
            during += amount if lifecycle.Sidecar else 0
            after += amount if lifecycle.Sidecar and old_accounting else 0
    return max(before, during, after)


def need_of(job: wire.Job, group: wire.Group, old_accounting: bool = False) -> Need:
    tasks = group.Tasks or []
    requests = [(task.lifecycle, task.Resources or wire.RequestedResources()) for task in tasks]
    constraints = [*(job.Constraints or ()), *(group.Constraints or ())]
    constraints += [constraint for task in tasks for constraint in task.Constraints or ()]
    networks = [*(group.Networks or ()), *(network for _, request in requests for network in request.Networks or ())]
    static = [port for network in networks for port in network.ReservedPorts or ()]
    dynamic = [port for network in networks for port in network.DynamicPorts or ()]
    devices = [device for _, request in requests for device in request.Devices or ()]
    volumes = list((group.Volumes or {}).values())
    host_volumes = [volume for volume in volumes if volume.Type in ("", "host") and not volume.PerAlloc]
    return Need(
        pool="" if job.NodePool == "all" else job.NodePool or "default",
        datacenters=() if "*" in (job.Datacenters or "*") else tuple(job.Datacenters or ()),
        rules=tuple(
            dict.fromkeys(Rule(c.LTarget, c.Operand, c.RTarget) for c in constraints if c.Operand in OPERATORS)
        ),
        drivers=tuple(sorted({task.Driver for task in tasks if task.Driver})),
        volumes=tuple(sorted({(volume.Source, not volume.ReadOnly) for volume in host_volumes})),
        devices=tuple(sorted((device.Name, device.Count) for device in devices)),
        network_mode=next((net.Mode for net in group.Networks or () if net.Mode not in MODES_OF_EVERY_NODE), ""),
        networks=tuple(sorted({port.HostNetwork for port in static + dynamic} - {"", "default"})),
        ports=tuple(Port(port.HostNetwork or "default", port.Value) for port in static if not port.IgnoreCollision),
        room=Room(
            cpu=peak(((stage, 0 if asked.Cores else asked.CPU) for stage, asked in requests), old_accounting),
            memory=peak(((stage, asked.MemoryMB + asked.SecretsMB) for stage, asked in requests), old_accounting),
            disk=group.EphemeralDisk.SizeMB if group.EphemeralDisk else 0,
            cores=sum(request.Cores for _, request in requests),
        ),
        distinct=(*distinct_of(job, job.Constraints, None), *distinct_of(job, group.Constraints, group.Name)),
        # whywait does not track volume claims or device attributes, so a node that seems to fit may not.
        inferred=bool(volumes)
        or any(device.Constraints for device in devices)
        or any(constraint.Operand not in (*OPERATORS, *DISTINCT) for constraint in constraints),
        priority=job.Priority,
    )


def distinct_of(job: wire.Job, constraints: list[wire.Constraint] | None, group: str | None) -> Iterator[Distinct]:
    for constraint in constraints or ():
        value = constraint.RTarget
        if constraint.Operand == "distinct_hosts" and value.lower() not in ("0", "f", "false"):
            yield Distinct("", 1, job.Namespace, job.ID, group)
        elif constraint.Operand == "distinct_property":
            allowed = int(value) if value.isascii() and value.isdigit() and len(value) < 10 else 1
            yield Distinct(constraint.LTarget, allowed, job.Namespace, job.ID, group)


def claim_of(
    resources: wire.AllocationResources | None, old_accounting: bool, job_type: str = "", priority: int | None = None
) -> Claim:
    kind = KINDS.get(job_type, "")
    if resources is None:
        return Claim(kind=kind, priority=priority)
    lifecycles = resources.TaskLifecycles or {}
    cpu, memory, devices = [], [], []
    ports = [(port.HostIP, port.Value) for port in resources.Shared.Ports or () if not port.IgnoreCollision]
    cores = pinned_cpu = 0
    for name, allocated in (resources.Tasks or {}).items():
        memory.append((lifecycles.get(name), allocated.Memory.MemoryMB))
        if allocated.Cpu.ReservedCores:
            cores += len(allocated.Cpu.ReservedCores)
            pinned_cpu += allocated.Cpu.CpuShares
        else:
            cpu.append((lifecycles.get(name), allocated.Cpu.CpuShares))
        for network in allocated.Networks or ():
            ports += [
                (network.IP, port.Value) for port in (*(network.ReservedPorts or ()), *(network.DynamicPorts or ()))
            ]
        devices += [(device_name(device), len(device.DeviceIDs or ())) for device in allocated.Devices or ()]
    room = Room(peak(cpu, old_accounting) + pinned_cpu, peak(memory, old_accounting), resources.Shared.DiskMB, cores)
    return Claim(room, tuple(ports), tuple(devices), kind, priority)
