"""Random nodes, allocations and needs that between them meet every kind of obstacle."""

from msgspec.structs import replace

from dashboard.explain.fit import PlacedAllocation
from dashboard.facts import (
    BATCH,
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
        devices=dict(some(rng, 0.5, ("nvidia/gpu/A100", rng.randrange(4)), ("amd/gpu/MI300", 2))),
        network_modes=some(rng, 0.7, "bridge"),
        addresses={"default": ("a", *some(rng, 0.1, "b"))} | dict(some(rng, 0.6, ("private", ("a",)))),
        reserved_ports=some(rng, 0.2, (79, 80)),
        reserved_on_address=dict(some(rng, 0.15, ("a", ((80, 80), (440, 450))))),
        room=Room(rng.choice([2000, 4000]), rng.choice([1000, 2000, 3000]), 1000, rng.randrange(4)),
        core_speed=rng.choice([0, 900, 1500]),
        max_allocations=rng.choice([0, 0, 3]),
    )
    state = rng.choice(["ready"] * 5 + ["down", "draining"])
    return Node(key, name, 0, rng.choice(["default", "default", "batch"]), state, shape)


def random_allocation(rng):
    room = Room(rng.choice([100, 900]), rng.choice([100, 400, 700]), 100, rng.choice([0, 0, 1]))
    claim = Claim(room, some(rng, 0.4, ("a", 80), ("b", 80), ("a", 443)), some(rng, 0.2, ("nvidia/gpu/A100", 1)))
    stuck = rng.choice([None] * 4 + [(Reason.TEMPLATE, Verdict.NEEDS_ACTION), (Reason.STARTING, Verdict.UNKNOWN)])
    return PlacedAllocation(
        WorkKey("default", rng.choice("jjjklmn"), rng.choice("gh")),
        replace(claim, kind=rng.choice([BATCH] * 4 + [SERVICE] * 4 + [""])),
        stopping=rng.random() < 0.2,
        stuck=stuck,
    )


def random_need(rng):
    distinct = [
        Distinct(on, rng.choice([1, 2]), "default", "j", rng.choice([None, "g"])) for on in ("", "${meta.rack}")
    ]
    need = Need(
        pool=rng.choice(["", "", "", "default", "default", "batch", "bacth"]),
        datacenters=rng.choice([(), (), (), ("dc*",), ("dc2", "dc9")]),
        rules=tuple(rng.sample(RULES, rng.choice([0, 0, 1, 1, 3]))),
        drivers=some(rng, 0.15, "docker", "exec") + some(rng, 0.03, "dokcer"),
        volumes=some(rng, 0.07, ("data", False), ("data", True)),
        devices=some(rng, 0.12, ("gpu", rng.choice([1, 3])), ("gpu", 2)),
        network_mode=rng.choice([""] * 9 + ["bridge"]),
        networks=some(rng, 0.1, "private"),
        ports=some(rng, 0.25, Port("default", 80), Port("private", 443)),
        room=Room(rng.choice([0, 500, 2500]), rng.choice([0, 900, 1900, 2900]), 100, rng.choice([0, 0, 0, 1, 3])),
        distinct=some(rng, 0.2, *distinct),
        replaces=rng.choice(["", f"allocation-{rng.randrange(30)}"]),
    )
    plain = not (need.ports or need.distinct or need.devices or need.replaces)
    return replace(need, service_copies=rng.choice([0, 1, 2, 4])) if plain else need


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
