"""From a need and all the nodes to the present reason."""

import heapq
from collections import Counter
from collections.abc import Collection, Mapping
from hashlib import blake2b
from typing import NamedTuple

import msgspec

from dashboard.explain import fit, sentences
from dashboard.explain.fit import Bar, Machine, Obstacle
from dashboard.facts import Diagnosis, Evidence, Explanation, Need, Verdict
from dashboard.wording import counted, listed

NEAREST = 50
MAKES_WAY = Evidence("inferred", "It replaces a copy that runs on meanwhile. What that one holds is counted as free.")


class Finding(NamedTuple):
    diagnosis: Diagnosis
    fitting: list[Machine]  # If any node fits, the diagnosis blames the scheduler.


def key_of(need: Need) -> str:
    return blake2b(msgspec.json.encode(need), digest_size=12).hexdigest()


def diagnose(
    need: Need, machines: Collection[Machine], time: float, lasting: dict[str, list[Obstacle]] | None = None
) -> Finding:
    """`lasting` caches, by node key, what does not depend on tenants. Its owner drops a node that changes."""
    lasting = {} if lasting is None else lasting
    if need.replaces:
        machines = [machine.without(need.replaces) for machine in machines]
    spread = fit.spread_of(need, machines)
    found: dict[Machine, list[Obstacle]] = {}
    by_bar: dict[Bar, list[Machine]] = {}
    for machine in machines:
        key = machine.node.key
        if key not in lasting:
            lasting[key] = fit.lasting_obstacles(need, machine.node)
        found[machine] = lasting[key] or fit.passing_obstacles(need, machine, spread)
        by_bar.setdefault(fit.lowest(found[machine]), []).append(machine)

    bar = max(by_bar, default=Bar.PLACE)
    closest = by_bar.get(bar, [])
    case = sentences.Case(need, {machine: found[machine] for machine in closest}, machines)
    reason, verdict, summary, advice = sentences.WRITERS[bar](case)
    if bar in (Bar.DISTINCT, Bar.PORT) and frees_itself(need, machines, closest):
        verdict, advice = Verdict.CLEARS, "Clears when the copy in its way has stopped, which it has been told to do."
    relievable = is_relievable(need, bar)
    held = [fit.copies_held(need, machine.node.shape) for machine in closest[:NEAREST]]
    evidence = account(by_bar, found) + ((MAKES_WAY,) if need.replaces else ())
    diagnosis = Diagnosis(
        key=key_of(need),
        time=time,
        need=need,
        explanation=Explanation(reason, verdict, summary, advice, evidence),
        nearest=nearest(by_bar, found),
        relievable=relievable,
        copies_per_node=max(filter(None, held), default=None) if relievable and bar > Bar.SIZE else None,
    )
    return Finding(diagnosis, by_bar.get(Bar.NONE, []))


def frees_itself(need: Need, machines: Collection[Machine], closest: list[Machine]) -> bool:
    """Whether one of the closest nodes will fit once the allocations that are stopping have gone."""
    after = {m: m.without(*(key for key, tenant in m.tenants.items() if tenant.stopping)) for m in machines}
    if all(machine is rest for machine, rest in after.items()):
        return False
    spread = fit.spread_of(need, after.values())
    return any(not fit.passing_obstacles(need, after[machine], spread) for machine in closest)


def is_relievable(need: Need, bar: Bar) -> bool:
    if need.node:
        return False
    if bar is Bar.DISTINCT:
        return not any(distinct.attribute for distinct in need.distinct)
    return bar in (Bar.PLACE, Bar.STATE, Bar.PORT, Bar.ROOM)


def nearest(by_bar: Mapping[Bar, list[Machine]], found: Mapping[Machine, list[Obstacle]]) -> tuple[str, ...]:
    def distance(machine: Machine) -> tuple[int, int, str]:
        return len(found[machine]), -sum(obstacle.amount for obstacle in found[machine]), machine.node.name

    keys: list[str] = []
    for bar in sorted(by_bar, reverse=True):
        keys += [machine.node.key for machine in heapq.nsmallest(NEAREST - len(keys), by_bar[bar], key=distance)]
    return tuple(keys)


def account(by_bar: Mapping[Bar, list[Machine]], found: Mapping[Machine, list[Obstacle]]) -> tuple[Evidence, ...]:
    """Every node is counted once, under the most fundamental thing that stops it."""
    lines = []
    for bar, machines in sorted(by_bar.items(), reverse=True):
        names = listed(sorted(machine.node.name for machine in machines))
        causes = Counter(o.wanted or str(o.subject) for m in machines for o in found[m] if o.bar is bar)
        what = listed([cause for cause, _ in causes.most_common()], joint="or")
        lines.append(Evidence("inferred", f"{ACCOUNTS[bar].format(what)}: {counted(len(machines), 'node')} ({names})."))
    return tuple(lines)


ACCOUNTS = {
    Bar.PLACE: "Outside {}",
    Bar.RULE: "Without {}",
    Bar.DRIVER: "Without a healthy {}",
    Bar.SIZE: "Too small for {}",
    Bar.STATE: "Left out as {}",
    Bar.DISTINCT: "Used up, as it needs {}",
    Bar.PORT: "With {} taken",
    Bar.ROOM: "Too full for {}",
    Bar.NONE: "With room for it",
}
