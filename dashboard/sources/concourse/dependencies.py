"""Follows chains of waits, so that a build's verdict is no better than that of what it waits on."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from dashboard.facts import Explanation, Verdict
from dashboard.sources.concourse import fly, wire
from dashboard.wording import listed

RANKS = {verdict: rank for rank, verdict in enumerate(Verdict)}  # The worst verdict has the lowest rank.


class Blocker(NamedTuple):
    """A blocker is the problem at the end of a chain of waits. `team` is set if its words name that team's work."""

    verdict: Verdict
    problem: str
    advice: str
    team: str = ""


@dataclass(eq=False)
class Condition:
    """A condition is something that has to happen, such as a build's end, and may need other conditions first."""

    parts: list["Condition"] = field(default_factory=list)
    spare: int = 0  # This many of the parts need not happen.
    blocker: Blocker | None = None  # This stands in the way, whatever becomes of the parts.
    build: wire.Build | None = None

    @property
    def own_verdict(self) -> Verdict:
        return self.blocker.verdict if self.blocker else Verdict.CLEARS


def any_of(parts: Iterable[Condition]) -> Condition:
    parts = list(parts)
    return Condition(parts, spare=max(len(parts) - 1, 0))


Dependents = dict[Condition, list[Condition]]


def find_blockers(wanted: Iterable[Condition]) -> dict[Condition, Blocker]:
    """Returns the blocker of each condition that will not happen by itself, in time linear in the graph's size."""
    conditions = list(dict.fromkeys(wanted))
    dependents: Dependents = {condition: [] for condition in conditions}
    for condition in conditions:
        for part in condition.parts:
            if part not in dependents:
                conditions.append(part)
            dependents.setdefault(part, []).append(condition)
    verdicts = dict.fromkeys(conditions, Verdict.NEEDS_ACTION)
    for verdict in Verdict.UNKNOWN, Verdict.CLEARS:
        verdicts |= dict.fromkeys(at_least(verdict, dependents), verdict)
    blockers: dict[Condition, Blocker] = {}

    def spread(found: dict[Condition, Blocker]) -> None:
        blockers.update(found)
        for condition in (reached := list(found)):
            for dependent in dependents[condition]:
                if dependent not in blockers and verdicts[dependent] == verdicts[condition]:
                    blockers[dependent] = blockers[condition]
                    reached.append(dependent)

    spread({c: c.blocker for c in conditions if c.blocker and c.blocker.verdict == verdicts[c]})
    # Whatever is stuck and has no blocker yet is part of a cycle, or waits on one.
    for condition in conditions:
        if verdicts[condition] == Verdict.NEEDS_ACTION and condition not in blockers:
            cycle = cycle_from(condition, verdicts)
            spread(dict.fromkeys(cycle, deadlock([member.build for member in cycle if member.build])))
    return blockers


def at_least(verdict: Verdict, dependents: Dependents) -> list[Condition]:
    """Returns the conditions whose verdict is this one or better. Those that only wait on each other are left out."""
    lacking = {c: len(c.parts) - c.spare for c in dependents if RANKS[c.own_verdict] >= RANKS[verdict]}
    reached = [condition for condition, count in lacking.items() if not count]
    met: dict[Condition, int] = defaultdict(int)
    for condition in reached:
        for dependent in dependents[condition]:
            met[dependent] += 1
            if met[dependent] == lacking.get(dependent):
                reached.append(dependent)
    return reached


def cycle_from(condition: Condition, verdicts: dict[Condition, Verdict]) -> list[Condition]:
    path: dict[Condition, int] = {}
    while condition not in path:
        path[condition] = len(path)
        condition = next(part for part in condition.parts if verdicts[part] == Verdict.NEEDS_ACTION)
    return list(path)[path[condition] :]


def deadlock(builds: Sequence[wire.Build]) -> Blocker:
    """Advises aborting the oldest build, which is the likeliest to hold what the others need."""
    oldest = min(builds, key=lambda build: build.id)
    titles = [build.title for build in builds if build.team_name == oldest.team_name]
    problem = f"{listed(sorted(titles), total=len(builds))} wait for each other."
    problem = problem if len(builds) > 1 else f"{oldest.title} waits for itself."
    return Blocker(Verdict.NEEDS_ACTION, problem, f"Abort {oldest.title}: {fly.abort(oldest)}.", oldest.team_name)


def blocked(explanation: Explanation, blocker: Blocker | None, team: str) -> Explanation:
    """Gives an explanation its blocker's verdict and advice, if that verdict is worse than its own."""
    if blocker is None or RANKS[blocker.verdict] >= RANKS[explanation.verdict]:
        return explanation
    problem, advice = blocker.problem, blocker.advice
    if blocker.team not in ("", team):  # Those who may read this team's waits may not be allowed to see that one's.
        problem, advice = "It depends on another team's build, which may be stuck.", "Ask an admin to look at it."
    return replace(explanation, verdict=blocker.verdict, summary=f"{explanation.summary} {problem}", advice=advice)
