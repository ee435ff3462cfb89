"""Writes a diagnosis's summary and advice in Kubernetes' words."""

import shlex
from collections.abc import Callable, Collection

import numpy as np
from msgspec.structs import replace

from dashboard.explain import node_tests, room_sentences, rules, taints
from dashboard.explain.assessment import Assessment, Cause
from dashboard.explain.fit import Lifetime, ObstacleKind, is_pinned
from dashboard.explain.room_sentences import count_advice, holders_on, joined, outlook_sentence, return_advice
from dashboard.explain.table import Mask
from dashboard.facts import (
    OTHER_WORK,
    Alternatives,
    Explanation,
    Need,
    Node,
    NodeTaint,
    PeerRelation,
    PeerRule,
    Reason,
    Rule,
    Verdict,
)
from dashboard.sources.kubernetes.nodes import CORDONED
from dashboard.sources.kubernetes.selectors import NODE_NAME
from dashboard.wording import listed

MOST_COMPARED = 200  # A near name is looked for only among this many values, since each comparison is slow.


def without_prefix(name: str) -> str:
    return name.rpartition("/")[2].lower()


def near_key(key: str, known: Collection[str]) -> str:
    current = frozenset(name for name in known if "beta.kubernetes.io/" not in name and name != NODE_NAME)
    guess = None if key in known else rules.closest_name(key, current, without_prefix)
    return f"Did you mean {guess}?" if guess else ""


def near_label(rule: Rule, assessment: Assessment) -> str:
    """Suggests a label or value that nodes have, in place of one that no node has."""
    table, key = assessment.table, rules.attribute_of(rule.left) or ""
    if rule.operator in ("NotIn", "DoesNotExist"):
        return ""
    if key not in table.attribute_names:
        return near_key(key, table.attribute_names)
    values, total = table.column(label_of, key).distinct(table.present, MOST_COMPARED)
    asked, known = rule.right.split(","), frozenset(values) - {""}
    if rule.operator not in ("=", "In") or total > MOST_COMPARED or not known.isdisjoint(asked):
        return ""
    guess = next(filter(None, (rules.closest_name(value, known, str.lower, 0.6) for value in asked[:3])), None)
    return f"Did you mean {key.removeprefix('field:')}={guess}?" if guess else ""


def label_of(node: Node, key: str) -> str:
    return node.shape.attributes.get(key, "")


def quoted_label_of(node: Node, target: str) -> str:
    return rules.quoted(node_tests.value_of(node, target))


def device_names(node: Node) -> str:
    return " ".join(node.shape.devices)


def names_of(assessment: Assessment, nodes: Mask) -> str:
    rows = assessment.table.by_name(nodes)
    return listed([node.name for node in assessment.nodes(rows[:3])], total=len(rows))


def no_nodes(assessment: Assessment) -> Explanation:
    return Explanation(Reason.NO_NODES, Verdict.NEEDS_ACTION, "Nowhere to run: the cluster has no node.", "Add a node.")


def constraint(assessment: Assessment) -> Explanation:
    if blockers := assessment.need.blockers:
        worst = min(blockers, key=lambda blocker: blocker.verdict is not Verdict.NEEDS_ACTION)
        summary = f"No node can take it: needs {worst.wanted}, but {worst.actual}."
        return Explanation(Reason.CONSTRAINT, worst.verdict, summary, worst.advice)
    causes = assessment.causes(ObstacleKind.RULE)
    if tainted := only_tainted(assessment):
        nodes, found = tainted
        others = [cause.wanted for cause in causes if cause.subject != taints.TAINT]
        summary = (
            f"No node matches: it does not tolerate {taints.describe_taints(found)} on {names_of(assessment, nodes)}"
            + (f", and the other nodes lack {listed(others, joint='or')}." if others else ".")
        )
        return Explanation(Reason.CONSTRAINT, Verdict.NEEDS_ACTION, summary, toleration_advice(found, assessment.need))
    everywhere = [cause for cause in causes if cause.nodes >= len(assessment.rows(ObstacleKind.RULE))]
    if everywhere:
        summary = f"No node matches: needs {listed([with_actual(cause, assessment) for cause in everywhere], 4)}."
    else:
        summary = f"No node matches: none has all of {listed([cause.wanted for cause in causes], 4)}."
    hints = dict.fromkeys(spelling_hint(cause, assessment) for cause in everywhere[:4])
    advice = "Correct the requirement, or add a node that meets it. More of the same nodes will not help."
    if any(isinstance(cause.subject, Alternatives) and cause.subject.origin for cause in causes):
        advice = "The pod must run where its volume is. Add a node there, loosen its selector, or use another volume."
    return Explanation(Reason.CONSTRAINT, Verdict.NEEDS_ACTION, joined(summary, *hints), advice)


