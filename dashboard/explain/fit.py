"""Finds every obstacle between one need and one node. `checks` does the same for all nodes at once."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import IntEnum
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

from dashboard.explain import devices, rules
from dashboard.facts import (
    BATCH,
    READY,
    SERVICE,
    Claim,
    Distinct,
    Need,
    Node,
    Port,
    Reason,
    Room,
    Rule,
    Shape,
    Verdict,
    WorkKey,
)
from dashboard.wording import counted, listed

DIMENSIONS = {"cpu": "MHz of CPU", "memory": "MB of memory", "disk": "MB of disk", "cores": "whole cores"}
UNITS = {"cpu": " MHz", "memory": " MB", "disk": " MB"}
PortRanges = tuple[tuple[int, int], ...]


class ObstacleKind(IntEnum):
    """Obstacles are ordered from the most to the least fundamental, and a node is classed by its lowest."""

    PLACE = 0  # The node is in another pool or datacenter.
    RULE = 1
    DRIVER = 2
    SIZE = 3  # The node is too small even when it is empty.
    STATE = 4
    DISTINCT = 5
    PORT = 6
    ROOM = 7  # The node is too full at present.
    NONE = 8


class Obstacle(NamedTuple):
    kind: ObstacleKind
    wanted: str  # This wording is the same for every node that has the obstacle.
    actual: str
    subject: Rule | str = ""
    amount: int = 0  # The node has this much of the resource that is short.

    def __str__(self) -> str:
        if isinstance(self.subject, Rule) and self.subject.meaning:
            return self.subject.meaning
        return f"Needs {self.wanted}; {self.actual}." if self.wanted else self.actual


class Lifetime(IntEnum):
    """A lifetime says whether an allocation gives up its room with no person acting, from most to least surely."""

    ENDS = 0
    UNSURE = 1  # Its kind is not known, it is overdue, or it waits itself for a reason that may or may not clear.
    STUCK = 2  # It would end, but it waits for a person itself.
    STAYS = 3


class PlacedAllocation(NamedTuple):
    work: WorkKey
    claim: Claim
    stopping: bool = False
    parent: str = ""  # Its job was dispatched or launched from the job named here.
    wanted_at: float | None = None
    stuck: tuple[Reason, Verdict] | None = None  # It waits itself, with a verdict other than `clears`.

    @property
    def lifetime(self) -> Lifetime:
        if self.stopping:
            return Lifetime.ENDS
        if self.claim.kind == SERVICE:
            return Lifetime.STAYS
        if self.stuck:
            return Lifetime.STUCK if self.stuck[1] is Verdict.NEEDS_ACTION else Lifetime.UNSURE
        return Lifetime.ENDS if self.claim.kind == BATCH and not self.claim.overdue else Lifetime.UNSURE


class Machine:
    """A machine is a node together with the allocations on it."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.allocations: dict[str, PlacedAllocation] = {}
        self._used: dict[str, int] | None = None
        self._lasting: dict[Lifetime, Machine] = {}

    def add(self, key: str, allocation: PlacedAllocation) -> None:
        self.allocations[key] = allocation
        self._used, self._lasting = None, {}

    def remove(self, key: str) -> None:
        self.allocations.pop(key, None)
        self._used, self._lasting = None, {}

    def without(self, *keys: str) -> "Machine":
        if self.allocations.keys().isdisjoint(keys):
            return self
        rest = Machine(self.node)
        rest.allocations = dict(self.allocations)
        for key in keys:
            rest.allocations.pop(key, None)
        return rest

    def after(self, lifetime: Lifetime) -> "Machine":
        """Returns the machine as it would be once the allocations of this lifetime or a shorter one had gone."""
        if lifetime not in self._lasting:
            rest = self._lasting[lifetime] = Machine(self.node)
            rest.allocations = {key: each for key, each in self.allocations.items() if each.lifetime > lifetime}
        rest = self._lasting[lifetime]
        rest.node = self.node
        return rest

    @property
    def used(self) -> dict[str, int]:
        if self._used is None:
            rooms = [allocation.claim.room for allocation in self.allocations.values()]
            self._used = {name: sum(getattr(room, name) for room in rooms) for name in DIMENSIONS}
        return self._used


