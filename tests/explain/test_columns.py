"""The columnar diagnosis against `fit.obstacles`, which the Why page uses, on random nodes that keep changing."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from dashboard.explain import fit
from dashboard.explain.assessment import Assessment
from dashboard.explain.checks import Matcher
from dashboard.explain.diagnose import describe, diagnose
from dashboard.explain.fit import Lifetime, Machine, ObstacleKind, PlacedAllocation
from dashboard.explain.resizing import largest_request
from dashboard.explain.table import NodeTable
from dashboard.facts import Claim, Need, Node, Room, Rule, Shape, WorkKey
from dashboard.sources.nomad import constraints
from dashboard.sources.nomad.dialect import NOMAD_DIALECT
from tests.support.nodes import change, random_need


def node_by_node(need, table, gone):
    machines = {row: machine.without(*gone) for row, machine in sorted(table.machines.items())}
    spread = fit.spread_of(need, machines.values(), table.dialect)
    return machines, {
        row: fit.empty_node_obstacles(need, machine.node, table.dialect)
        or fit.occupancy_obstacles(need, machine, spread, table.dialect)
        for row, machine in machines.items()
    }


def assert_agrees(found):
    need, table = found.need, found.table
    machines, obstacles = node_by_node(need, table, [need.replaces])
    kinds = {row: fit.lowest(each) for row, each in obstacles.items()}
    assert {row: kind for kind, mask in found.groups.items() for row in mask.nonzero()[0]} == kinds
    assert found.kind == max(kinds.values(), default=ObstacleKind.PLACE)
    for kind in found.groups:
        stopping = (o for row in kinds if kinds[row] is kind for o in obstacles[row] if o.kind is kind)
        causes = Counter(obstacle.wanted or obstacle.subject for obstacle in stopping).most_common()
        assert [(cause.wanted, cause.nodes) for cause in found.causes(kind)] == causes

    def distance(row):
        return -kinds[row], len(obstacles[row]), -sum(o.amount for o in obstacles[row]), machines[row].node.name

    diagnosis, closest = describe(found, 0), [row for row in kinds if kinds[row] is found.kind]
    assert diagnosis.nearest == tuple(machines[row].node.key for row in sorted(kinds, key=distance)[:50])
    if diagnosis.relievable and found.kind > ObstacleKind.SIZE:
        held = (fit.copies_held(need, machines[row].node.shape, table.dialect) for row in closest[:50])
        assert diagnosis.copies_per_node == max(filter(None, held), default=None)
    if found.held_up:
        assert found.outlook.lifetime is next((t for t in Lifetime if fits_after(need, table, t)), Lifetime.STAYS)
    for taken in (found.matcher.current_occupancy(), found.matcher.current_occupancy(after=Lifetime.ENDS)):
        if found.kind in (ObstacleKind.SIZE, ObstacleKind.ROOM) and (room := largest_request(found, taken)):
            gone = [
                key
                for row in machines
                for key in table.machines[row].allocations.keys() - taken.machine(row).allocations.keys()
            ]
            assert copies_placed(replace(need, room=room), table, gone) == max(need.service_copies, 1)


def fits_after(need, table, lifetime):
    placed = (item for machine in table.machines.values() for item in machine.allocations.items())
    gone = [need.replaces, *(key for key, allocation in placed if allocation.lifetime <= lifetime)]
    return copies_placed(need, table, gone) == max(need.service_copies, 1)


def copies_placed(need, table, gone):
    """Places the waiting copies one at a time. Only a need of plain resources has more than one."""
    machines, obstacles = node_by_node(need, table, gone)
    copies = 0
    for row in (row for row in machines if not obstacles[row]):
        machine = Machine(machines[row].node)
        machine.allocations = dict(machines[row].allocations)
        claim = Claim(Room(**dict(fit.requested_amounts(need, machine.node.shape))))
        while copies < max(need.service_copies, 1) and not any(fit.capacity_obstacles(need, machine, table.dialect)):
            machine.add(f"copy-{copies}", PlacedAllocation(WorkKey("default", "waiting", "g"), claim))
            copies += 1
    return copies


@pytest.mark.parametrize("size", [2, 7, 70])
def test_columns_agree_with_each_node_taken_alone_while_the_nodes_change(size):
    rng, table, seen = random.Random(size), NodeTable(NOMAD_DIALECT), Counter()
    matchers = [Matcher(random_need(rng), table) for _ in range(30)]
    for _ in range(40 if size < 50 else 8):
        for matcher in matchers:
            found = Assessment(matcher)
            assert_agrees(found)
            seen[found.kind] += 1
        matchers = matchers[10:] + [Matcher(random_need(rng), table) for _ in range(10)]
        for _ in range(rng.choice([1, size * 8])):
            change(rng, table, size)
    assert size != 7 or seen.keys() == set(ObstacleKind)


def test_a_rule_is_tested_once_for_each_value_however_many_nodes_and_needs_there_are(monkeypatch):
    tested = []
    monkeypatch.setitem(constraints.TESTS, "version", lambda left, right: tested.append(left))
    table, rule = NodeTable(NOMAD_DIALECT), Rule("${meta.release}", "version", "> 9")
    for number in range(60):
        table.set_node(Node(str(number), "n", 0, shape=Shape(attributes={"meta.release": f"1.{number % 3}"})))
        diagnose(Need(rules=(rule,), room=Room(memory=number)), table, 0)
    assert tested == ["1.0", "1.1", "1.2"]


def test_nodes_that_come_and_go_leave_nothing_behind():
    table = NodeTable(NOMAD_DIALECT)
    matcher = Matcher(Need(rules=(Rule("${id}", "regexp", "7$"),)), table)
    for number in map(str, range(200)):
        table.set_node(Node(number, number, 0, shape=Shape(attributes={"id": number, number: ""})))
        table.add(number, number, PlacedAllocation(WorkKey("default", number, "g"), Claim(ports=(("a", 80),))))
        assert (Assessment(matcher).fitting is not None) == number.endswith("7")
        table.remove_node(number)
    assert (len(table.present), table.lifetimes.total(), table.tagged, table.attribute_names) == (1, 0, {}, {})
    assert len(matcher.tests[0][1].column.values) < 20


def test_absurd_amounts_do_not_overflow():
    table = NodeTable(
        NOMAD_DIALECT, [Machine(Node("n", "n", 0, shape=Shape(room=Room(cpu=10**400, cores=2), core_speed=10**400)))]
    )
    assert diagnose(Need(room=Room(memory=10**400, cores=1)), table, 0).explanation.reason == "too_large"
