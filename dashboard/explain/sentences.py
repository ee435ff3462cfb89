"""The summary and advice for each way in which the closest nodes fall short."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from dashboard.explain import fit, rules
from dashboard.explain.fit import Bar, Machine, Obstacle
from dashboard.facts import Need, Reason, Rule, Verdict
from dashboard.wording import counted, listed

Words = tuple[Reason, Verdict, str, str]


class Case(NamedTuple):
    need: Need
    closest: Mapping[Machine, list[Obstacle]]
    machines: Collection[Machine]

    def at(self, bar: Bar) -> dict[str, list[Obstacle]]:
        """The closest nodes' obstacles by what is wanted, those that stop the most nodes first."""
        groups: dict[str, list[Obstacle]] = {}
        for found in self.closest.values():
            for obstacle in found:
                if obstacle.bar is bar:
                    groups.setdefault(obstacle.wanted, []).append(obstacle)
        return dict(sorted(groups.items(), key=lambda group: -len(group[1])))

    def best(self, bar: Bar) -> tuple[Machine, list[Obstacle]]:
        """The node that is short of the fewest things, and then by the least."""
        short = {machine: [o for o in found if o.bar is bar] for machine, found in self.closest.items()}
        machine = min(short, key=lambda m: (len(short[m]), -sum(o.amount for o in short[m]), m.node.name))
        return machine, short[machine]

    def holders(self, bar: Bar) -> Counter[str]:
        tenants = (tenant for machine in self.closest for tenant in machine.tenants.values())
        return Counter(tenant.work.job for tenant in tenants if fit.in_the_way(self.need, tenant, bar))

    @property
    def names(self) -> str:
        return listed(sorted(machine.node.name for machine in self.closest))


def did_you_mean(word: str, known: Collection[str], form: str = "{}") -> str:
    guess = None if word in known else rules.near_miss(word, known)
    return f" Did you mean {form.format(guess)}?" if guess else ""


def no_nodes(case: Case) -> Words:
    need = case.need
    pools = {machine.node.pool for machine in case.machines}
    in_pool = [machine for machine in case.machines if need.pool in ("", machine.node.pool)]
    if in_pool:
        datacenters = sorted({machine.node.shape.datacenter for machine in in_pool})
        where = f"pool {need.pool}" if need.pool else "the cluster"
        summary = f"no node in datacenter {listed(need.datacenters, joint='or')}; {where} is in {listed(datacenters)}"
        advice = "Correct the job's datacenters, or add a node there."
    elif need.pool:
        summary = f"pool {need.pool} has no node"
        advice = f"Add a node to the pool, or correct the job's pool.{did_you_mean(need.pool, pools)}"
    else:
        summary, advice = "the cluster has no node", "Add a node."
    return Reason.NO_NODES, Verdict.NEEDS_ACTION, f"Nowhere to run: {summary}.", advice


def constraint(case: Case) -> Words:
    groups = case.at(Bar.RULE)
    everywhere = {wanted: found for wanted, found in groups.items() if len(found) >= len(case.closest)}
    parts, hints = [], ""
    for wanted, found in everywhere.items():
        subject = found[0].subject
        if isinstance(subject, Rule):
            values = sorted({rules.actual(subject, machine.node.shape.attributes) for machine in case.closest})
            seen = "no node sets it" if values == ["not set"] else f"nodes have {listed(values)}"
            parts.append(f"{wanted} ({seen})")
            hints += spelling_hint(subject, case.machines)
        else:
            parts.append(wanted)
    if parts:
        summary = f"No node matches: needs {listed(parts, most=4)}."
    else:
        summary = f"No node matches: none has all of {listed(groups, most=4)}."
    advice = "Correct the requirement, or add a node that meets it. More of the same nodes will not help."
    for service in ("consul", "vault"):
        if any(f"{service}.version" in wanted for wanted in everywhere):
            advice = (
                f"A block in the job uses {service.title()}, which implies this rule. "
                f"Repair {service.title()} on the nodes, or drop the block."
            )
    return Reason.CONSTRAINT, Verdict.NEEDS_ACTION, summary + hints, advice


