"""Every obstacle between one need and one node."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from enum import IntEnum
from fnmatch import fnmatchcase
from typing import NamedTuple

from dashboard.explain import rules
from dashboard.facts import READY, Claim, Distinct, Need, Node, Room, Rule, Shape, WorkKey
from dashboard.wording import counted, listed

DIMENSIONS = {"cpu": "MHz of CPU", "memory": "MB of memory", "disk": "MB of disk", "cores": "whole cores"}
UNITS = {"cpu": " MHz", "memory": " MB", "disk": " MB"}


class Bar(IntEnum):
    """Kinds of obstacle, from the most to the least fundamental. A node gets as far as its lowest."""

    PLACE = 0
    RULE = 1
    DRIVER = 2
    SIZE = 3
    STATE = 4
    DISTINCT = 5
    PORT = 6
    ROOM = 7
    NONE = 8


class Obstacle(NamedTuple):
    bar: Bar
    wanted: str  # The same words for every node that this stops.
    actual: str
    subject: Rule | str = ""
    amount: int = 0  # What the node has of a dimension.

    def __str__(self) -> str:
        if isinstance(self.subject, Rule) and self.subject.meaning:
            return self.subject.meaning
        return f"Needs {self.wanted}; {self.actual}." if self.wanted else self.actual


class Tenant(NamedTuple):
    work: WorkKey
    claim: Claim
    stopping: bool = False


class Machine:
    """A node with the allocations on it."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.tenants: dict[str, Tenant] = {}
        self._used: dict[str, int] | None = None

    def house(self, key: str, tenant: Tenant) -> None:
        self.tenants[key] = tenant
        self._used = None

    def vacate(self, key: str) -> None:
        self.tenants.pop(key, None)
        self._used = None

    def without(self, *keys: str) -> "Machine":
        if self.tenants.keys().isdisjoint(keys):
            return self
        rest = Machine(self.node)
        rest.tenants = {other: tenant for other, tenant in self.tenants.items() if other not in keys}
        return rest

    @property
    def used(self) -> dict[str, int]:
        if self._used is None:
            rooms = [tenant.claim.room for tenant in self.tenants.values()]
            self._used = {name: sum(getattr(room, name) for room in rooms) for name in DIMENSIONS}
        return self._used


Spread = Mapping[Distinct, Counter[str]]


def spread_of(need: Need, machines: Iterable[Machine]) -> Spread:
    """For each distinct rule, the copies that already stand on each value."""
    spread: dict[Distinct, Counter[str]] = {distinct: Counter() for distinct in need.distinct}
    for machine in machines if spread else ():
        for distinct, counts in spread.items():
            if (value := distinct_value(distinct, machine.node)) is not None:
                counts[value] += sum(is_sibling(distinct, tenant.work) for tenant in machine.tenants.values())
    return spread


def distinct_value(distinct: Distinct, node: Node) -> str | None:
    return rules.resolve(distinct.attribute, node.shape.attributes) if distinct.attribute else node.key


def is_sibling(distinct: Distinct, work: WorkKey) -> bool:
    return (work.namespace, work.job) == (distinct.namespace, distinct.job) and distinct.name in (None, work.name)


def obstacles(need: Need, machine: Machine, spread: Spread) -> list[Obstacle]:
    lasting = lasting_obstacles(need, machine.node)
    passing = passing_obstacles(need, machine, spread)
    if need.refusal and not lasting:
        passing.append(Obstacle(Bar.ROOM, "", need.refusal))
    return lasting + passing


def lasting_obstacles(need: Need, node: Node) -> list[Obstacle]:
    """Those that remain when the node is empty."""
    found = [*misplaced(need, node), *unmet(need, node.shape), *oversized(need, node.shape)]
    if node.state != READY:
        found.append(Obstacle(Bar.STATE, "", f"It is {node.state}.", node.state))
    return found


def passing_obstacles(need: Need, machine: Machine, spread: Spread) -> list[Obstacle]:
    """Those that other allocations cause."""
    return [*crowded(machine.node, spread), *ports_taken(need, machine), *full(need, machine)]


def in_datacenters(need: Need, shape: Shape) -> bool:
    patterns = (re.sub(r"([?\[])", r"[\1]", pattern) for pattern in need.datacenters)
    return not need.datacenters or any(fnmatchcase(shape.datacenter, pattern) for pattern in patterns)


def misplaced(need: Need, node: Node) -> Iterator[Obstacle]:
    if need.pool and node.pool != need.pool:
        yield Obstacle(Bar.PLACE, f"pool {need.pool}", f"it is in {node.pool}")
    if not in_datacenters(need, node.shape):
        wanted = f"datacenter {listed(need.datacenters, joint='or')}"
        yield Obstacle(Bar.PLACE, wanted, f"it is in {node.shape.datacenter}")


def unmet(need: Need, shape: Shape) -> Iterator[Obstacle]:
    for rule in need.rules:
        if not rules.holds(rule, shape.attributes):
            yield Obstacle(Bar.RULE, rules.written(rule), f"it is {rules.actual(rule, shape.attributes)}", rule)
    for distinct in need.distinct:
        if distinct.attribute and rules.resolve(distinct.attribute, shape.attributes) is None:
            wanted = f"{distinct.attribute} for distinct_property"
            yield Obstacle(Bar.RULE, wanted, "it is not set", Rule(distinct.attribute, "is_set"))
    for volume, writable in need.volumes:
        if volume not in shape.volumes:
            yield Obstacle(Bar.RULE, f"host volume {volume}", "it has no such volume")
        elif writable and not shape.volumes[volume]:
            yield Obstacle(Bar.RULE, f"host volume {volume} writable", "it is read-only")
    for device, count in need.devices:
        if (present := devices_among(device, shape.devices.items())) < count:
            yield Obstacle(
                Bar.SIZE if present else Bar.RULE, of_device(count, device), f"it has {present}", "", present
            )
    if need.network_mode and need.network_mode not in shape.network_modes:
        yield Obstacle(Bar.RULE, f"network mode {need.network_mode}", "it has no such network")
    for network in need.networks:
        if rules.resolve(network, shape.attributes) not in shape.addresses:
            yield Obstacle(Bar.RULE, f"host network {network}", "it has no such network")
    for driver in need.drivers:
        if trouble := shape.drivers.get(driver, "not detected"):
            yield Obstacle(Bar.DRIVER, f"driver {driver}", f"it is {trouble}", driver)


