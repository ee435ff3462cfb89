"""Writes a diagnosis's summary and advice. There is one function for each kind of obstacle."""

from collections.abc import Callable, Collection

from dashboard.explain import checks, fit, rules, versions
from dashboard.explain.assessment import Assessment
from dashboard.explain.fit import ObstacleKind
from dashboard.explain.resizing import resizing_advice
from dashboard.explain.room_sentences import capacity, distinct, joined, port, shortfall
from dashboard.explain.table import NodeTable, ValueTest
from dashboard.facts import Explanation, Need, Node, Reason, Rule, Verdict
from dashboard.wording import listed


def did_you_mean(word: str, known: Collection[str], form: str = "{}") -> str:
    guess = None if word in known else rules.closest_name(word, frozenset(known))
    return f" Did you mean {form.format(guess)}?" if guess else ""


def no_nodes(assessment: Assessment) -> Explanation:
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
    return Explanation(Reason.NO_NODES, Verdict.NEEDS_ACTION, f"Nowhere to run: {summary}.", advice)


def constraint(assessment: Assessment) -> Explanation:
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
    return Explanation(Reason.CONSTRAINT, Verdict.NEEDS_ACTION, summary + hints, advice)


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


def driver(assessment: Assessment) -> Explanation:
    missing = [str(cause.subject) for cause in assessment.causes(ObstacleKind.DRIVER)]
    columns = (assessment.table.column(checks.driver_problem, name) for name in missing)
    problems = sorted({problem for column in columns for problem in column.distinct(assessment.closest)[0] if problem})
    names = assessment.names(ObstacleKind.DRIVER)
    summary = f"No node has a healthy {listed(missing)} driver: on {names} it is {listed(problems, 2, 'or')}."
    advice = "Install or repair the driver on a node, or correct the task's driver."
    return Explanation(
        Reason.DRIVER,
        Verdict.NEEDS_ACTION,
        summary,
        advice + did_you_mean(missing[0], assessment.table.driver_names),
    )


def too_large(assessment: Assessment) -> Explanation:
    machine, short = assessment.best()
    wanted, has = shortfall(short)
    if assessment.need.node:
        summary = f"Too large for {machine.node.name}: needs {wanted}; the node has {has}."
    else:
        largest = "largest node" if len(assessment.groups) == 1 else "largest node that matches"
        summary = f"Too large for any node: needs {wanted}; the {largest} has {has}."
    advice = joined("Ask for less, or add a larger node.", resizing_advice(assessment, later=True))
    if any(obstacle.subject == "disk" for obstacle in short):
        advice += " Nomad measures disk only when a node's agent starts or reloads, so restart it if there is more now."
    return Explanation(Reason.TOO_LARGE, Verdict.NEEDS_ACTION, summary, advice)


def unavailable(assessment: Assessment) -> Explanation:
    rows = assessment.rows(ObstacleKind.STATE)
    # More nodes are read than are shown, because a node that registered again shares its name with the old one.
    states = listed(sorted(f"{node.name} is {node.state}" for node in assessment.nodes(rows[:8])), total=len(rows))
    summary = f"Every node that could hold it is unavailable: {states}."
    advice = "Bring one back into service, or add a node."
    if fit.is_pinned(assessment.need):
        advice = "Bring that node back into service. No other node could take it."
    return Explanation(Reason.NODES_UNAVAILABLE, Verdict.NEEDS_ACTION, summary, advice)


def fits(assessment: Assessment) -> Explanation:
    summary = f"The scheduler has not placed it, although there is room on {assessment.names(ObstacleKind.NONE)}."
    return Explanation(
        Reason.SCHEDULER, Verdict.UNKNOWN, summary, "Have the job evaluated again, and check the servers' logs."
    )


WRITERS: dict[ObstacleKind, Callable[[Assessment], Explanation]] = {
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
