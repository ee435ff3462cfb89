"""Finds every obstacle between one need and one node. `checks` does the same for all nodes at once."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import IntEnum
from fnmatch import fnmatchcase
from operator import attrgetter
from typing import NamedTuple

from dashboard.explain import devices, peers, ports, rules, taints
from dashboard.explain.dialect import Dialect
from dashboard.explain.units import CLOCK_SCALE, RESOURCES, describe_amount, figure, scale_of
from dashboard.facts import (
    BATCH,
    SERVICE,
    Alternatives,
    Claim,
    Distinct,
    Need,
    Node,
    PeerRelation,
    PeerRule,
    PlacementBlocker,
    Port,
    Reason,
    Room,
    Rule,
    Shape,
    Verdict,
    WorkKey,
)
from dashboard.wording import listed

Subject = Rule | Alternatives | PlacementBlocker | PeerRule | str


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
    subject: Subject = ""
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
        self._used: Usage | None = None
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
    def used(self) -> Mapping[str, int]:
        if self._used is None:
            self._used = Usage(self.allocations.values())
        return self._used


class Usage(dict[str, int]):
    """Maps each field of `Room` to its sum, which is worked out when it is first asked for."""

    __slots__ = ("allocations",)

    def __init__(self, allocations: Collection[PlacedAllocation]) -> None:
        self.allocations = allocations

    def __missing__(self, name: str) -> int:
        total = self[name] = sum(map(attrgetter(f"claim.room.{name}"), self.allocations))
        return total


Spread = Mapping[Distinct | PeerRule, Counter[str]]


def spread_of(need: Need, machines: Collection[Machine], dialect: Dialect) -> Spread:
    """Counts, for each distinct rule and peer rule, the allocations that are already on nodes with each value."""
    spread: dict[Distinct | PeerRule, Counter[str]] = {}
    for distinct in need.distinct:
        counts = spread[distinct] = Counter()
        for machine in machines:
            if (value := distinct_value(distinct, machine.node)) is not None:
                counts[value] += sum(is_sibling(distinct, each.work) for each in machine.allocations.values())
    held = {rule for machine in machines for each in machine.allocations.values() for rule in each.claim.repels}
    for rule in (*need.peers, *sorted((rule for rule in held if peers.selects_need(rule, need)), key=repr)):
        counts, group = spread.setdefault(rule, Counter()), peers.group_of(rule, need)
        for machine in machines:
            value = machine.node.shape.attributes.get(rule.attribute)
            if value is not None and counts_node(rule, need, machine.node, dialect):
                counts[value] += count_peers(machine, group)
    return spread


def count_peers(machine: Machine, group: peers.PeerGroup) -> int:
    return sum(peers.counts(group, each.work.namespace, each.claim) for each in machine.allocations.values())


def counts_node(rule: PeerRule, need: Need, node: Node, dialect: Dialect) -> bool:
    """Says whether a node is part of its domain. Only a spread leaves any out."""
    if rule.relation is not PeerRelation.SPREAD:
        return True
    attributes = node.shape.attributes
    if any(each.attribute not in attributes for each in need.peers if each.relation is PeerRelation.SPREAD):
        return False
    if rule.only_tolerated and taints.untolerated(taints.listed_taints(node), need.tolerations):
        return False
    return not rule.only_matching or (
        all(dialect.holds(each, attributes) for each in need.rules)
        and all(meets_any(each, attributes, dialect) for each in need.alternatives if not each.origin)
    )


def meets_any(alternatives: Alternatives, attributes: Mapping[str, str], dialect: Dialect) -> bool:
    return any(all(dialect.holds(rule, attributes) for rule in term) for term in alternatives.terms)


def describe_alternatives(alternatives: Alternatives, dialect: Dialect) -> str:
    terms = [" and ".join(map(dialect.describe_rule, term)) for term in alternatives.terms[:3]]
    terms = [f"({term})" if " and " in term and len(terms) > 1 else term for term in terms]
    wanted = listed(terms, joint="or", total=len(alternatives.terms)) or "a term that is not empty"
    return f"{wanted} for {alternatives.origin}" if alternatives.origin else wanted


def is_pinned(need: Need, dialect: Dialect) -> bool:
    """Says whether a need asks for one particular node, so that no new node could take it."""
    return (
        bool(need.node)
        or any(map(dialect.names_one_node, need.rules))
        or any(all(any(map(dialect.names_one_node, term)) for term in each.terms) for each in need.alternatives)
    )


def distinct_value(distinct: Distinct, node: Node) -> str | None:
    return rules.resolve(distinct.attribute, node.shape.attributes) if distinct.attribute else node.key


def is_sibling(distinct: Distinct, work: WorkKey) -> bool:
    return (work.namespace, work.job) == (distinct.namespace, distinct.job) and distinct.name in (None, work.name)


def obstacles(need: Need, machine: Machine, spread: Spread, dialect: Dialect) -> list[Obstacle]:
    when_empty = empty_node_obstacles(need, machine.node, dialect)
    from_others = occupancy_obstacles(need, machine, spread, dialect)
    if need.refusal and not when_empty:
        from_others.append(Obstacle(ObstacleKind.ROOM, "", need.refusal))
    return when_empty + from_others


def empty_node_obstacles(need: Need, node: Node, dialect: Dialect) -> list[Obstacle]:
    """Returns the obstacles that remain when the node is empty."""
    found = [
        *location_obstacles(need, node),
        *requirement_obstacles(need, node, dialect),
        *size_obstacles(need, node.shape),
    ]
    if (state := taints.state_keeping_out(taints.service_of(node), need.tolerations, dialect)) is not None:
        found.append(Obstacle(ObstacleKind.STATE, "", f"It is {state}.", state))
    return found


def occupancy_obstacles(need: Need, machine: Machine, spread: Spread, dialect: Dialect) -> list[Obstacle]:
    """Returns the obstacles that other allocations cause."""
    return [
        *distinct_obstacles(machine.node, spread, dialect),
        *peer_obstacles(need, machine.node, spread, dialect),
        *port_obstacles(need, machine, dialect),
        *capacity_obstacles(need, machine, dialect),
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


def requirement_obstacles(need: Need, node: Node, dialect: Dialect) -> Iterator[Obstacle]:
    """Yields the rules, volumes, devices, networks, taints and drivers that keep a need off a node."""
    shape = node.shape
    for blocker in need.blockers:
        yield Obstacle(ObstacleKind.RULE, blocker.wanted, blocker.actual, blocker)
    for rule in need.rules:
        if not dialect.holds(rule, shape.attributes):
            yield Obstacle(
                ObstacleKind.RULE, dialect.describe_rule(rule), f"it is {rules.actual(rule, shape.attributes)}", rule
            )
    for alternatives in need.alternatives:
        if not meets_any(alternatives, shape.attributes, dialect):
            wanted = describe_alternatives(alternatives, dialect)
            yield Obstacle(ObstacleKind.RULE, wanted, "it does not match", alternatives)
    for distinct in need.distinct:
        if distinct.attribute and rules.resolve(distinct.attribute, shape.attributes) is None:
            wanted = dialect.describe_distinct_attribute(distinct.attribute)
            yield Obstacle(ObstacleKind.RULE, wanted, "it is not set", Rule(distinct.attribute, "is_set"))
    for volume, writable in need.volumes:
        if volume not in shape.volumes:
            yield Obstacle(ObstacleKind.RULE, f"host volume {volume}", "it has no such volume")
        elif writable and not shape.volumes[volume]:
            yield Obstacle(ObstacleKind.RULE, f"host volume {volume} writable", "it is read-only")
    for demand in devices.demands_of(need.devices, dialect):
        if (present := devices.available(demand.kind, demand.earlier, shape.devices, dialect)) < demand.total:
            kind = ObstacleKind.SIZE if present else ObstacleKind.RULE
            yield Obstacle(kind, demand.wanted, f"it has {present}", "", present)
    if need.network_mode and need.network_mode not in shape.network_modes:
        yield Obstacle(ObstacleKind.RULE, f"network mode {need.network_mode}", "it has no such network")
    for network in need.networks:
        if rules.resolve(network, shape.attributes) not in shape.addresses:
            yield Obstacle(ObstacleKind.RULE, f"host network {network}", "it has no such network")
    if shape.taints and (wanted := taints.toleration_wanted(node, need.tolerations)):
        yield Obstacle(ObstacleKind.RULE, wanted, "the work lacks it", taints.TAINT)
    for driver in need.drivers:
        if problem := shape.drivers.get(driver, "not detected"):
            yield Obstacle(ObstacleKind.DRIVER, f"driver {driver}", f"it is {problem}", driver)


def requested_amounts(need: Need, shape: Shape) -> Iterator[tuple[str, int]]:
    """Yields each resource that a need requests, with its amount. Reserved cores add their speed to the CPU."""
    room = need.room
    if room.cores and room.cores <= shape.room.cores:
        room = Room(room.cpu + room.cores * shape.core_speed, room.memory, room.disk, room.cores)
    return ((name, amount) for name in scale_of(room).names if (amount := getattr(room, name)))


def describe_request(need: Need, name: str, amount: int) -> str:
    """Describes one of `requested_amounts`. CPU that comes from whole cores is given as those cores."""
    if name != "cpu" or amount == need.room.cpu:
        return describe_amount(name, amount)
    besides = f" and {figure('cpu', need.room.cpu)}" if need.room.cpu else ""
    return f"{describe_amount('cores', need.room.cores)}{besides} ({describe_amount(name, amount)})"


def size_obstacles(need: Need, shape: Shape) -> Iterator[Obstacle]:
    for name, amount in requested_amounts(need, shape):
        if amount > (total := getattr(shape.room, name)):
            actual = f"it has {figure(name, total)} in all, {figure(name, amount - total)} short"
            yield Obstacle(ObstacleKind.SIZE, describe_request(need, name, amount), actual, name, total)


def distinct_obstacles(node: Node, spread: Spread, dialect: Dialect) -> Iterator[Obstacle]:
    for distinct, counts in spread.items():
        if not isinstance(distinct, Distinct):
            continue
        value = distinct_value(distinct, node)
        if value is not None and counts[value] >= distinct.allowed:
            actual = f'"{value}" already has {counts[value]}' if distinct.attribute else "it already has a copy"
            yield Obstacle(ObstacleKind.DISTINCT, dialect.describe_distinct(distinct), actual)


def peer_obstacles(need: Need, node: Node, spread: Spread, dialect: Dialect) -> Iterator[Obstacle]:
    near = [spread[rule] for rule in need.peers if rule.relation is PeerRelation.NEAR]
    is_first = bool(near) and not any(counts.total() for counts in near) and peers.may_be_first(need)
    for rule, counts in spread.items():
        if isinstance(rule, PeerRule) and (actual := peer_conflict(rule, need, node, counts, is_first=is_first)):
            yield Obstacle(ObstacleKind.DISTINCT, dialect.describe_peer_rule(rule), actual, rule)


def peer_conflict(rule: PeerRule, need: Need, node: Node, counts: Counter[str], *, is_first: bool) -> str:
    """Says how a node's domain breaks a peer rule, or returns "" if it does not."""
    value = node.shape.attributes.get(rule.attribute)
    if value is None:
        return f"it has no {rule.attribute}" if rule.relation in (PeerRelation.NEAR, PeerRelation.SPREAD) else ""
    has = f"{rules.quoted(value)} has {counts[value] or 'none'}"
    if rule.relation is PeerRelation.NEAR:
        return "" if counts[value] or is_first else has
    if rule.relation is not PeerRelation.SPREAD:
        return has if counts[value] else ""
    enough = len(counts) >= max(rule.min_domains, 1)
    least = min(counts.values()) if enough else 0
    if counts[value] + peers.selects_need(rule, need) - least <= rule.max_skew:
        return ""
    return f"{has}, and the emptiest {f'has {least}' if enough else 'counts as having 0'}"