def devices_among(wanted: str, devices: Iterable[tuple[str, int]]) -> int:
    """A request names `type`, `vendor/type` or `vendor/type/model`."""
    if "/" in wanted:
        return sum(count for device, count in devices if f"{device}/".startswith(f"{wanted}/"))
    return sum(count for device, count in devices if device.split("/")[1] == wanted)


def of_device(count: int, device: str) -> str:
    return f"{counted(count, 'device')} of kind {device}"


def asked(need: Need, shape: Shape) -> Iterator[tuple[str, int]]:
    """Whole cores also use up their speed out of the node's CPU."""
    room = need.room
    if room.cores and room.cores <= shape.room.cores:
        room = Room(room.cpu + room.cores * shape.core_speed, room.memory, room.disk, room.cores)
    return ((name, amount) for name in DIMENSIONS if (amount := getattr(room, name)))


def of_dimension(name: str, amount: int) -> str:
    return "1 whole core" if (name, amount) == ("cores", 1) else f"{amount:,} {DIMENSIONS[name]}"


def in_units(name: Rule | str, amount: int) -> str:
    return f"{amount:,}{UNITS.get(str(name), '')}"


def oversized(need: Need, shape: Shape) -> Iterator[Obstacle]:
    for name, amount in asked(need, shape):
        if amount > (total := getattr(shape.room, name)):
            actual = f"it has {in_units(name, total)} in all, {in_units(name, amount - total)} short"
            yield Obstacle(Bar.SIZE, of_dimension(name, amount), actual, name, total)


def crowded(node: Node, spread: Spread) -> Iterator[Obstacle]:
    for distinct, counts in spread.items():
        value = distinct_value(distinct, node)
        if value is None or counts[value] < distinct.allowed:
            continue
        if distinct.attribute:
            wanted = f"at most {distinct.allowed} for each {distinct.attribute} (distinct_property)"
            yield Obstacle(Bar.DISTINCT, wanted, f'"{value}" already has {counts[value]}')
        else:
            yield Obstacle(Bar.DISTINCT, "a node to itself (distinct_hosts)", "it already has a copy")


def ports_taken(need: Need, machine: Machine) -> Iterator[Obstacle]:
    shape = machine.node.shape
    for network, number in need.ports:
        addresses = shape.addresses.get(rules.resolve(network, shape.attributes) or "", ())
        holders = {
            address: tenant.work.job
            for tenant in machine.tenants.values()
            for address, port in tenant.claim.ports
            if port == number and address in addresses
        }
        if any(low <= number <= high for low, high in shape.reserved_ports):
            yield Obstacle(Bar.PORT, f"port {number}", "the node reserves it for itself")
        elif addresses and len(holders) == len(set(addresses)):
            yield Obstacle(Bar.PORT, f"port {number}", f"it is held by {listed(sorted(set(holders.values())))}")


def full(need: Need, machine: Machine) -> Iterator[Obstacle]:
    shape = machine.node.shape
    for name, amount in asked(need, shape):
        total = getattr(shape.room, name)
        if total >= amount > (free := max(total - machine.used[name], 0)):
            actual = f"it has {in_units(name, free)} free of {total:,}, {in_units(name, amount - free)} short"
            yield Obstacle(Bar.ROOM, of_dimension(name, amount), actual, name, free)
    for device, count in need.devices:
        total = devices_among(device, shape.devices.items())
        taken = devices_among(device, (held for tenant in machine.tenants.values() for held in tenant.claim.devices))
        if total >= count > (free := max(total - taken, 0)):
            yield Obstacle(Bar.ROOM, of_device(count, device), f"it has {free} free of {total}", "", free)
    if 0 < shape.max_allocations <= len(machine.tenants):
        yield Obstacle(Bar.ROOM, "an allocation slot", f"it has all {shape.max_allocations} that it allows")


def lowest(found: Iterable[Obstacle]) -> Bar:
    return min((obstacle.bar for obstacle in found), default=Bar.NONE)


def in_the_way(need: Need, tenant: Tenant, bar: Bar) -> bool:
    """Whether this tenant is among those that hold what the need lacks on a node stopped at `bar`."""
    if bar is Bar.DISTINCT:
        return any(is_sibling(distinct, tenant.work) for distinct in need.distinct)
    if bar is Bar.PORT:
        return any(port.number == number for port in need.ports for _, number in tenant.claim.ports)
    return bar is Bar.ROOM


def copies_held(need: Need, shape: Shape) -> int | None:
    """How many copies an empty node of this shape takes, or None if nothing bounds it."""
    bounds = [getattr(shape.room, name) // amount for name, amount in asked(need, shape)]
    bounds += [devices_among(device, shape.devices.items()) // count for device, count in need.devices if count]
    bounds += [len(shape.addresses.get(port.network, ())) or 1 for port in need.ports]
    bounds += [distinct.allowed for distinct in need.distinct if not distinct.attribute]
    bounds += [shape.max_allocations] if shape.max_allocations else []
    return min(bounds, default=None)
