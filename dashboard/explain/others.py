"""Names other work in a summary when it is read, so that a stored sentence never reveals another team's work."""

from collections.abc import Callable, Sequence

from dashboard.explain.reasons import USUAL
from dashboard.explain.units import RESOURCES, in_units
from dashboard.facts import OTHER_WORK, OtherWork, WorkKey
from dashboard.wording import listed

ANOTHER_TEAM = "another team's work"


def name_others(summary: str, others: Sequence[OtherWork], own: WorkKey, sees: Callable[[str], bool]) -> str:
    """Replaces the summary's last `OTHER_WORK`. `sees` says whether the reader may see work of a namespace."""
    before, found, after = summary.rpartition(OTHER_WORK)
    if not (others and found):
        return summary
    named = [other for other in others if other.job and sees(other.namespace)]
    hidden = [other for other in others if other.job and not sees(other.namespace)]
    unnamed = [other for other in others if not other.job]
    phrases = [describe_other(other, own) for other in named]
    phrases += [
        with_notes(name, sizes(group)) for name, group in ((ANOTHER_TEAM, hidden), ("others", unnamed)) if group
    ]
    return before + listed(phrases, len(phrases)) + after


def describe_other(other: OtherWork, own: WorkKey) -> str:
    if other.namespace != own.namespace:
        name = f"{other.job} in {other.namespace}"
    else:
        name = f"{other.job} itself" if other.job == own.job else other.job
    copies = " ".join(filter(None, (f"{other.copies:,}", other.kind, "copies"))) if other.copies > 1 else other.kind
    stuck = [f"stuck: {USUAL[other.stuck].headline.lower()}"] if other.stuck else []
    overdue = ["running for unusually long"] if other.overdue else []
    return with_notes(name, [copies, *sizes([other]), *(stuck or overdue)])


def sizes(others: Sequence[OtherWork]) -> list[str]:
    totals = {name: sum(getattr(other.room, name) for other in others) for name in RESOURCES}
    return [in_units(name, total) for name, total in totals.items() if total]


def with_notes(name: str, notes: Sequence[str]) -> str:
    return f"{name} ({', '.join(filter(None, notes))})" if any(notes) else name