Spread = Mapping[Distinct, Counter[str]]


def spread_of(need: Need, machines: Iterable[Machine]) -> Spread:
    """Counts, for each distinct rule, the copies that are already placed on nodes with each value."""
    spread: dict[Distinct, Counter[str]] = {distinct: Counter() for distinct in need.distinct}
    for machine in machines if spread else ():
        for distinct, counts in spread.items():
            if (value := distinct_value(distinct, machine.node)) is not None:
                counts[value] += sum(
                    is_sibling(distinct, allocation.work) for allocation in machine.allocations.values()
                )
    return spread


def is_pinned(need: Need) -> bool:
    """Says whether a need asks for one particular node, so that no new node could take it."""
    return bool(need.node) or any(map(rules.names_one_node, need.rules))


def distinct_value(distinct: Distinct, node: Node) -> str | None:
    return rules.resolve(distinct.attribute, node.shape.attributes) if distinct.attribute else node.key


def is_sibling(distinct: Distinct, work: WorkKey) -> bool:
    return (work.namespace, work.job) == (distinct.namespace, distinct.job) and distinct.name in (None, work.name)


def obstacles(need: Need, machine: Machine, spread: Spread) -> list[Obstacle]:
    when_empty = empty_node_obstacles(need, machine.node)
    from_others = occupancy_obstacles(need, machine, spread)
    if need.refusal and not when_empty:
        from_others.append(Obstacle(ObstacleKind.ROOM, "", need.refusal))
    return when_empty + from_others


def empty_node_obstacles(need: Need, node: Node) -> list[Obstacle]:
    """Returns the obstacles that remain when the node is empty."""
    found = [
        *location_obstacles(need, node),
        *requirement_obstacles(need, node.shape),
        *size_obstacles(need, node.shape),
    ]
    if node.state != READY:
        found.append(Obstacle(ObstacleKind.STATE, "", f"It is {node.state}.", node.state))
    return found


def occupancy_obstacles(need: Need, machine: Machine, spread: Spread) -> list[Obstacle]:
    """Returns the obstacles that other allocations cause."""
    return [
        *distinct_obstacles(machine.node, spread),
        *port_obstacles(need, machine),
        *capacity_obstacles(need, machine),
    ]


def in_datacenters(patterns: tuple[str, ...], datacenter: str) -> bool:
    escaped = (re.sub(r"([?\[])", r"[\1]", pattern) for pattern in patterns)
    return not patterns or any(fnmatchcase(datacenter, pattern) for pattern in escaped)


def describe_datacenters(need: Need) -> str:
    return f"datacenter {listed(need.datacenters, joint='or')}"


def location_obstacles(need: Need, node: Node) -> Iterator[Obstacle]:
    if need.pool and node.pool != need.pool:
        yield Obstacle(ObstacleKind.PLACE, f"pool {need.pool}", f"it is in {node.pool}")
    if not in_datacenters(need.datacenters, node.shape.datacenter):
        yield Obstacle(ObstacleKind.PLACE, describe_datacenters(need), f"it is in {node.shape.datacenter}")


def requirement_obstacles(need: Need, shape: Shape) -> Iterator[Obstacle]:
    """Yields the constraints, volumes, devices, networks and drivers that a node does not satisfy."""
    for rule in need.rules:
        if not rules.holds(rule, shape.attributes):
            yield Obstacle(
                ObstacleKind.RULE, rules.describe(rule), f"it is {rules.actual(rule, shape.attributes)}", rule
            )
    for distinct in need.distinct:
        if distinct.attribute and rules.resolve(distinct.attribute, shape.attributes) is None:
            wanted = f"{distinct.attribute} for distinct_property"
            yield Obstacle(ObstacleKind.RULE, wanted, "it is not set", Rule(distinct.attribute, "is_set"))
    for volume, writable in need.volumes:
        if volume not in shape.volumes:
            yield Obstacle(ObstacleKind.RULE, f"host volume {volume}", "it has no such volume")
        elif writable and not shape.volumes[volume]:
            yield Obstacle(ObstacleKind.RULE, f"host volume {volume} writable", "it is read-only")
    for demand in devices.demands_of(need.devices):
        if (present := devices.available(demand.kind, demand.earlier, shape.devices)) < demand.total:
            kind = ObstacleKind.SIZE if present else ObstacleKind.RULE
            yield Obstacle(kind, demand.wanted, f"it has {present}", "", present)
    if need.network_mode and need.network_mode not in shape.network_modes:
        yield Obstacle(ObstacleKind.RULE, f"network mode {need.network_mode}", "it has no such network")
    for network in need.networks:
        if rules.resolve(network, shape.attributes) not in shape.addresses:
            yield Obstacle(ObstacleKind.RULE, f"host network {network}", "it has no such network")
    for driver in need.drivers:
        if problem := shape.drivers.get(driver, "not detected"):
            yield Obstacle(ObstacleKind.DRIVER, f"driver {driver}", f"it is {problem}", driver)


