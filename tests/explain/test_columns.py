"""The columnar diagnosis against `fit.obstacles`, which the Why page uses, on random nodes that keep changing."""

import random
from collections import Counter

import pytest

from dashboard.explain import fit, rules
from dashboard.explain.assessment import Assessment
from dashboard.explain.checks import Matcher
from dashboard.explain.diagnose import describe, diagnose
from dashboard.explain.fit import Machine, ObstacleKind, PlacedAllocation
from dashboard.explain.table import NodeTable
from dashboard.facts import Claim, Distinct, Need, Node, Port, Room, Rule, Shape, WorkKey

RULES = [
    *(Rule("${meta.rack}", sign, value) for sign in ("=", "!=", ">") for value in ("r1", "r2", "", "${meta.zone}")),
    *(Rule("${node.unique.name}", sign, "node-3") for sign in ("=", "!=", "regexp")),
    *(Rule("${meta.release}", sign, ">= 1.9") for sign in ("version", "semver")),
    *(Rule(f"${{meta.{name}}}", sign) for name in ("zone", "rakc") for sign in ("is_set", "is_not_set")),
    *(Rule("r1", sign, "${meta.rack}") for sign in ("=", "not", "regexp")),
    Rule("a", "=", "a"),
    Rule("${meta.rack}", "regexp", "("),
]


def some(rng, chance, *options):
    return tuple(option for option in options if rng.random() < chance)


def random_node(rng, key):
    name = f"node-{rng.randrange(200)}"
    optional = ("meta.rack", rng.choice(["r1", "r2", ""])), ("meta.zone", rng.choice(["r1", "z"]))
    shape = Shape(
        datacenter=rng.choice(["dc1", "dc1", "dc2"]),
        attributes={"node.unique.name": name, "meta.release": rng.choice(["1.8", "1.10"])}
        | dict(some(rng, 0.8, *optional)),
        drivers=dict(some(rng, 0.8, ("docker", rng.choice(["", "", "unhealthy (no socket)"])), ("exec", ""))),
        volumes=dict(some(rng, 0.6, ("data", rng.random() < 0.5))),
        devices=dict(some(rng, 0.5, ("nvidia/gpu/A100", rng.randrange(4)))),
        network_modes=some(rng, 0.7, "bridge"),
        addresses={"default": ("a", *some(rng, 0.1, "b"))} | dict(some(rng, 0.6, ("private", ("a",)))),
        reserved_ports=some(rng, 0.2, (79, 80)),
        room=Room(rng.choice([2000, 4000]), rng.choice([1000, 2000, 3000]), 1000, rng.randrange(4)),
        core_speed=rng.choice([0, 900, 1500]),
        max_allocations=rng.choice([0, 0, 3]),
    )
    state = rng.choice(["ready"] * 5 + ["down", "draining"])
    return Node(key, name, 0, rng.choice(["default", "default", "batch"]), state, shape)


def random_allocation(rng):
    room = Room(rng.choice([100, 900]), rng.choice([100, 400, 700]), 100, rng.choice([0, 0, 1]))
    claim = Claim(room, some(rng, 0.4, ("a", 80), ("b", 80), ("a", 443)), some(rng, 0.2, ("nvidia/gpu/A100", 1)))
    return PlacedAllocation(WorkKey("default", rng.choice("jjjklmn"), rng.choice("gh")), claim, rng.random() < 0.2)


def random_need(rng):
    distinct = [
        Distinct(on, rng.choice([1, 2]), "default", "j", rng.choice([None, "g"])) for on in ("", "${meta.rack}")
    ]
    return Need(
        pool=rng.choice(["", "", "", "default", "default", "batch", "bacth"]),
        datacenters=rng.choice([(), (), (), ("dc*",), ("dc2", "dc9")]),
        rules=tuple(rng.sample(RULES, rng.choice([0, 0, 1, 1, 3]))),
        drivers=some(rng, 0.15, "docker", "exec") + some(rng, 0.03, "dokcer"),
        volumes=some(rng, 0.07, ("data", False), ("data", True)),
        devices=some(rng, 0.15, ("gpu", rng.choice([1, 3]))),
        network_mode=rng.choice([""] * 9 + ["bridge"]),
        networks=some(rng, 0.1, "private"),
        ports=some(rng, 0.25, Port("default", 80), Port("private", 443)),
        room=Room(rng.choice([0, 500, 2500]), rng.choice([0, 900, 1900, 2900]), 100, rng.choice([0, 0, 0, 1, 3])),
        distinct=some(rng, 0.2, *distinct),
        replaces=rng.choice(["", f"allocation-{rng.randrange(30)}"]),
    )