def spelling_hint(rule: Rule, machines: Collection[Machine]) -> str:
    name = rules.attribute_of(rule.left)
    if name is None:
        return ""
    known = {attribute for machine in machines for attribute in machine.node.shape.attributes}
    # The rules that Nomad adds by itself are never misspelt.
    if name.startswith(("attr.consul.", "attr.vault.", "attr.plugins.")) and "version" in name:
        return ""
    return did_you_mean(name, known, "${{{}}}")


def driver(case: Case) -> Words:
    missing = [str(found[0].subject) for found in case.at(Bar.DRIVER).values()]
    troubles = sorted({o.actual.removeprefix("it is ") for found in case.at(Bar.DRIVER).values() for o in found})
    known = {name for machine in case.machines for name in machine.node.shape.drivers}
    summary = f"No node has a healthy {listed(missing)} driver: on {case.names} it is {listed(troubles, 2, 'or')}."
    advice = "Install or repair the driver on a node, or correct the task's driver."
    return Reason.DRIVER, Verdict.NEEDS_ACTION, summary, advice + did_you_mean(missing[0], known)


def shortfall(short: list[Obstacle]) -> tuple[str, str]:
    wanted = listed([obstacle.wanted for obstacle in short], most=5)
    return wanted, listed([fit.in_units(obstacle.subject, obstacle.amount) for obstacle in short], most=5)


def too_large(case: Case) -> Words:
    machine, short = case.best(Bar.SIZE)
    wanted, has = shortfall(short)
    if case.need.node:
        summary = f"Too large for {machine.node.name}: needs {wanted}; the node has {has}."
    else:
        largest = "largest node" if len(case.closest) == len(case.machines) else "largest node that matches"
        summary = f"Too large for any node: needs {wanted}; the {largest} has {has}."
    return Reason.TOO_LARGE, Verdict.NEEDS_ACTION, summary, "Ask for less, or add a larger node."


def unavailable(case: Case) -> Words:
    states = listed(sorted(f"{machine.node.name} is {machine.node.state}" for machine in case.closest))
    summary = f"Every node that could hold it is unavailable: {states}."
    return Reason.NODES_UNAVAILABLE, Verdict.NEEDS_ACTION, summary, "Bring one back into service, or add a node."


def distinct(case: Case) -> Words:
    wanted = listed(case.at(Bar.DISTINCT))
    summary = f"No distinct place is left: needs {wanted}, which is used up on {case.names}."
    return (
        Reason.DISTINCT,
        Verdict.NEEDS_ACTION,
        summary,
        "Lower the count, loosen the rule, or add a node that differs.",
    )


def port(case: Case) -> Words:
    holders = case.holders(Bar.PORT)
    by = f", held by {listed([job for job, _ in holders.most_common()])}" if holders else ", reserved by the node"
    wanted = listed(case.at(Bar.PORT), joint="or")
    where = case.names if case.need.node else f"every node that matches ({case.names})"
    summary = f"Its static port is taken: {wanted} is in use on {where}{by}."
    return Reason.PORT, Verdict.NEEDS_ACTION, summary, "Use a dynamic port, move the holder, or add a node."


def capacity(case: Case) -> Words:
    machine, short = case.best(Bar.ROOM)
    wanted, free = shortfall(short)
    which = f"the roomiest of {len(case.closest):,} nodes" if len(case.closest) > 1 else machine.node.name
    holders = case.holders(Bar.ROOM)
    jobs = listed([job for job, _ in holders.most_common()], most=2)
    copies = counted(holders.total(), "placed copy", "placed copies")
    summary = f"Waiting for worker capacity: each copy needs {wanted}; {which} has {free} free."
    advice = f"Clears when enough room is freed. It is held by {copies} of {jobs}. More nodes would also help."
    return Reason.CAPACITY, Verdict.CLEARS, summary, advice


def fits(case: Case) -> Words:
    summary = f"The scheduler has not placed it, although there is room on {case.names}."
    return Reason.SCHEDULER, Verdict.UNKNOWN, summary, "Have the job evaluated again, and check the servers' logs."


WRITERS: dict[Bar, Callable[[Case], Words]] = {
    Bar.PLACE: no_nodes,
    Bar.RULE: constraint,
    Bar.DRIVER: driver,
    Bar.SIZE: too_large,
    Bar.STATE: unavailable,
    Bar.DISTINCT: distinct,
    Bar.PORT: port,
    Bar.ROOM: capacity,
    Bar.NONE: fits,
}