def with_actual(cause: Cause, assessment: Assessment) -> str:
    if not isinstance(cause.subject, Rule):
        return cause.wanted if cause.subject else f"{cause.wanted} (no node has any)"
    values, total = assessment.table.column(quoted_label_of, cause.subject.left).distinct(assessment.closest, 3)
    seen = "no node has that label" if values == ["not set"] else f"nodes have {listed(values, total=total)}"
    return f"{cause.wanted} ({seen})"


def spelling_hint(cause: Cause, assessment: Assessment) -> str:
    subject, table = cause.subject, assessment.table
    if isinstance(subject, Rule):
        return near_label(subject, assessment)
    if isinstance(subject, Alternatives) and not subject.origin:
        return next(filter(None, (near_label(rule, assessment) for term in subject.terms[:3] for rule in term)), "")
    for demand in assessment.matcher.devices:
        if demand.wanted == cause.wanted:
            return near_key(demand.kind, " ".join(table.column(device_names).distinct(table.present)[0]).split())
    return ""


def only_tainted(assessment: Assessment) -> tuple[Mask, list[NodeTaint]] | None:
    """Returns nodes that only the same taints keep a need from, and those taints. Nodes with room are preferred."""
    table, need, checks = assessment.table, assessment.need, assessment.when_empty[0]
    nodes = table.present
    for check in checks:
        nodes = nodes & (check.failing if check.subject == taints.TAINT else ~check.failing)
    if not (table.tainted and nodes.any()):
        return None
    with_room = assessment.matcher.fitting(nodes, assessment.matcher.current_occupancy())
    column = table.column(taints.lasting_taints)
    codes = column.codes()
    # A pod is seldom meant for the control plane, so any other node is the better suggestion.
    options = {int(code): column.values[code] for code in np.unique(codes.compress(nodes))}
    roomy = set() if with_room is None else set(np.unique(codes.compress(with_room)).tolist())
    best = min(options, key=lambda code: (is_control_plane(options[code]), code not in roomy, len(options[code])))
    return nodes & (codes == best), taints.untolerated(options[best], need.tolerations)


def is_control_plane(found: Collection[NodeTaint]) -> bool:
    return any(taint.key.startswith("node-role.kubernetes.io/") for taint in found)


def toleration_advice(found: list[NodeTaint], need: Need) -> str:
    entries = [
        f'{{key: {taint.key}, value: "{taint.value}", effect: {taint.effect}}}'
        if taint.value
        else f"{{key: {taint.key}, operator: Exists, effect: {taint.effect}}}"
        for taint in found
    ]
    own = frozenset(each.key for each in need.tolerations if not each.key.startswith("node.kubernetes.io/")) - {""}
    hint, key = "", found[0].key
    if key in own:
        hint = f"Its toleration for {key} has another value or effect."
    elif guess := rules.closest_name(key, own):
        hint = f"It tolerates {guess}. Did you mean {key}?"
    return joined(f"If it is meant to run there, add to its tolerations: {listed(entries)}.", hint)


def too_large(assessment: Assessment) -> Explanation:
    explanation, tainted = room_sentences.too_large(assessment), only_tainted(assessment)
    if not tainted or is_control_plane(tainted[1]):
        return explanation
    note = f"It would fit on {names_of(assessment, tainted[0])}, but for {taints.describe_taints(tainted[1])}."
    return replace(explanation, advice=joined(explanation.advice, note, toleration_advice(tainted[1], assessment.need)))


def unavailable(assessment: Assessment) -> Explanation:
    explanation = room_sentences.unavailable(assessment)
    for node in room_sentences.nodes_to_return(assessment):
        if node.state == CORDONED:
            advice = f"{explanation.advice} For {node.name}, run: kubectl uncordon {shlex.quote(node.name)}"
            return replace(explanation, advice=advice)
    return explanation


