"""Builds the tests of a node's own properties. The table caches each, so needs with one requirement share its test."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from dashboard.explain import fit, ports, rules, taints
from dashboard.explain.fit import ObstacleKind, Subject
from dashboard.explain.table import Mask, NodeTable, ValueTest
from dashboard.facts import Alternatives, Need, Node, PeerRelation, PeerRule, Port, Rule, TaintToleration


class AlternativesTest:
    def __init__(self, table: NodeTable, alternatives: Alternatives) -> None:
        self.table = table
        self.terms = [[table.cached(rule_test, rule) for rule in term] for term in alternatives.terms]

    def failing(self) -> Mask:
        failing = np.ones(len(self.table.present), bool)
        for term in self.terms:
            failing &= np.logical_or.reduce([test.failing() for test in term])
        return failing


Requirement = tuple[ObstacleKind, ValueTest | AlternativesTest, str, Subject]


def requirements(need: Need, table: NodeTable) -> Iterator[Requirement]:
    """Yields the tests of a node's own properties, each with its kind, its wording and its subject."""
    yield from location_requirements(need, table)
    dialect = table.dialect
    for blocker in need.blockers:
        yield ObstacleKind.RULE, AlternativesTest(table, Alternatives(())), blocker.wanted, blocker
    for rule in need.rules:
        yield ObstacleKind.RULE, table.cached(rule_test, rule), dialect.describe_rule(rule), rule
    for each in need.alternatives:
        yield ObstacleKind.RULE, AlternativesTest(table, each), fit.describe_alternatives(each, dialect), each
    for attribute in (distinct.attribute for distinct in need.distinct if distinct.attribute):
        rule = Rule(attribute, "is_set")
        yield ObstacleKind.RULE, table.cached(rule_test, rule), dialect.describe_distinct_attribute(attribute), rule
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


def spread_nodes(rule: PeerRule, need: Need, table: NodeTable) -> Mask:
    """Returns the nodes that a spread counts as part of their domain, as `fit.counts_node` does for one."""
    spreads = (each for each in need.peers if each.relation is PeerRelation.SPREAD)
    tests = [table.cached(attribute_test, each.attribute) for each in spreads]
    if rule.only_tolerated:
        tests.append(table.cached(taint_test, taints.listed_taints, need.tolerations))
    if rule.only_matching:
        tests += [table.cached(rule_test, each) for each in need.rules]
        tests += [AlternativesTest(table, each) for each in need.alternatives if not each.origin]
    mask = table.present
    for test in tests:
        mask = mask & ~test.failing()
    return mask


def rule_test(table: NodeTable, rule: Rule) -> ValueTest:
    left, operator, right, dialect = rule.left, rule.operator, rule.right, table.dialect
    if rules.attribute_of(right) is None:
        special = dialect.special_values(operator, right)
        return ValueTest(table.column(value_of, left), dialect.predicate_for(operator, right), special)
    if rules.attribute_of(left) is None:
        special = dialect.special_values(operator, left)
        return ValueTest(table.column(value_of, right), partial(dialect.compares, operator, left), special)
    return ValueTest(table.column(values_of, left, right), lambda pair: dialect.compares(operator, *pair))


def pool_test(table: NodeTable, pool: str) -> ValueTest:
    return ValueTest(table.column(pool_of), lambda actual: actual == pool)


def datacenter_test(table: NodeTable, patterns: tuple[str, ...]) -> ValueTest:
    return ValueTest(table.column(datacenter_of), partial(fit.in_datacenters, patterns))


def driver_test(table: NodeTable, driver: str) -> ValueTest:
    return ValueTest(table.column(driver_problem, driver), lambda problem: not problem)


def state_test(table: NodeTable, tolerations: tuple[TaintToleration, ...]) -> ValueTest:
    column, dialect = table.column(taints.service_of), table.dialect
    return ValueTest(column, lambda service: taints.state_keeping_out(service, tolerations, dialect) is None)


def taint_test(table: NodeTable, read: Callable[[Node], object], tolerations: tuple[TaintToleration, ...]) -> ValueTest:
    return ValueTest(table.column(read), lambda found: not taints.untolerated(found, tolerations))


def attribute_test(table: NodeTable, name: str) -> ValueTest:
    return ValueTest(table.column(value_named, name), lambda value: value is not None, (None,))


def port_test(table: NodeTable, port: Port) -> ValueTest:
    return ValueTest(
        table.column(reservations_of, port.network), lambda found: not ports.is_reserved(port.number, found)
    )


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


def value_named(node: Node, name: str) -> str | None:
    return node.shape.attributes.get(name)


def driver_problem(node: Node, driver: str) -> str:
    return node.shape.drivers.get(driver, "not detected")


def reservations_of(node: Node, network: str) -> tuple[ports.PortRanges, ...]:
    return ports.reservations(network, node.shape)


def has_volume(node: Node, volume: str) -> bool:
    return volume in node.shape.volumes


def is_not_read_only(node: Node, volume: str) -> bool:
    return node.shape.volumes.get(volume, True)


def has_network_mode(node: Node, mode: str) -> bool:
    return mode in node.shape.network_modes


def has_network(node: Node, network: str) -> bool:
    return value_of(node, network) in node.shape.addresses
