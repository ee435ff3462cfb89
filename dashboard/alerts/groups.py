"""Splits a rule's work by namespace or job. Each group gets its own alert up to a limit, and the rest share one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

from django.db.models import Aggregate, QuerySet, TextField, Value
from django.db.models.functions import Concat

from dashboard.alerts.models import AlertDetails
from dashboard.alerts.rule_scope import RuleMatch, RuleScope, WorkRows, group_column, led_by, matching
from dashboard.ledger.group_tallies import hashed
from dashboard.ledger.models import GroupTally
from dashboard.wording import clipped, counted, listed

MOST_SEPARATE_ALERTS = 20  # This is counted for each rule and source.
REST = "others"  # This is the key of the alert that the rest share.
LONGEST_KEY = 500  # Even in four-byte characters, a key this long fits a PostgreSQL index entry.
MOST_SELECTED = 1000  # A query names at most this many groups.


class Keyed(Protocol):
    @property
    def key(self) -> str: ...


K = TypeVar("K", bound=Keyed)


class WorkGroup(NamedTuple):
    """Stands for one namespace or job for which a rule is true."""

    names: Mapping[str, str]  # This has a value for each of the rule's `group_by`.
    value: float
    since: float
    reason: str = ""

    @property
    def key(self) -> str:
        return self.reason + key_of(self.names)


def key_of(names: Mapping[str, str]) -> str:
    text = f"/{list(names.values())}" if names else ""
    return text if len(text) <= LONGEST_KEY // 4 else f"/{hashed(text)}"


def split(scope: RuleScope, worst_first: Sequence[K]) -> tuple[list[K], list[K]]:
    """Returns those that get an alert each, and the rest. One that already has its own alert keeps it."""
    ordered = sorted(worst_first, key=lambda one: f"{scope.rule.kind}/{one.key}" not in scope.open_keys)
    return ordered[:MOST_SEPARATE_ALERTS], ordered[MOST_SEPARATE_ALERTS:]


def tallies_of(scope: RuleScope) -> QuerySet[GroupTally] | None:
    """Selects the sums of the rule's waits by namespace, or returns None if the rule needs finer ones."""
    rule = scope.rule
    if rule.group_by != ["namespace"] or rule.job or rule.node:
        return None
    return GroupTally.objects.filter(matching(GroupTally, rule.terms), source=scope.source)


def figures(
    scope: RuleScope, rows: QuerySet[Any], figure: Aggregate, *columns: str, above: float | None = None
) -> Iterator[tuple[dict[str, str], Any, tuple[Any, ...]]]:
    """Yields the names, the figure and the further columns of each group of these rows."""
    group_by = scope.rule.group_by
    found = rows.order_by().values_list(*(group_column(rows.model, name) for name in group_by), *columns)
    found = found.annotate(figure=figure)
    for *values, number in found if above is None else found.filter(figure__gt=above):
        yield dict(zip(group_by, values, strict=False)), number, tuple(values[len(group_by) :])


def rows_of(scope: RuleScope, rows: WorkRows, names: Sequence[Mapping[str, str]]) -> WorkRows:
    """Narrows rows to the first of these groups. One condition for each would be too deep for SQLite."""
    first, *others = (group_column(rows.model, name) for name in scope.rule.group_by)
    joined = Concat(first, Value("\n"), *others, output_field=TextField()) if others else first
    named: WorkRows = rows.alias(names=joined)
    return named.filter(names__in=["\n".join(one.values()) for one in names[:MOST_SELECTED]])


def matches_above(
    scope: RuleScope, groups: list[WorkGroup], rows: WorkRows, match_of: Callable[[RuleScope, WorkGroup], RuleMatch]
) -> Iterator[RuleMatch]:
    """Turns the groups whose count is above the threshold into matches. `rows` are those of all the rule's groups."""
    separate, rest = split(scope, sorted(groups, key=lambda group: -group.value))
    yield from (match_of(scope.within(group.names), group) for group in separate)
    if rest:
        yield match_of_rest(scope, rest, rows_of(scope, rows, [group.names for group in rest]))


def match_of_rest(scope: RuleScope, rest: list[WorkGroup], rows: WorkRows) -> RuleMatch:
    unsilenced = scope.unsilenced(rows)
    silenced = bool(scope.silences()) and not unsilenced.exists()
    describe = partial(describe_rest, scope, rest, rows if silenced else unsilenced, silenced)
    return RuleMatch(REST, min(group.since for group in rest), silenced, describe, work=rows)


def describe_rest(scope: RuleScope, rest: list[WorkGroup], rows: WorkRows, silenced: bool) -> AlertDetails | None:
    if not silenced and scope.silences():
        rest = [group for group in rest if not scope.covered(**group.names)] or rest
    noun = scope.rule.group_by[-1]
    names = dict.fromkeys(" in ".join(reversed([*group.names.values()])) for group in rest)
    title = f"{counted(len(names), f'more {noun}')}: {scope.rule.condition}"
    details = led_by(AlertDetails(title, "", "", "/", round(rest[0].value, 1), rows.count()), rows, scope.reader)
    if not details.examples:
        return None
    summary = f"Also affected: {listed([clipped(name, 80) for name in names], 10)}."
    advice = f"A rule has at most {MOST_SEPARATE_ALERTS} separate alerts for a source, and the rest share this one."
    path = "/failures/" if details.verdict is None else "/"
    return AlertDetails(title, summary, advice, path, details.value, details.count, details.examples, details.verdict)