def change(rng, table, size):
    node, allocation, roll = f"key-{rng.randrange(size)}", f"allocation-{rng.randrange(size * 4)}", rng.random()
    if roll < 0.15 or node not in table.rows:
        table.set_node(random_node(rng, node))
    elif roll < 0.18:
        table.remove_node(node)
    elif roll < 0.3:
        table.remove(allocation)
    else:
        table.add(node, allocation, random_allocation(rng))


def node_by_node(need, table, gone):
    machines = {row: machine.without(*gone) for row, machine in sorted(table.machines.items())}
    spread = fit.spread_of(need, machines.values())
    return machines, {
        row: fit.lasting_obstacles(need, machine.node) or fit.passing_obstacles(need, machine, spread)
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
        held = (fit.copies_held(need, machines[row].node.shape) for row in closest[:50])
        assert diagnosis.copies_per_node == max(filter(None, held), default=None)
    if found.kind in (ObstacleKind.PORT, ObstacleKind.ROOM):
        placed = (allocation for row in closest for allocation in machines[row].allocations.values())
        jobs = Counter(each.work.job for each in placed if fit.in_the_way(need, each, found.kind))
        ports = tuple(port.number for port in need.ports if found.kind is ObstacleKind.PORT)
        assert found.occupancy.holders(found.closest, 3, ports) == (jobs.most_common(3), len(jobs), jobs.total())
    if found.kind in (ObstacleKind.PORT, ObstacleKind.DISTINCT):
        leaving = [key for machine in machines.values() for key, each in machine.allocations.items() if each.stopping]
        _, after = node_by_node(need, table, [need.replaces, *leaving])
        assert found.frees_itself == any(not after[row] for row in closest)


@pytest.mark.parametrize("size", [2, 7, 70])
def test_columns_agree_with_each_node_taken_alone_while_the_nodes_change(size):
    rng, table, seen = random.Random(size), NodeTable(), Counter()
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
    monkeypatch.setitem(rules.TESTS, "version", lambda left, right: tested.append(left))
    table, rule = NodeTable(), Rule("${meta.release}", "version", "> 9")
    for number in range(60):
        table.set_node(Node(str(number), "n", 0, shape=Shape(attributes={"meta.release": f"1.{number % 3}"})))
        diagnose(Need(rules=(rule,), room=Room(memory=number)), table, 0)
    assert tested == ["1.0", "1.1", "1.2"]


def test_nodes_that_come_and_go_leave_nothing_behind():
    table = NodeTable()
    matcher = Matcher(Need(rules=(Rule("${id}", "regexp", "7$"),)), table)
    for number in map(str, range(200)):
        table.set_node(Node(number, number, 0, shape=Shape(attributes={"id": number, number: ""})))
        table.add(number, number, PlacedAllocation(WorkKey("default", number, "g"), Claim(ports=(("a", 80),))))
        assert (Assessment(matcher).fitting is not None) == number.endswith("7")
        table.remove_node(number)
    assert (len(table.present), len(table.jobs.names), table.tagged, table.attribute_names) == (1, 1, {}, {})
    assert len(matcher.tests[0][1].column.values) < 20


def test_absurd_amounts_do_not_overflow():
    table = NodeTable([Machine(Node("n", "n", 0, shape=Shape(room=Room(cpu=10**400, cores=2), core_speed=10**400)))])
    assert diagnose(Need(room=Room(memory=10**400, cores=1)), table, 0).explanation.reason == "too_large"
