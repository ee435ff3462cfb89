"""Writes a diagnosis's summary and advice. There is one function for each kind of obstacle."""

from collections.abc import Callable, Collection

from dashboard.explain import checks, fit, rules, versions
from dashboard.explain.assessment import Assessment
from dashboard.explain.fit import Obstacle, ObstacleKind
from dashboard.explain.occupancy import Holders
from dashboard.explain.table import NodeTable, ValueTest
from dashboard.facts import Need, Node, Reason, Rule, Verdict
from dashboard.wording import counted, listed

Wording = tuple[Reason, Verdict, str, str]


def did_you_mean(word: str, known: Collection[str], form: str = "{}") -> str:
    guess = None if word in known else rules.closest_name(word, frozenset(known))
    return f" Did you mean {form.format(guess)}?" if guess else ""


def no_nodes(assessment: Assessment) -> Wording:
    need, table = assessment.need, assessment.table
    datacenters, total = table.column(checks.datacenter_of).distinct(checks.in_location(Need(need.pool), table), 3)
    if datacenters:
        where = f"pool {need.pool}" if need.pool else "the cluster"
        summary = f"no node in {fit.describe_datacenters(need)}; {where} is in {listed(datacenters, total=total)}"
        advice = "Correct the job's datacenters, or add a node there."
    elif need.pool:
        pools, _ = table.column(checks.pool_of).distinct(table.present)
        summary = f"pool {need.pool} has no node"
        advice = f"Add a node to the pool, or correct the job's pool.{did_you_mean(need.pool, pools)}"
    else:
        summary, advice = "the cluster has no node", "Add a node."
    return Reason.NO_NODES, Verdict.NEEDS_ACTION, f"Nowhere to run: {summary}.", advice


def constraint(assessment: Assessment) -> Wording:
    causes = assessment.causes(ObstacleKind.RULE)
    everywhere = [cause for cause in causes if cause.nodes >= len(assessment.rows(ObstacleKind.RULE))]
    parts, hints = [], ""
    for wanted, subject, _ in everywhere:
        if isinstance(subject, Rule):
            values, total = assessment.table.column(quoted_value_of, rules.node_side(subject)).distinct(
                assessment.closest, 3
            )
            seen = "no node sets it" if values == ["not set"] else f"nodes have {listed(values, total=total)}"
            parts.append(f"{wanted} ({seen})")
            hints += spelling_hint(subject, assessment.table)
        else:
            parts.append(wanted)
    if parts:
        summary = f"No node matches: needs {listed(parts, most=4)}."
    else:
        summary = f"No node matches: none has all of {listed([cause.wanted for cause in causes], most=4)}."
    advice = "Correct the requirement, or add a node that meets it. More of the same nodes will not help."
    for rule in (cause.subject for cause in causes if isinstance(cause.subject, Rule)):
        if excludes_prerelease(rule, assessment):
            hints += " The operator `version` matches no pre-release against a plain bound."
            bounds = ", with >= and < in place of ~>" if "~>" in rule.right else ""
            advice = f"Use the operator `semver`, which accepts pre-releases{bounds}, or add a node with a release."
            break
    for service in ("consul", "vault"):
        if any(f"{service}.version" in cause.wanted for cause in everywhere):
            advice = (
                f"A block in the job uses {service.title()}, which implies this rule. "
                f"Repair {service.title()} on the nodes, or drop the block."
            )
    return Reason.CONSTRAINT, Verdict.NEEDS_ACTION, summary + hints, advice


def excludes_prerelease(rule: Rule, assessment: Assessment) -> bool:
    """Says whether one of the closest nodes fails a rule only because its version is a pre-release."""
    if rule.operator != "version" or rules.attribute_of(rule.right):
        return False
    return bool((assessment.table.cached(prerelease_test, rule).failing() & assessment.closest).any())


def prerelease_test(table: NodeTable, rule: Rule) -> ValueTest:
    column = table.column(checks.value_of, rule.left)
    return ValueTest(column, lambda value: not (value and versions.fails_only_as_prerelease(value, rule.right)))


def quoted_value_of(node: Node, target: str) -> str:
    return rules.quoted(checks.value_of(node, target))


def spelling_hint(rule: Rule, table: NodeTable) -> str:
    name = rules.attribute_of(rule.left)
    if name is None:
        return ""
    # The rules that Nomad adds by itself are never misspelt.
    if name.startswith(("attr.consul.", "attr.vault.", "attr.plugins.")) and "version" in name:
        return ""
    return did_you_mean(name, table.attribute_names, "${{{}}}")


def driver(assessment: Assessment) -> Wording:
    missing = [str(cause.subject) for cause in assessment.causes(ObstacleKind.DRIVER)]
    columns = (assessment.table.column(checks.driver_problem, name) for name in missing)
    problems = sorted({problem for column in columns for problem in column.distinct(assessment.closest)[0] if problem})
    names = assessment.names(ObstacleKind.DRIVER)
    summary = f"No node has a healthy {listed(missing)} driver: on {names} it is {listed(problems, 2, 'or')}."
    advice = "Install or repair the driver on a node, or correct the task's driver."
    return (
        Reason.DRIVER,
        Verdict.NEEDS_ACTION,
        summary,
        advice + did_you_mean(missing[0], assessment.table.driver_names),
    )


