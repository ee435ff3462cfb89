"""Tests one need against all nodes at once, in NumPy columns.

`fit` makes the same tests on a single node, and tests/explain/test_columns.py checks that the two agree.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dashboard.explain import devices, fit, occupancy, rules
from dashboard.explain.fit import Lifetime, ObstacleKind
from dashboard.explain.occupancy import Amounts, Measure, Occupancy, as_float
from dashboard.explain.table import Mask, NodeTable, Rows, ValueTest
from dashboard.facts import READY, Need, Node, Port, Room, Rule


class NodeCheck(NamedTuple):
    """A check is one requirement with the nodes that fail it. Rows that have no node may hold either value."""

    kind: ObstacleKind
    failing: Mask
    wanted: str | Callable[[Node], str]  # This is a function if the wording differs between nodes.
    subject: Rule | str = ""
    amounts: Amounts | None = None  # For a check of a resource, this is how much of it each node has.
    variants: NDArray[Any] | None = None  # Nodes that are equal in this column get the same wording.


class Matcher:
    """A matcher tests one need against a table. It keeps its results, so only a changed node is tested again."""

    def __init__(self, need: Need, table: NodeTable) -> None:
        self.need, self.table = need, table
        self.occupancy = Occupancy.of(table)
        self.tests = list(requirements(need, table))
        self.reserved = [table.cached(port_test, port) for port in need.ports]
        self.devices = devices.demands_of(need.devices)
        self.version = -1
        self._usable: Mask = table.present
        self._furthest = ObstacleKind.PLACE

    def usable(self) -> tuple[Mask, ObstacleKind]:
        """Returns the nodes that would fit if they were empty, and the obstacle of the one that would come closest."""
        if self.version != self.table.node_version:
            self.group_empty_nodes()
        return self._usable, self._furthest

    def group_empty_nodes(self) -> tuple[list[NodeCheck], dict[ObstacleKind, Mask]]:
        """Returns the checks of empty nodes and the groups that they make, which are too large to keep per need."""
        checks = list(self.empty_node_checks())
        groups = group_by_obstacle(self.table.present, checks)
        self.version, self._furthest = self.table.node_version, max(groups, default=ObstacleKind.PLACE)
        usable = groups.pop(ObstacleKind.NONE, None)
        self._usable = np.zeros(len(self.table.present), bool) if usable is None else usable
        return checks, groups

    def current_occupancy(self, *, after: Lifetime | None = None) -> Occupancy:
        """Returns what is in use on the nodes, leaving out the allocation that the need replaces.

        With `after`, it also leaves out the allocations of that lifetime or a shorter one.
        """
        found = self.occupancy if after is None else self.occupancy.after(after)
        return found.without([self.need.replaces]) if self.need.replaces else found

    def fitting(self, among: Mask, taken: Occupancy) -> Mask | None:
        """Returns those of these usable nodes that have room, given the allocations in `taken`, or None if none has."""
        return group_by_obstacle(among, self.occupancy_checks(taken)).get(ObstacleKind.NONE)

    def empty_node_checks(self) -> Iterator[NodeCheck]:
        """Yields the checks that an empty node can fail."""
        for kind, test, wanted, subject in self.tests:
            yield NodeCheck(kind, test.failing(), wanted, subject)
        for demand in self.devices:
            total = self.occupancy.column(Measure(occupancy.total_devices, (demand.kind, demand.earlier)))
            short = total < as_float(demand.total)
            yield NodeCheck(ObstacleKind.RULE, short & (total == 0), demand.wanted)
            yield NodeCheck(ObstacleKind.SIZE, short & (total != 0), demand.wanted, amounts=total)
        for test, wanted in self.network_tests():
            yield NodeCheck(ObstacleKind.RULE, test.failing(), wanted)
        yield from self.room_checks(ObstacleKind.SIZE, self.occupancy, occupancy.TOTAL)
        ready: ValueTest = self.table.cached(state_test)
        yield NodeCheck(ObstacleKind.STATE, ready.failing(), state_of, variants=ready.column.codes())

    def network_tests(self) -> Iterator[tuple[ValueTest, str]]:
        if mode := self.need.network_mode:
            yield self.table.cached(property_test, has_network_mode, mode), f"network mode {mode}"
        for network in self.need.networks:
            yield self.table.cached(property_test, has_network, network), f"host network {network}"

    def occupancy_checks(self, taken: Occupancy) -> Iterator[NodeCheck]:
        """Yields the checks that a node can fail because of other allocations. They apply only to usable nodes."""
        for distinct in dict.fromkeys(self.need.distinct):
            rows = taken.copies(distinct)
            if distinct.attribute:
                values = self.table.column(value_of, distinct.attribute)
                codes = values.codes()
                counts = np.bincount(codes.take(rows), minlength=len(values.values)).take(codes)
            else:
                counts = np.bincount(rows, minlength=len(self.table.present))
            yield NodeCheck(ObstacleKind.DISTINCT, counts >= distinct.allowed, fit.describe_distinct(distinct))
        for port, reserved in zip(self.need.ports, self.reserved, strict=True):
            held = taken.column(Measure(fit.port_is_held, (port,), bool, tags=(port.number,)))
            yield NodeCheck(ObstacleKind.PORT, reserved.failing() | held, f"port {port.number}")
        yield from self.room_checks(ObstacleKind.ROOM, taken, occupancy.FREE)
        for demand in self.devices:
            free = taken.column(Measure(occupancy.free_devices, (demand.kind, demand.earlier)))
            yield NodeCheck(ObstacleKind.ROOM, free < as_float(demand.total), demand.wanted, amounts=free)
        yield NodeCheck(ObstacleKind.ROOM, taken.column(occupancy.NO_SLOT), "an allocation slot")

    def room_checks(self, kind: ObstacleKind, taken: Occupancy, measures: dict[str, Measure]) -> Iterator[NodeCheck]:
        for name, measure in measures.items():
            if name == "cpu" and self.need.room.cores:
                has, requested = taken.column(measure), self.cpu_with_cores(self.need.room)
                yield NodeCheck(kind, (has < requested) & (requested != 0), self.cpu_wanted_of, name, has, requested)
            elif amount := getattr(self.need.room, name):
                has = taken.column(measure)
                yield NodeCheck(kind, has < as_float(amount), fit.describe_amount(name, amount), name, has)

    def cpu_with_cores(self, room: Room) -> Amounts:
        """Returns the CPU needed on each node. Reserved cores add their speed, on a node that has enough cores."""
        cores, column = as_float(room.cores), self.occupancy.column
        pinned = np.where(column(occupancy.TOTAL["cores"]) >= cores, column(occupancy.CORE_SPEED) * cores, 0)
        return pinned + as_float(room.cpu)

    def cpu_wanted_of(self, node: Node) -> str:
        return fit.describe_request(self.need, "cpu", dict(fit.requested_amounts(self.need, node.shape))["cpu"])

    def copies_within(self, rows: Rows, taken: Occupancy, measures: dict[str, Measure], room: Room) -> Amounts:
        """Returns how many times `room` goes into each row's measured resources, and into its ports and rules."""
        held = np.full(len(rows), np.inf)
        for name, measure in measures.items():
            if name == "cpu" and room.cores:
                requested, unbounded = self.cpu_with_cores(room).take(rows), np.full(len(rows), np.inf)
                has = taken.column(measure).take(rows)
                held = np.minimum(held, np.divide(has, requested, out=unbounded, where=requested != 0))
            elif amount := getattr(room, name):
                held = np.minimum(held, taken.column(measure).take(rows) / as_float(amount))
        for port in self.need.ports:
            held = np.minimum(held, self.occupancy.column(Measure(occupancy.address_count, (port.network,))).take(rows))
        for distinct in self.need.distinct:
            if not distinct.attribute:
                held = np.minimum(held, distinct.allowed)
        return held

    def copies_held(self, rows: Rows) -> int | None:
        """Returns the most copies that one of these nodes takes when it is empty, or None if nothing bounds that."""
        column = self.occupancy.column
        held = self.copies_within(rows, self.occupancy, occupancy.TOTAL, self.need.room)
        held = np.minimum(held, column(occupancy.TOTAL_SLOTS).take(rows))
        for demand in self.devices:
            usable = column(Measure(occupancy.usable_devices, (demand.kind, demand.smallest)))
            held = np.minimum(held, usable.take(rows) / as_float(demand.total))
        most = max(set(np.floor(held).tolist()) - {0, np.inf}, default=None)
        return None if most is None else int(most)

    def copies_fitting(self, rows: Rows, taken: Occupancy, room: Room | None = None) -> int:
        """Returns how many more copies these nodes take together. Each must have no obstacle but room."""
        held = self.copies_within(rows, taken, occupancy.FREE, room or self.need.room)
        held = np.minimum(held, taken.column(occupancy.FREE_SLOTS).take(rows))
        for demand in self.devices:
            free = taken.column(Measure(occupancy.free_devices, (demand.kind, demand.earlier)))
            held = np.minimum(held, free.take(rows) / as_float(demand.total))
        held = np.floor(np.minimum(held, 2**31))
        total = held.sum()
        for distinct in (distinct for distinct in self.need.distinct if distinct.attribute):
            values = self.table.column(value_of, distinct.attribute)
            codes, size = values.codes(), len(values.values)
            allowed = distinct.allowed - np.bincount(codes.take(taken.copies(distinct)), minlength=size)
            total = min(total, np.minimum(np.bincount(codes.take(rows), held, size), allowed.clip(0)).sum())
        return int(total)