def requested_amounts(need: Need, shape: Shape) -> Iterator[tuple[str, int]]:
    """Yields each resource that a need requests, with its amount. Reserved cores add their speed to the CPU."""
    room = need.room
    if room.cores and room.cores <= shape.room.cores:
        room = Room(room.cpu + room.cores * shape.core_speed, room.memory, room.disk, room.cores)
    return ((name, amount) for name in DIMENSIONS if (amount := getattr(room, name)))


@lru_cache(maxsize=8192)
def describe_amount(name: str, amount: int) -> str:
    return "1 whole core" if (name, amount) == ("cores", 1) else f"{amount:,} {DIMENSIONS[name]}"


def describe_request(need: Need, name: str, amount: int) -> str:
    """Describes one of `requested_amounts`. CPU that comes from whole cores is given as those cores."""
    if name != "cpu" or amount == need.room.cpu:
        return describe_amount(name, amount)
    besides = f" and {need.room.cpu:,} MHz" if need.room.cpu else ""
    return f"{describe_amount('cores', need.room.cores)}{besides} ({describe_amount(name, amount)})"


def figure(name: Rule | str, amount: int) -> str:
    """Formats an amount for a sentence that has just named the resource."""
    return f"{amount:,}{UNITS.get(str(name), '')}"


def in_units(name: Rule | str, amount: int) -> str:
    return counted(amount, "core") if name == "cores" else figure(name, amount)


def size_obstacles(need: Need, shape: Shape) -> Iterator[Obstacle]:
    for name, amount in requested_amounts(need, shape):
        if amount > (total := getattr(shape.room, name)):
            actual = f"it has {figure(name, total)} in all, {figure(name, amount - total)} short"
            yield Obstacle(ObstacleKind.SIZE, describe_request(need, name, amount), actual, name, total)


def describe_distinct(distinct: Distinct) -> str:
    if distinct.attribute:
        return f"at most {distinct.allowed} for each {distinct.attribute} (distinct_property)"
    return "a node to itself (distinct_hosts)"


def distinct_obstacles(node: Node, spread: Spread) -> Iterator[Obstacle]:
    for distinct, counts in spread.items():
        value = distinct_value(distinct, node)
        if value is not None and counts[value] >= distinct.allowed:
            actual = f'"{value}" already has {counts[value]}' if distinct.attribute else "it already has a copy"
            yield Obstacle(ObstacleKind.DISTINCT, describe_distinct(distinct), actual)


def addresses_on(network: str, shape: Shape) -> tuple[str, ...]:
    return shape.addresses.get(rules.resolve(network, shape.attributes) or "", ())


def reservations(network: str, shape: Shape) -> tuple[PortRanges, ...]:
    """Returns the ports that a node reserves for itself, for each of its addresses on a host network."""
    if not shape.reserved_on_address:
        return (shape.reserved_ports,)
    addresses = addresses_on(network, shape) or ("",)
    return tuple(shape.reserved_ports + shape.reserved_on_address.get(address, ()) for address in addresses)


def is_reserved(number: int, by_address: Iterable[PortRanges]) -> bool:
    return all(any(low <= number <= high for low, high in ranges) for ranges in by_address)


