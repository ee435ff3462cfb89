"""From a need and all the nodes to the present reason."""

from hashlib import blake2b

import msgspec

from dashboard.explain import sentences
from dashboard.explain.assessment import NEAREST, Assessment
from dashboard.explain.checks import Matcher
from dashboard.explain.fit import ObstacleKind
from dashboard.explain.table import NodeTable
from dashboard.facts import Diagnosis, Evidence, Explanation, Need, Verdict
from dashboard.wording import counted, listed

MAKES_WAY = Evidence("inferred", "It replaces a copy that runs on meanwhile. What that one holds is counted as free.")
ACCOUNTS = {
    ObstacleKind.PLACE: "Outside {}",
    ObstacleKind.RULE: "Without {}",
    ObstacleKind.DRIVER: "Without a healthy {}",
    ObstacleKind.SIZE: "Too small for {}",
    ObstacleKind.STATE: "Left out as {}",
    ObstacleKind.DISTINCT: "Used up, as it needs {}",
    ObstacleKind.PORT: "With {} taken",
    ObstacleKind.ROOM: "Too full for {}",
    ObstacleKind.NONE: "With room for it",
}


def key_of(need: Need) -> str:
    return blake2b(msgspec.json.encode(need), digest_size=12).hexdigest()


def diagnose(need: Need, table: NodeTable, time: float) -> Diagnosis:
    return describe(Assessment(Matcher(need, table)), time)


def describe(found: Assessment, time: float) -> Diagnosis:
    """Puts an assessment into words. If any node fits, they blame the scheduler."""
    need = found.need
    reason, verdict, summary, advice = sentences.WRITERS[found.kind](found)
    if found.frees_itself:
        verdict, advice = Verdict.CLEARS, "Clears when the copy in its way has stopped, which it has been told to do."
    evidence = tuple(account(found, kind) for kind in found.groups) + ((MAKES_WAY,) if need.replaces else ())
    relievable = is_relievable(need, found.kind)
    sized = relievable and found.kind > ObstacleKind.SIZE
    return Diagnosis(
        key=key_of(need),
        time=time,
        need=need,
        explanation=Explanation(reason, verdict, summary, advice, evidence),
        nearest=tuple(map(found.table.keys.__getitem__, found.nearest)),
        relievable=relievable,
        copies_per_node=found.matcher.copies_held(found.closest.nonzero()[0][:NEAREST]) if sized else None,
    )


def is_relievable(need: Need, kind: ObstacleKind) -> bool:
    if need.node:
        return False
    if kind is ObstacleKind.DISTINCT:
        return not any(distinct.attribute for distinct in need.distinct)
    return kind in (ObstacleKind.PLACE, ObstacleKind.STATE, ObstacleKind.PORT, ObstacleKind.ROOM)


def account(found: Assessment, kind: ObstacleKind) -> Evidence:
    what = listed([cause.wanted for cause in found.causes(kind)], joint="or")
    nodes = counted(len(found.rows(kind)), "node")
    return Evidence("inferred", f"{ACCOUNTS[kind].format(what)}: {nodes} ({found.names(kind)}).")