def group_by_obstacle(among: Mask, checks: Iterable[NodeCheck]) -> dict[ObstacleKind, Mask]:
    """Groups nodes by the most fundamental kind of check that they fail. No group is empty."""
    failing: dict[ObstacleKind, Mask] = {}
    for check in checks:
        failing[check.kind] = failing[check.kind] | check.failing if check.kind in failing else check.failing
    groups, left = {}, np.count_nonzero(among)
    for kind in sorted(failing):
        if left and (stopped := np.count_nonzero(group := among & failing[kind])):
            groups[kind], among, left = group, among ^ group, left - stopped
    if left:
        groups[ObstacleKind.NONE] = among
    return groups


Requirement = tuple[ObstacleKind, ValueTest, str, Rule | str]


def requirements(need: Need, table: NodeTable) -> Iterator[Requirement]:
    """Yields the tests of a node's own properties, each with its kind, its wording and its subject."""
    yield from location_requirements(need, table)
    for rule in need.rules:
        yield ObstacleKind.RULE, table.cached(rule_test, rule), rules.describe(rule), rule
    for attribute in (distinct.attribute for distinct in need.distinct if distinct.attribute):
        rule = Rule(attribute, "is_set")
        yield ObstacleKind.RULE, table.cached(rule_test, rule), f"{attribute} for distinct_property", rule
    for volume, writable in need.volumes:
        yield ObstacleKind.RULE, table.cached(property_test, has_volume, volume), f"host volume {volume}", ""
        if writable:
            test = table.cached(property_test, is_not_read_only, volume)
            yield ObstacleKind.RULE, test, f"host volume {volume} writable", ""
    for driver in need.drivers:
        yield ObstacleKind.DRIVER, table.cached(driver_test, driver), f"driver {driver}", driver