def port_is_held(machine: Machine, port: Port) -> bool:
    """Says whether allocations hold a port on all of its network's addresses."""
    shape = machine.node.shape
    addresses = addresses_on(port.network, shape)
    if reserved := shape.reserved_on_address:
        addresses = tuple(address for address in addresses if not is_reserved(port.number, [reserved.get(address, ())]))
    held = {
        address
        for allocation in machine.allocations.values()
        for address, number in allocation.claim.ports
        if number == port.number and address in addresses
    }
    return bool(held) and len(held) == len(set(addresses))


def port_obstacles(need: Need, machine: Machine) -> Iterator[Obstacle]:
    for port in need.ports:
        if is_reserved(port.number, reservations(port.network, machine.node.shape)):
            yield Obstacle(ObstacleKind.PORT, f"port {port.number}", "the node reserves it for itself")
        elif port_is_held(machine, port):
            yield Obstacle(ObstacleKind.PORT, f"port {port.number}", "an allocation holds it")


def free_devices(machine: Machine) -> dict[str, int]:
    free = dict(machine.node.shape.devices)
    for allocation in machine.allocations.values():
        for device, count in allocation.claim.devices:
            free[device] = max(free.get(device, 0) - count, 0)
    return free


def capacity_obstacles(need: Need, machine: Machine) -> Iterator[Obstacle]:
    """Yields the resources of which a node has enough in total, but too little free."""
    shape = machine.node.shape
    for name, amount in requested_amounts(need, shape):
        total = getattr(shape.room, name)
        if total >= amount > (free := max(total - machine.used[name], 0)):
            actual = f"it has {figure(name, free)} free of {total:,}, {figure(name, amount - free)} short"
            yield Obstacle(ObstacleKind.ROOM, describe_request(need, name, amount), actual, name, free)
    for demand in devices.demands_of(need.devices):
        total = devices.available(demand.kind, demand.earlier, shape.devices)
        if total >= demand.total > (free := devices.available(demand.kind, demand.earlier, free_devices(machine))):
            present = sum(devices.counts_by_model(demand.kind, shape.devices))
            yield Obstacle(ObstacleKind.ROOM, demand.wanted, f"it has {free} free of {present}", "", free)
    if 0 < shape.max_allocations <= len(machine.allocations):
        yield Obstacle(ObstacleKind.ROOM, "an allocation slot", f"it has all {shape.max_allocations} that it allows")


def lowest(found: Iterable[Obstacle]) -> ObstacleKind:
    return min((obstacle.kind for obstacle in found), default=ObstacleKind.NONE)


def in_the_way(need: Need, allocation: PlacedAllocation, kind: ObstacleKind) -> bool:
    """Says whether this allocation holds some of what the need lacks, on a node whose obstacle is `kind`."""
    if kind is ObstacleKind.DISTINCT:
        return any(is_sibling(distinct, allocation.work) for distinct in need.distinct)
    if kind is ObstacleKind.PORT:
        return any(port.number == number for port in need.ports for _, number in allocation.claim.ports)
    return kind is ObstacleKind.ROOM


def holds_any(claim: Claim, lacking: Collection[Rule | str], need: Need) -> bool:
    """Says whether a claim holds something that a full node lacks, given the subjects of that node's obstacles."""
    if any(getattr(claim.room, name) for name in DIMENSIONS if name in lacking):
        return True
    # An obstacle without a subject is a lack of devices, or else of allocation slots.
    return "" in lacking and (bool(claim.devices) or not need.devices)


def copies_held(need: Need, shape: Shape) -> int | None:
    """Returns how many copies an empty node of this shape takes, or None if nothing bounds it."""
    bounds = [getattr(shape.room, name) // amount for name, amount in requested_amounts(need, shape)]
    bounds += [devices.usable(d.kind, d.smallest, shape.devices) // d.total for d in devices.demands_of(need.devices)]
    bounds += [len(shape.addresses.get(port.network, ())) or 1 for port in need.ports]
    bounds += [distinct.allowed for distinct in need.distinct if not distinct.attribute]
    bounds += [shape.max_allocations] if shape.max_allocations else []
    return min(bounds, default=None)
