"""Tests one need against all nodes at once, in NumPy columns.

`fit` makes the same tests on a single node, and tests/explain/test_columns.py checks that the two agree.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dashboard.explain import devices, fit, occupancy, peer_checks, peers, taints
from dashboard.explain.fit import Lifetime, ObstacleKind, Subject
from dashboard.explain.node_tests import (
    has_network,
    has_network_mode,
    port_test,
    property_test,
    requirements,
    state_test,
    taint_test,
    value_of,
)
from dashboard.explain.occupancy import Amounts, Measure, Occupancy, as_float
from dashboard.explain.table import Mask, NodeTable, Rows, ValueTest
from dashboard.explain.units import describe_amount
from dashboard.facts import Need, Node, PeerRelation, PeerRule, Room


class NodeCheck(NamedTuple):
    """A check is one requirement with the nodes that fail it. Rows that have no node may hold either value."""

    kind: ObstacleKind
    failing: Mask
    wanted: str | Callable[[Node], str]  # This is a function if the wording differs between nodes.
    subject: Subject = ""
    amounts: Amounts | None = None  # For a check of a resource, this is how much of it each node has.
    variants: NDArray[Any] | None = None  # Nodes that are equal in this column get the same wording.


class Matcher:
    """A matcher tests one need against a table. It keeps its results, so only a changed node is tested again."""

    def __init__(self, need: Need, table: NodeTable) -> None:
        self.need, self.table, self.dialect = need, table, table.dialect
        self.occupancy = Occupancy.of(table)
        self.tests = list(requirements(need, table))
        self.reserved = [table.cached(port_test, port) for port in need.ports]
        self.devices = devices.demands_of(need.devices, self.dialect)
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

    def with_room(self, among: Mask, taken: Occupancy) -> Mask | None:
        """Returns those of these usable nodes that could take one of the waiting copies, now or after others."""
        return group_by_obstacle(among, self.lasting_checks(taken)).get(ObstacleKind.NONE)

    def lasting_checks(self, taken: Occupancy) -> Iterator[NodeCheck]:
        """Yields the checks of occupancy, leaving out any spread that placing other waiting copies could satisfy."""
        for check in self.occupancy_checks(taken):
            is_spread = isinstance(check.subject, PeerRule) and check.subject.relation is PeerRelation.SPREAD
            if not (is_spread and self.need.service_copies > 1):
                yield check

    def empty_node_checks(self) -> Iterator[NodeCheck]:
        """Yields the checks that an empty node can fail."""
        for kind, test, wanted, subject in self.tests:
            yield NodeCheck(kind, test.failing(), wanted, subject)
        for demand in self.devices:
            total = self.occupancy.column(Measure(occupancy.total_devices, (demand.kind, demand.earlier, self.dialect)))
            short = total < as_float(demand.total)
            yield NodeCheck(ObstacleKind.RULE, short & (total == 0), demand.wanted)
            yield NodeCheck(ObstacleKind.SIZE, short & (total != 0), demand.wanted, amounts=total)
        for test, wanted in self.network_tests():
            yield NodeCheck(ObstacleKind.RULE, test.failing(), wanted)
        tolerations = self.need.tolerations
        if self.table.tainted:
            test = self.table.cached(taint_test, taints.lasting_taints, tolerations)
            yield NodeCheck(
                ObstacleKind.RULE, test.failing(), self.toleration_for, taints.TAINT, None, test.column.codes()
            )
        yield from self.room_checks(ObstacleKind.SIZE, self.occupancy, occupancy.TOTAL)
        ready: ValueTest = self.table.cached(state_test, tolerations)
        yield NodeCheck(ObstacleKind.STATE, ready.failing(), self.state_of, variants=ready.column.codes())

    def toleration_for(self, node: Node) -> str:
        return taints.toleration_wanted(node, self.need.tolerations)

    def state_of(self, node: Node) -> str:
        """Returns how a node is out of service for this need."""
        return taints.state_keeping_out(taints.service_of(node), self.need.tolerations, self.dialect) or ""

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
            yield NodeCheck(ObstacleKind.DISTINCT, counts >= distinct.allowed, self.dialect.describe_distinct(distinct))
        yield from self.peer_rule_checks(taken)
        for port, reserved in zip(self.need.ports, self.reserved, strict=True):
            held = taken.column(Measure(fit.port_is_held, (port, self.dialect), bool, tags=(port.number,)))
            yield NodeCheck(ObstacleKind.PORT, reserved.failing() | held, self.dialect.describe_port(port))
        yield from self.room_checks(ObstacleKind.ROOM, taken, occupancy.FREE)
        for demand in self.devices:
            free = taken.column(Measure(occupancy.free_devices, (demand.kind, demand.earlier, self.dialect)))
            yield NodeCheck(ObstacleKind.ROOM, free < as_float(demand.total), demand.wanted, amounts=free)
        yield NodeCheck(ObstacleKind.ROOM, taken.column(occupancy.NO_SLOT), self.dialect.slot)

    def peer_rule_checks(self, taken: Occupancy) -> Iterator[NodeCheck]:
        need = self.need
        rules = (*need.peers, *self.table.rules_repelling(need))
        if rules:
            near = [self.domains_of(rule, taken) for rule in rules if rule.relation is PeerRelation.NEAR]
            away = iter(peer_checks.failing_near(near, need))
            for rule in rules:
                is_near = rule.relation is PeerRelation.NEAR
                failing = next(away) if is_near else peer_checks.failing(self.domains_of(rule, taken), need)
                yield NodeCheck(ObstacleKind.DISTINCT, failing, self.dialect.describe_peer_rule(rule), rule)

    def domains_of(self, rule: PeerRule, taken: Occupancy) -> peer_checks.Domains:
        # The allocations that a need must be near are not waited out, so they count whatever `taken` leaves out.
        view = self.current_occupancy() if rule.relation is PeerRelation.NEAR else taken
        return peer_checks.domains_of(rule, self.need, view)

    def room_checks(self, kind: ObstacleKind, taken: Occupancy, measures: dict[str, Measure]) -> Iterator[NodeCheck]:
        for name in self.dialect.scale.names:
            measure = measures[name]
            if name == "cpu" and self.need.room.cores:
                has, requested = taken.column(measure), self.cpu_with_cores(self.need.room)
                yield NodeCheck(kind, (has < requested) & (requested != 0), self.cpu_wanted_of, name, has, requested)
            elif amount := getattr(self.need.room, name):
                has = taken.column(measure)
                yield NodeCheck(kind, has < as_float(amount), describe_amount(name, amount), name, has)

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
        for name in self.dialect.scale.names:
            measure = measures[name]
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
        held = np.minimum(held, 1 if peers.keeps_apart(self.need) else column(occupancy.TOTAL_SLOTS).take(rows))
        for demand in self.devices:
            usable = column(Measure(occupancy.usable_devices, (demand.kind, demand.smallest, self.dialect)))
            held = np.minimum(held, usable.take(rows) / as_float(demand.total))
        most = max(set(np.floor(held).tolist()) - {0, np.inf}, default=None)
        return None if most is None else int(most)

    def copies_fitting(self, rows: Rows, taken: Occupancy, room: Room | None = None) -> int:
        """Returns how many more copies these nodes take together. Each must have no obstacle but room."""
        held = self.copies_within(rows, taken, occupancy.FREE, room or self.need.room)
        held = np.minimum(held, taken.column(occupancy.FREE_SLOTS).take(rows))
        for demand in self.devices:
            free = taken.column(Measure(occupancy.free_devices, (demand.kind, demand.earlier, self.dialect)))
            held = np.minimum(held, free.take(rows) / as_float(demand.total))
        held = np.floor(np.minimum(held, 2**31))
        total = held.sum()
        for distinct in (distinct for distinct in self.need.distinct if distinct.attribute):
            values = self.table.column(value_of, distinct.attribute)
            codes, size = values.codes(), len(values.values)
            allowed = distinct.allowed - np.bincount(codes.take(taken.copies(distinct)), minlength=size)
            total = min(total, np.minimum(np.bincount(codes.take(rows), held, size), allowed.clip(0)).sum())
        for rule in self.need.peers:
            total = min(total, peer_checks.copies_allowed(self.domains_of(rule, taken), self.need, rows, held))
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