def free_addresses(machine: Machine, port: Port, dialect: Dialect) -> list[str]:
    held = {
        address
        for allocation in machine.allocations.values()
        for address, number in allocation.claim.ports
        if number == port.number
    }
    addresses = dialect.addresses_for(port, machine.node.shape)
    return [address for address in addresses if not any(dialect.addresses_overlap(address, each) for each in held)]


def port_is_held(machine: Machine, port: Port, dialect: Dialect) -> bool:
    """Says whether allocations hold a port on all the addresses that a copy could use."""
    return not free_addresses(machine, port, dialect) and bool(dialect.addresses_for(port, machine.node.shape))


def port_obstacles(need: Need, machine: Machine, dialect: Dialect) -> Iterator[Obstacle]:
    for port in need.ports:
        if ports.is_reserved(port.number, ports.reservations(port.network, machine.node.shape)):
            yield Obstacle(ObstacleKind.PORT, dialect.describe_port(port), "the node reserves it for itself")
        elif port_is_held(machine, port, dialect):
            yield Obstacle(ObstacleKind.PORT, dialect.describe_port(port), "an allocation holds it")


def free_devices(machine: Machine) -> dict[str, int]:
    free = dict(machine.node.shape.devices)
    for allocation in machine.allocations.values():
        for device, count in allocation.claim.devices:
            free[device] = max(free.get(device, 0) - count, 0)
    return free


