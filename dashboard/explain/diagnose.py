"""Diagnoses why a need is not placed, given the current state of all nodes."""

from collections.abc import Sequence
from hashlib import blake2b

import msgspec
from msgspec.structs import replace

from dashboard.explain import room_sentences
from dashboard.explain.assessment import NEAREST, Assessment
from dashboard.explain.checks import Matcher
from dashboard.explain.fit import ObstacleKind, is_pinned
from dashboard.explain.reasons import usual
from dashboard.explain.rivals import Doubt
from dashboard.explain.room_sentences import OUTLOOKS, outlook_sentence
from dashboard.explain.table import NodeTable
from dashboard.facts import Diagnosis, Evidence, Explanation, Need, PeerRelation, PeerRule, Reason, Rule, Verdict
from dashboard.wording import counted, listed

# For these kinds of obstacle, the reason's usual sentence is true without any particulars.
OUTLINED = {
    ObstacleKind.PLACE: Reason.NO_NODES,
    ObstacleKind.RULE: Reason.CONSTRAINT,
    ObstacleKind.DRIVER: Reason.DRIVER,
    ObstacleKind.SIZE: Reason.TOO_LARGE,
    ObstacleKind.STATE: Reason.NODES_UNAVAILABLE,
    ObstacleKind.ROOM: Reason.CAPACITY,
}
REASONS = OUTLINED | {
    ObstacleKind.DISTINCT: Reason.DISTINCT,
    ObstacleKind.PORT: Reason.PORT,
    ObstacleKind.NONE: Reason.SCHEDULER,
}
WRITERS = {
    ObstacleKind.SIZE: room_sentences.too_large,
    ObstacleKind.STATE: room_sentences.unavailable,
    ObstacleKind.ROOM: room_sentences.capacity,
}
REPLACEMENT_NOTE = Evidence(
    "inferred", "It replaces a copy that runs on meanwhile. What that one holds is counted as free."
)
EVIDENCE_TEMPLATES = {
    ObstacleKind.PLACE: "Outside {}",
    ObstacleKind.RULE: "Without {}",
    ObstacleKind.DRIVER: "Without a healthy {}",
    ObstacleKind.SIZE: "Too small for {}",
    ObstacleKind.STATE: "Left out as {}",
    ObstacleKind.DISTINCT: "Used up, as it needs {}",
    ObstacleKind.PORT: "With {} taken or reserved",
    ObstacleKind.ROOM: "Too full for {}",
    ObstacleKind.NONE: "With room for it",
}


def key_of(need: Need) -> str:
    return blake2b(msgspec.json.encode(need), digest_size=12).hexdigest()


def diagnose(need: Need, table: NodeTable, time: float) -> Diagnosis:
    return describe(Assessment(Matcher(need, table)), time)


def describe(assessment: Assessment, time: float, doubt: Doubt | None = None) -> Diagnosis:
    """Turns an assessment into a diagnosis. If any node fits, the diagnosis blames the scheduler."""
    need, explanation = assessment.need, assessment.dialect.explain(assessment) or plain_explanation(assessment)
    if doubt and explanation.verdict is Verdict.CLEARS:
        advice = doubt.value + explanation.advice.removeprefix(outlook_sentence(assessment))
        explanation = replace(explanation, verdict=Verdict.UNKNOWN, advice=advice)
    groups = (group_evidence(assessment, kind) for kind in assessment.groups)
    evidence = (*groups, *explanation.evidence, *((REPLACEMENT_NOTE,) if need.replaces else ()))
    return diagnosis_of(assessment, time, replace(explanation, evidence=evidence), assessment.nearest)


def plain_explanation(assessment: Assessment) -> Explanation:
    """Explains an assessment for a scheduler whose dialect has no words of its own for it."""
    if write := WRITERS.get(assessment.kind):
        return write(assessment)
    causes = assessment.causes(assessment.kind) if assessment.groups else []
    wanted = listed([cause.wanted for cause in causes])
    explanation = usual(REASONS[assessment.kind], wanted and f"needs {wanted}")
    return replace(explanation, verdict=assessment.outlook.verdict) if assessment.held_up else explanation


def outline(assessment: Assessment, time: float, doubt: Doubt | None = None) -> Diagnosis:
    """Gives only the reason and the verdict, at a fraction of the cost. The kind must be one of `OUTLINED`."""
    explanation = usual(OUTLINED[assessment.kind])
    if assessment.held_up:
        outlook = assessment.outlook
        explanation = replace(explanation, verdict=outlook.verdict, advice=OUTLOOKS[outlook.lifetime])
    if doubt:
        explanation = replace(explanation, verdict=Verdict.UNKNOWN, advice=doubt.value)
    return diagnosis_of(assessment, time, explanation, ())


def diagnosis_of(assessment: Assessment, time: float, explanation: Explanation, nearest: Sequence[int]) -> Diagnosis:
    relievable = is_relievable(assessment) and not assessment.port_is_reserved
    sized = relievable and assessment.kind > ObstacleKind.SIZE
    return Diagnosis(
        key=key_of(assessment.need),
        time=time,
        need=assessment.need,
        explanation=explanation,
        nearest=tuple(map(assessment.table.keys.__getitem__, nearest)),
        relievable=relievable,
        copies_per_node=assessment.matcher.copies_held(assessment.closest.nonzero()[0][:NEAREST]) if sized else None,
    )


def is_relievable(assessment: Assessment) -> bool:
    """Says whether adding nodes like the existing ones would help."""
    need, kind = assessment.need, assessment.kind
    if is_pinned(need, assessment.dialect):
        return False
    if kind is ObstacleKind.DISTINCT:
        # A new node is a new domain only where each node is one, and it has no peer to be near.
        rules = [cause.subject for cause in assessment.causes(kind) if isinstance(cause.subject, PeerRule)]
        by_node = (Rule(f"${{{rule.attribute}}}", "=") for rule in rules)
        return (
            not any(distinct.attribute for distinct in need.distinct)
            and all(map(assessment.dialect.names_one_node, by_node))
            and all(rule.relation in (PeerRelation.APART, PeerRelation.REPELS) for rule in rules)
        )
    return kind in (ObstacleKind.PLACE, ObstacleKind.STATE, ObstacleKind.PORT, ObstacleKind.ROOM)


def group_evidence(assessment: Assessment, kind: ObstacleKind) -> Evidence:
    what = listed([cause.wanted for cause in assessment.causes(kind)], joint="or")
    nodes = counted(len(assessment.rows(kind)), "node")
    template = (
        "Without {}" if kind is ObstacleKind.DISTINCT and not assessment.need.distinct else EVIDENCE_TEMPLATES[kind]
    )
    return Evidence("inferred", f"{template.format(what)}: {nodes} ({assessment.names(kind)}).")
