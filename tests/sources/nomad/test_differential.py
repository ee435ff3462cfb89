"""whywait and Nomad's planner, asked about the same generated jobs on the same nodes."""

import asyncio
import random
from collections import Counter

import msgspec
import pytest

from dashboard.explain import fit
from dashboard.explain.assessment import Assessment
from dashboard.explain.checks import Matcher
from dashboard.sources.base import Settings
from dashboard.sources.nomad import snapshot, wire
from dashboard.sources.nomad.api import NomadApi
from dashboard.sources.nomad.dialect import NOMAD_DIALECT
from dashboard.sources.nomad.http import connect
from dashboard.sources.nomad.needs import need_of
from dashboard.sources.nomad.region import RegionState
from tests.support.nomad import job, task
from tests.support.programs import eventually

JOBS = 400
CLIENTS = (
    """client {{
      node_class = "fast"
      meta {{ rack = "r1", cores = "16", ratio = "1.5", release = "1.10.2", features = "ssd, gpu,arm" }}
      host_volume "data" {{ path = "{folder}" }}
      reserved {{ cpu = 200, memory = 256, reserved_ports = "25900-25910" }}
    }}""",
    """datacenter = "dc2"
    client {{
      meta {{ rack = "r2", cores = "8", ratio = "10", release = "1.9.0-beta1", features = "ssd" }}
      cpu_total_compute = 20000
      host_volume "data" {{ path = "{folder}", read_only = true }}
    }}""",
    """client {{
      node_pool = "batch"
      meta {{ rack = "R1", release = "v2", features = "" }}
      memory_total_mb = 4096
    }}""",
)
VERSIONS = [">= 1.9", "> 1.9.0-alpha", "~> 1.10", "~> 1.9.0-beta", "< 2", "= 2.0.0", ">= 1.2, < 1.10.2", "!= 1.10.2"]
RULES = {
    "${meta.rack}": (["=", "is", "!=", "not", "<", ">="], ["r1", "R1", "r2", "", "${meta.features}"]),
    "${meta.cores}": (["<", "<=", ">", ">=", "="], ["8", "9", "16", "08", "8.5", "many"]),
    "${meta.ratio}": (["<", ">"], ["2", "1.50", "1e1"]),
    "${meta.release}": (["version", "semver"], VERSIONS),
    "${meta.features}": (["set_contains", "set_contains_all", "set_contains_any"], ["ssd", "gpu, ssd", "arm,x86", "x"]),
    "${node.unique.name}": (["regexp"], ["-[12]$", "^client", "(?i)CLIENT-3", r"\d{2}", "[[:digit:]]"]),
    "${node.class}": (["=", "!="], ["fast", "slow"]),
    "${attr.kernel.name}": (["=", "!="], ["linux", "plan9"]),
    "${meta.nothing}": (["=", "!=", ">"], ["x"]),
}


def constraint(rng):
    target = rng.choice(list(RULES))
    if rng.random() < 0.15:
        return {"LTarget": target, "Operand": rng.choice(["is_set", "is_not_set"])}
    operator, value = map(rng.choice, RULES[target])
    if value == "" or (operator == "semver" and "~>" in value):
        return constraint(rng)
    return {"LTarget": target, "Operand": operator, "RTarget": value}


def generated(rng, number):
    def sometimes(chance, value):
        return value if rng.random() < chance else None

    def sized(name, **more):
        made = task(
            name,
            cpu=rng.choice([20, 20, 100, 600, 1500]),
            memory=rng.choice([32, 32, 200, 592, 593, 1100, 3000]),
            **more,
        )
        if rng.random() < 0.08:
            made["Resources"] |= {"CPU": 0, "Cores": rng.choice([1, 1, 500])}
        return made | {"Constraints": sometimes(0.15, [constraint(rng)])}

    tasks = [sized("main", Driver=rng.choice(["raw_exec"] * 24 + ["docker"]))]
    if rng.random() < 0.3:
        hook = rng.choice(["prestart", "poststart", "poststop"])
        tasks.append(sized("side", Lifecycle={"Hook": hook, "Sidecar": hook != "poststop" and rng.random() < 0.5}))
    if rng.random() < 0.03:
        tasks[0]["Resources"]["Devices"] = [{"Name": "nvidia/gpu", "Count": 1}]
    port = {"Label": "http", "Value": rng.choice([25905, 25990, 25991, 25992])}
    volume = {"Type": "host", "Source": rng.choice(["data", "data", "logs"]), "ReadOnly": rng.random() < 0.5}
    group = {
        "Constraints": sometimes(0.3, [constraint(rng)]),
        "Networks": sometimes(0.3, [{"ReservedPorts": [port]}]),
        "Volumes": sometimes(0.1, {"v": volume}),
        "EphemeralDisk": sometimes(0.04, {"SizeMB": 10**9}),
    }
    return job(
        f"generated-{number}",
        *tasks,
        group=group,
        Constraints=sometimes(0.5, [constraint(rng)]),
        NodePool=rng.choice(["default", "batch", "all", "all", "all", "all"]),
        Datacenters=rng.choice([["*"]] * 5 + [["dc1"], ["dc2", "dc9"], ["d*"]]),
    )


async def picture_of(nomad):
    settings, region = Settings(nomad.url), RegionState(complete_view=True)
    async with connect(settings) as client:
        snapshot.merge(region, await snapshot.take(NomadApi(client, settings), {}, {}), (), 0)
    return region


@pytest.mark.slow
def test_whywait_and_the_planner_agree_on_whether_each_node_fits(lab, tmp_path):
    nomad = lab([client.format(folder=tmp_path) for client in CLIENTS])

    def pinned(spec, node):
        pin = {"LTarget": "${node.unique.name}", "Operand": "=", "RTarget": node}
        return spec | {"Constraints": [*(spec.get("Constraints") or ()), pin]}

    for name, node, port, count in (("a", "client-1", 25990, 2), ("b", "client-2", 25991, 1)):
        network = {"Networks": [{"ReservedPorts": [{"Label": "http", "Value": port}]}]}
        nomad.run(pinned(job(name, task(cpu=300, memory=600), count=count, group=network), node))
        eventually(lambda name=name, count=count: len(nomad.allocations(name, "running")) == count)
    table = asyncio.run(picture_of(nomad)).cluster.table

    rng, outcomes, disagreements = random.Random(7), Counter(), []
    for number in range(JOBS):
        spec = generated(rng, number)
        decoded = msgspec.convert(spec, wire.Job)
        need = need_of(decoded, decoded.TaskGroups[0])
        fitting = Assessment(Matcher(need, table)).fitting
        for row, machine in table.machines.items():
            plan = nomad.put(f"job/{spec['ID']}/plan", {"Job": pinned(spec, machine.node.name)})
            found = fit.obstacles(need, machine, {}, NOMAD_DIALECT)
            outcomes[fit.lowest(found).name] += 1
            answers = {fitting is not None and bool(fitting[row]), not found, not plan["FailedTGAllocs"]}
            if len(answers) > 1:
                disagreements.append((machine.node.name, need, list(map(str, found)), plan["FailedTGAllocs"]))
    print(outcomes)
    assert disagreements == []
    assert all(outcomes[bar] >= 10 for bar in ("NONE", "PLACE", "RULE", "DRIVER", "SIZE", "PORT", "ROOM")), outcomes