def capacity_obstacles(need: Need, machine: Machine, dialect: Dialect) -> Iterator[Obstacle]:
    """Yields the resources of which a node has enough in total, but too little free."""
    shape = machine.node.shape
    for name, amount in requested_amounts(need, shape):
        total = getattr(shape.room, name)
        if total >= amount > (free := max(total - machine.used[name], 0)):
            whole = f"{total:,}" if name in CLOCK_SCALE.names else figure(name, total)
            actual = f"it has {figure(name, free)} free of {whole}, {figure(name, amount - free)} short"
            yield Obstacle(ObstacleKind.ROOM, describe_request(need, name, amount), actual, name, free)
    for demand in devices.demands_of(need.devices, dialect):
        total = devices.available(demand.kind, demand.earlier, shape.devices, dialect)
        free = devices.available(demand.kind, demand.earlier, free_devices(machine), dialect)
        if total >= demand.total > free:
            present = sum(devices.counts_by_model(demand.kind, shape.devices, dialect))
            yield Obstacle(ObstacleKind.ROOM, demand.wanted, f"it has {free} free of {present}", "", free)
    if 0 < shape.max_allocations <= len(machine.allocations):
        yield Obstacle(ObstacleKind.ROOM, dialect.slot, f"it has all {shape.max_allocations} that it allows")


