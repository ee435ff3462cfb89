"""Writes a diagnosis's summary and advice in Nomad's words. There is one function for each kind of obstacle."""

import re
import shlex
from collections.abc import Callable, Collection

from msgspec.structs import replace

from dashboard.explain import fit, node_tests, room_sentences, rules
from dashboard.explain.assessment import Assessment
from dashboard.explain.fit import Lifetime, ObstacleKind
from dashboard.explain.room_sentences import capacity, count_advice, joined, outlook_sentence, return_advice
from dashboard.explain.table import NodeTable, ValueTest
from dashboard.facts import OTHER_WORK, Explanation, Need, Node, Reason, Rule, Verdict
from dashboard.sources import versions
from dashboard.wording import listed

RETURN_COMMANDS = {"ineligible": "nomad node eligibility -enable", "draining": "nomad node drain -disable"}


def without_prefix(name: str) -> str:
    return re.sub(r"^(attr|meta|node)\.(unique\.)?", "", name).lower()


def did_you_mean(word: str, known: Collection[str], form: str = "{}") -> str:
    guess = None if word in known else rules.closest_name(word, frozenset(known), without_prefix)
    return f" Did you mean {form.format(guess)}?" if guess else ""


def no_nodes(assessment: Assessment) -> Explanation:
    need, table = assessment.need, assessment.table
    datacenters, total = table.column(node_tests.datacenter_of).distinct(
        node_tests.in_location(Need(need.pool), table), 3
    )
    if datacenters:
        where = f"pool {need.pool}" if need.pool else "the cluster"
        summary = f"no node in {fit.describe_datacenters(need)}; {where} is in {listed(datacenters, total=total)}"
        advice = "Correct the job's datacenters, or add a node there."
    elif need.pool:
        pools, _ = table.column(node_tests.pool_of).distinct(table.present)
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
    column = table.column(node_tests.value_of, rule.left)
    return ValueTest(column, lambda value: not (value and versions.fails_only_as_prerelease(value, rule.right)))


def quoted_value_of(node: Node, target: str) -> str:
    return rules.quoted(node_tests.value_of(node, target))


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
    columns = (assessment.table.column(node_tests.driver_problem, name) for name in missing)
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
    explanation = room_sentences.too_large(assessment)
    if not any(obstacle.subject == "disk" for obstacle in assessment.best()[1]):
        return explanation
    note = "Nomad measures disk only when a node's agent starts or reloads, so restart it if there is more now."
    return replace(explanation, advice=f"{explanation.advice} {note}")


def unavailable(assessment: Assessment) -> Explanation:
    """Adds the command that returns a node to service, if the need waits for one that an operator took out."""
    explanation = room_sentences.unavailable(assessment)
    for node in room_sentences.nodes_to_return(assessment):
        if command := RETURN_COMMANDS.get(node.state):
            advice = f"{explanation.advice} For {node.name}, run: {command} {shlex.quote(node.key[:8])}"
            return replace(explanation, advice=advice)
    return explanation


def distinct(assessment: Assessment) -> Explanation:
    wanted = listed([cause.wanted for cause in assessment.causes(ObstacleKind.DISTINCT)])
    summary = (
        f"No distinct place is left: needs {wanted}, which is used up on {assessment.names(ObstacleKind.DISTINCT)}."
    )
    advice = outlook_sentence(assessment)
    if assessment.outlook.lifetime is Lifetime.STAYS:
        lower = count_advice(assessment)
        advice = joined(lower, f"{'Or' if lower else 'Lower the count,'} loosen the rule, or add a node that differs.")
    return Explanation(Reason.DISTINCT, assessment.outlook.verdict, summary, joined(advice, return_advice(assessment)))


def port(assessment: Assessment) -> Explanation:
    need, closest, names = assessment.need, assessment.closest, assessment.names(ObstacleKind.PORT)
    where, outlook = names if need.node else f"every node that matches ({names})", assessment.outlook
    if assessment.port_is_reserved and outlook.nodes is None:
        ports = [
            f"port {port.number}" + ("" if port.network == "default" else f" on host network {port.network}")
            for port, reserved in zip(need.ports, assessment.matcher.reserved, strict=True)
            if (reserved.failing() & closest).any()
        ]
        summary = f"Its static port is reserved: the configuration of {where} reserves {listed(ports, joint='or')}."
        advice = "Use another port, or take this one out of the node's reserved_ports. Stopping work will not free it."
        return Explanation(Reason.PORT, Verdict.NEEDS_ACTION, summary, advice)
    holding = assessment.port_holding_nodes
    others = room_sentences.holders_on(assessment, holding)
    wanted = listed([cause.wanted for cause in assessment.causes(ObstacleKind.PORT)], joint="or")
    state = "in use or reserved" if (holding != closest).any() else "in use"
    summary = f"Its static port is taken: {wanted} is {state} on {where}" + (
        f", held by {OTHER_WORK}." if others else "."
    )
    advice = outlook_sentence(assessment)
    if outlook.lifetime is Lifetime.STAYS:
        remedies = "or move the holder" if fit.is_pinned(need, assessment.dialect) else "move the holder, or add a node"
        advice = joined(f"Use a dynamic port, {remedies}.", count_advice(assessment))
    return Explanation(Reason.PORT, outlook.verdict, summary, joined(advice, return_advice(assessment)), (), others)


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