def distinct(assessment: Assessment) -> Explanation:
    # A workload's placed pods have the same anti-affinity as its waiting ones, which need not be said twice.
    mirrored = {
        replace(r, relation=PeerRelation.REPELS) for r in assessment.need.peers if r.relation is PeerRelation.APART
    }
    causes, outlook = assessment.causes(ObstacleKind.DISTINCT), assessment.outlook
    causes = [cause for cause in causes if cause.subject not in mirrored] or causes
    failed = [cause.subject for cause in causes if isinstance(cause.subject, PeerRule)]
    keeps_away = any(rule.relation in (PeerRelation.APART, PeerRelation.REPELS) for rule in failed)
    others = holders_on(assessment, assessment.closest) if keeps_away else ()
    summary = (
        f"No distinct place is left: needs {listed([cause.wanted for cause in causes])}, which rules out "
        + assessment.names(ObstacleKind.DISTINCT)
        + (f", because of {OTHER_WORK}." if others else ".")
    )
    advice = outlook_sentence(assessment)
    if outlook.lifetime is Lifetime.STAYS:
        remedies = dict.fromkeys(peer_advice(rule, assessment) for rule in failed[:3])
        advice = joined(*remedies, count_advice(assessment))
    return Explanation(Reason.DISTINCT, outlook.verdict, summary, joined(advice, return_advice(assessment)), (), others)


def peer_advice(rule: PeerRule, assessment: Assessment) -> str:
    key, table = rule.attribute, assessment.table
    if key not in table.attribute_names:
        return joined(f"No node has the label {key}, so correct its topologyKey.", near_key(key, table.attribute_names))
    if rule.relation is PeerRelation.APART:
        return f"Add a node in a new {key}, or make its anti-affinity preferred instead of required."
    if rule.relation is PeerRelation.REPELS:
        return f"Add a node in a new {key}, or change the anti-affinity of the pods in its way."
    domains = assessment.matcher.domains_of(rule, assessment.occupancy)
    if rule.relation is PeerRelation.NEAR:
        if domains.counts.any():
            return "The pods that it must be near are only where it cannot run. Move one, or loosen its requirements."
        return "No pod that it must be near is on a node with that label. Start one, or correct its labelSelector."
    known, loosen = domains.known, "raise maxSkew, or set whenUnsatisfiable: ScheduleAnyway."
    if not (assessment.closest & domains.labelled).any():
        return f"The nodes that it could use lack the label {key}. Label them, or correct its topologyKey."
    if (present := np.count_nonzero(known)) < rule.min_domains:
        return f"Its minDomains is {rule.min_domains:,}, and {key} has only {present:,}. Lower it, or add a domain."
    emptiest = domains.counted & (domains.counts == domains.least(domains.counts)).take(domains.codes)
    values, total = table.column(label_of, key).distinct(emptiest, 3)
    where = f"The fewest pods are in {listed(values, total=total)}, where no node takes it."
    tolerated = node_tests.spread_nodes(replace(rule, only_tolerated=True), assessment.need, table)
    if not (emptiest & tolerated).any():
        return f"{where} Tainted nodes count too, so set nodeTaintsPolicy: Honor, {loosen}"
    return f"{where} Add a node there, {loosen}"


def port(assessment: Assessment) -> Explanation:
    need, outlook, names = assessment.need, assessment.outlook, assessment.names(ObstacleKind.PORT)
    wanted = listed([cause.wanted for cause in assessment.causes(ObstacleKind.PORT)], joint="or")
    where = names if need.node else f"every node that matches ({names})"
    summary = f"Its host port is taken: {wanted} is in use on {where}, held by {OTHER_WORK}."
    advice = outlook_sentence(assessment)
    if outlook.lifetime is Lifetime.STAYS:
        remedies = "or move the holder" if is_pinned(need, assessment.dialect) else "move the holder, or add a node"
        advice = joined(f"Use a Service in place of a host port, {remedies}.", count_advice(assessment))
    others = holders_on(assessment, assessment.closest)
    return Explanation(Reason.PORT, outlook.verdict, summary, joined(advice, return_advice(assessment)), (), others)


def fits(assessment: Assessment) -> Explanation:
    summary = f"The scheduler has not placed it, although there is room on {assessment.names(ObstacleKind.NONE)}."
    advice = "It tries again within five minutes. If it still waits then, check kube-scheduler's logs."
    return Explanation(Reason.SCHEDULER, Verdict.UNKNOWN, summary, advice)


WRITERS: dict[ObstacleKind, Callable[[Assessment], Explanation]] = {
    ObstacleKind.PLACE: no_nodes,
    ObstacleKind.RULE: constraint,
    ObstacleKind.SIZE: too_large,
    ObstacleKind.STATE: unavailable,
    ObstacleKind.DISTINCT: distinct,
    ObstacleKind.PORT: port,
    ObstacleKind.NONE: fits,
}