def lowest(found: Iterable[Obstacle]) -> ObstacleKind:
    return min((obstacle.kind for obstacle in found), default=ObstacleKind.NONE)


def in_the_way(need: Need, allocation: PlacedAllocation, kind: ObstacleKind, shape: Shape, dialect: Dialect) -> bool:
    """Says whether this allocation holds some of what the need lacks, on a node whose obstacle is `kind`."""
    claim = allocation.claim
    if kind is ObstacleKind.DISTINCT:
        apart = (rule for rule in need.peers if rule.relation is not PeerRelation.NEAR)
        return (
            any(is_sibling(distinct, allocation.work) for distinct in need.distinct)
            or any(peers.counts((rule,), allocation.work.namespace, claim) for rule in apart)
            or any(peers.selects_need(rule, need) for rule in claim.repels)
        )
    if kind is ObstacleKind.PORT:
        return any(
            dialect.addresses_overlap(wanted, held)
            for port in need.ports
            for held, number in claim.ports
            if number == port.number
            for wanted in dialect.addresses_for(port, shape) or (held,)
        )
    return kind is ObstacleKind.ROOM


def holds_any(claim: Claim, lacking: Collection[Subject], need: Need) -> bool:
    """Says whether a claim holds something that a full node lacks, given the subjects of that node's obstacles."""
    if any(getattr(claim.room, name) for name in RESOURCES if name in lacking):
        return True
    # An obstacle without a subject is a lack of devices, or else of allocation slots.
    return "" in lacking and (bool(claim.devices) or not need.devices)


def copies_held(need: Need, shape: Shape, dialect: Dialect) -> int | None:
    """Returns how many copies an empty node of this shape takes, or None if nothing bounds it."""
    bounds = [getattr(shape.room, name) // amount for name, amount in requested_amounts(need, shape)]
    for demand in devices.demands_of(need.devices, dialect):
        bounds.append(devices.usable(demand.kind, demand.smallest, shape.devices, dialect) // demand.total)
    bounds += [1] if peers.keeps_apart(need) else []
    bounds += [len(shape.addresses.get(port.network, ())) or 1 for port in need.ports]
    bounds += [distinct.allowed for distinct in need.distinct if not distinct.attribute]
    bounds += [shape.max_allocations] if shape.max_allocations else []
    return min(bounds, default=None)