def location_requirements(need: Need, table: NodeTable) -> Iterator[Requirement]:
    if need.pool:
        yield ObstacleKind.PLACE, table.cached(pool_test, need.pool), f"pool {need.pool}", ""
    if need.datacenters:
        yield ObstacleKind.PLACE, table.cached(datacenter_test, need.datacenters), fit.describe_datacenters(need), ""


def in_location(need: Need, table: NodeTable) -> Mask:
    """Returns the nodes that are in the need's pool and datacenters."""
    mask = table.present
    for _, test, _, _ in location_requirements(need, table):
        mask = mask & ~test.failing()
    return mask


def rule_test(table: NodeTable, rule: Rule) -> ValueTest:
    left, operator, right = rule.left, rule.operator, rule.right
    if rules.attribute_of(right) is None:
        special = (None, "", right) if operator in rules.EQUALITIES else None
        return ValueTest(table.column(value_of, left), rules.predicate_for(operator, right), special)
    if rules.attribute_of(left) is None:
        special = (None, "", left) if operator in rules.EQUALITIES else None
        return ValueTest(table.column(value_of, right), partial(rules.compares, operator, left), special)
    return ValueTest(table.column(values_of, left, right), lambda pair: rules.compares(operator, *pair))


def pool_test(table: NodeTable, pool: str) -> ValueTest:
    return ValueTest(table.column(pool_of), lambda actual: actual == pool)


def datacenter_test(table: NodeTable, patterns: tuple[str, ...]) -> ValueTest:
    return ValueTest(table.column(datacenter_of), partial(fit.in_datacenters, patterns))


def driver_test(table: NodeTable, driver: str) -> ValueTest:
    return ValueTest(table.column(driver_problem, driver), lambda problem: not problem)


def state_test(table: NodeTable) -> ValueTest:
    return ValueTest(table.column(state_of), lambda state: state == READY)


def port_test(table: NodeTable, port: Port) -> ValueTest:
    return ValueTest(table.column(reservations_of, port.network), lambda found: not fit.is_reserved(port.number, found))


def property_test(table: NodeTable, has: Callable[[Node, str], bool], name: str) -> ValueTest:
    return ValueTest(table.column(has, name), bool)


def value_of(node: Node, target: str) -> str | None:
    return rules.resolve(target, node.shape.attributes)


def values_of(node: Node, left: str, right: str) -> tuple[str | None, str | None]:
    return value_of(node, left), value_of(node, right)


def pool_of(node: Node) -> str:
    return node.pool


def datacenter_of(node: Node) -> str:
    return node.shape.datacenter


def state_of(node: Node) -> str:
    return node.state


def driver_problem(node: Node, driver: str) -> str:
    return node.shape.drivers.get(driver, "not detected")


def reservations_of(node: Node, network: str) -> tuple[fit.PortRanges, ...]:
    return fit.reservations(network, node.shape)


def has_volume(node: Node, volume: str) -> bool:
    return volume in node.shape.volumes


def is_not_read_only(node: Node, volume: str) -> bool:
    return node.shape.volumes.get(volume, True)


def has_network_mode(node: Node, mode: str) -> bool:
    return mode in node.shape.network_modes


def has_network(node: Node, network: str) -> bool:
    return value_of(node, network) in node.shape.addresses