def shortfall(short: list[Obstacle]) -> tuple[str, str]:
    wanted = listed([obstacle.wanted for obstacle in short], most=5)
    return wanted, listed([fit.in_units(obstacle.subject, obstacle.amount) for obstacle in short], most=5)


def too_large(assessment: Assessment) -> Wording:
    machine, short = assessment.best()
    wanted, has = shortfall(short)
    if assessment.need.node:
        summary = f"Too large for {machine.node.name}: needs {wanted}; the node has {has}."
    else:
        largest = "largest node" if len(assessment.groups) == 1 else "largest node that matches"
        summary = f"Too large for any node: needs {wanted}; the {largest} has {has}."
    advice = "Ask for less, or add a larger node."
    if any(obstacle.subject == "disk" for obstacle in short):
        advice += " Nomad measures disk only when a node's agent starts or reloads, so restart it if there is more now."
    return Reason.TOO_LARGE, Verdict.NEEDS_ACTION, summary, advice


def unavailable(assessment: Assessment) -> Wording:
    rows = assessment.rows(ObstacleKind.STATE)
    # More nodes are read than are shown, because a node that registered again shares its name with the old one.
    states = listed(sorted(f"{node.name} is {node.state}" for node in assessment.nodes(rows[:8])), total=len(rows))
    summary = f"Every node that could hold it is unavailable: {states}."
    return Reason.NODES_UNAVAILABLE, Verdict.NEEDS_ACTION, summary, "Bring one back into service, or add a node."


def distinct(assessment: Assessment) -> Wording:
    wanted = listed([cause.wanted for cause in assessment.causes(ObstacleKind.DISTINCT)])
    summary = (
        f"No distinct place is left: needs {wanted}, which is used up on {assessment.names(ObstacleKind.DISTINCT)}."
    )
    advice = "Lower the count, loosen the rule, or add a node that differs."
    return Reason.DISTINCT, Verdict.NEEDS_ACTION, summary, advice


def jobs_of(holders: Holders) -> str:
    return listed([job for job, _ in holders.largest], len(holders.largest), total=holders.jobs)


def port(assessment: Assessment) -> Wording:
    need, closest, names = assessment.need, assessment.closest, assessment.names(ObstacleKind.PORT)
    where = names if need.node else f"every node that matches ({names})"
    if assessment.port_is_reserved:
        ports = [
            f"port {port.number}" + ("" if port.network == "default" else f" on host network {port.network}")
            for port, reserved in zip(need.ports, assessment.matcher.reserved, strict=True)
            if (reserved.failing() & closest).any()
        ]
        summary = f"Its static port is reserved: the configuration of {where} reserves {listed(ports, joint='or')}."
        advice = "Use another port, or take this one out of the node's reserved_ports. Stopping work will not free it."
        return Reason.PORT, Verdict.NEEDS_ACTION, summary, advice
    holding = assessment.port_holding_nodes
    holders = assessment.occupancy.holders(holding, 3, tuple(port.number for port in need.ports))
    wanted = listed([cause.wanted for cause in assessment.causes(ObstacleKind.PORT)], joint="or")
    state = "in use or reserved" if (holding != closest).any() else "in use"
    summary = f"Its static port is taken: {wanted} is {state} on {where}, held by {jobs_of(holders)}."
    return Reason.PORT, Verdict.NEEDS_ACTION, summary, "Use a dynamic port, move the holder, or add a node."


def capacity(assessment: Assessment) -> Wording:
    machine, short = assessment.best()
    wanted, free = shortfall(short)
    nodes = len(assessment.rows(ObstacleKind.ROOM))
    which = f"the roomiest of {nodes:,} nodes" if nodes > 1 else machine.node.name
    holders = assessment.occupancy.holders(assessment.closest, 2)
    copies = counted(holders.copies, "placed copy", "placed copies")
    summary = f"Waiting for worker capacity: each copy needs {wanted}; {which} has {free} free."
    advice = (
        f"Clears when enough room is freed. It is held by {copies} of {jobs_of(holders)}. More nodes would also help."
    )
    return Reason.CAPACITY, Verdict.CLEARS, summary, advice


def fits(assessment: Assessment) -> Wording:
    summary = f"The scheduler has not placed it, although there is room on {assessment.names(ObstacleKind.NONE)}."
    return Reason.SCHEDULER, Verdict.UNKNOWN, summary, "Have the job evaluated again, and check the servers' logs."


WRITERS: dict[ObstacleKind, Callable[[Assessment], Wording]] = {
    ObstacleKind.PLACE: no_nodes,
    ObstacleKind.RULE: constraint,
    ObstacleKind.DRIVER: driver,
    ObstacleKind.SIZE: too_large,
    ObstacleKind.STATE: unavailable,
    ObstacleKind.DISTINCT: distinct,
    ObstacleKind.PORT: port,
    ObstacleKind.ROOM: capacity,
    ObstacleKind.NONE: fits,
}
