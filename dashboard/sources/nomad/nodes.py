"""Converts a Nomad client node into a `Node` fact."""

import re
from sys import intern

from dashboard import facts
from dashboard.client.nomad_versions import too_old
from dashboard.sources.nomad import wire
from dashboard.sources.scrub import scrubbed

PORT_RANGE = re.compile(r"(\d{1,5})(?:\s*-\s*(\d{1,5}))?", re.A)


def node_fact(node: wire.NomadNode, time: float) -> facts.Node:
    meta = node.Meta or {}
    boots = [wire.seconds(event.Timestamp) for event in node.Events or () if event.Message == "Node re-registered"]
    return facts.Node(
        key=node.ID,
        name=node.Name or node.ID,
        time=time,
        pool=node.NodePool or "default",
        state=state_of(node),
        shape=shape_of(node),
        max_starting=parse_limit(meta.get("whywait.max_starting", "")),
        max_active=parse_limit(meta.get("whywait.max_active", "")),
        booted_at=boots[-1] if boots else None,
        notes=version_notes((node.Attributes or {}).get("nomad.version", "")),
    )


def version_notes(version: str) -> tuple[facts.Evidence, ...]:
    """Says what a client is too old for. Servers are upgraded first, so an old server has only old clients."""
    return (facts.Evidence("known", note),) if (note := too_old(version)) else ()


def parse_limit(text: str) -> int | None:
    return int(text) if re.fullmatch(r"\s*\d{1,6}\s*", text, re.A) else None


def state_of(node: wire.NomadNode) -> str:
    if node.Status != "ready":
        return node.Status or "initializing"
    if node.DrainStrategy:
        return "draining"
    return "ineligible" if node.SchedulingEligibility == "ineligible" else facts.READY


def device_name(device: wire.Device) -> str:
    return f"{device.Vendor}/{device.Type}/{device.Name}"


def port_ranges(text: str) -> tuple[tuple[int, int], ...]:
    return tuple((int(low), int(high or low)) for low, high in PORT_RANGE.findall(text))


def shape_of(node: wire.NomadNode) -> facts.Shape:
    capacity, reserved = node.NodeResources or wire.NodeCapacity(), node.ReservedResources or wire.NodeReservation()
    addresses: dict[str, tuple[str, ...]] = {}
    reserved_on: dict[str, tuple[tuple[int, int], ...]] = {}
    for network in capacity.NodeNetworks or ():
        for address in network.Addresses or ():
            addresses[address.Alias] = (*addresses.get(address.Alias, ()), address.Address)
            if ranges := port_ranges(address.ReservedPorts):
                reserved_on[address.Address] = reserved_on.get(address.Address, ()) + ranges
    cores = set(capacity.Cpu.ReservableCpuCores or ()) - set(reserved.Cpu.ReservedCpuCores or ())
    topology = capacity.Processors and capacity.Processors.Topology
    speeds = [core.BaseSpeed or core.MaxSpeed or core.GuessSpeed for core in (topology and topology.Cores) or ()]
    return facts.Shape(
        datacenter=node.Datacenter,
        attributes=attributes_of(node),
        drivers=drivers_of(node),
        volumes={name: not volume.ReadOnly for name, volume in (node.HostVolumes or {}).items()},
        devices={device_name(d): sum(one.Healthy for one in d.Instances or ()) for d in capacity.Devices or ()},
        network_modes=tuple(sorted({network.Mode or "host" for network in capacity.Networks or ()})),
        addresses=addresses,
        reserved_ports=port_ranges(reserved.Networks.ReservedHostPorts),
        reserved_on_address=reserved_on,
        room=facts.Room(
            cpu=capacity.Cpu.CpuShares - reserved.Cpu.CpuShares,
            memory=capacity.Memory.MemoryMB - reserved.Memory.MemoryMB,
            disk=capacity.Disk.DiskMB - reserved.Disk.DiskMB,
            cores=len(cores),
        ),
        core_speed=min(speeds, default=0),
        max_allocations=node.NodeMaxAllocs,
    )


def attributes_of(node: wire.NomadNode) -> dict[str, str]:
    """Returns the values that constraints can refer to. They are interned, because most repeat on every node."""
    return {
        "node.unique.id": node.ID,
        "node.unique.name": node.Name,
        "node.datacenter": node.Datacenter,
        "node.class": node.NodeClass,
        "node.pool": node.NodePool or "default",
        **{intern(f"attr.{name}"): intern(value) for name, value in sorted((node.Attributes or {}).items())},
        **{intern(f"meta.{name}"): intern(value) for name, value in sorted((node.Meta or {}).items())},
    }


def drivers_of(node: wire.NomadNode) -> dict[str, str]:
    """Returns each driver's problem, or "" if it is healthy.

    Nomad falls back on the attribute `driver.NAME` for a driver that reports no health.
    """
    flags = (node.Attributes or {}).items()
    drivers = {name[7:]: "" for name, on in flags if re.fullmatch(r"driver\.[^.]+", name) and on in ("1", "true")}
    for name, driver in sorted((node.Drivers or {}).items()):
        if not (driver and driver.Detected):
            drivers[name] = "not detected"
        else:
            drivers[name] = "" if driver.Healthy else f"unhealthy ({scrubbed(driver.HealthDescription)[:200]})"
    return dict(sorted(drivers.items()))
