"""Selects the waits of one source that one alert rule covers, and works out which of them are silenced."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import msgspec
from django.db.models import Count, Expression, F, Model, Q, QuerySet, Sum, TextField, Value
from django.db.models.functions import Coalesce, NullIf

from dashboard.alerts.models import AlertDetails, AlertExample, AlertRule, Silence
from dashboard.alerts.models.rules import TERMS_OF
from dashboard.common import patterns
from dashboard.common.viewer import READER, Viewer, reader_of
from dashboard.facts import Verdict
from dashboard.ledger import querysets
from dashboard.ledger.models import Source, Tally, WaitRecord
from dashboard.ledger.timeline import RANKS
from dashboard.retention.models import FailureRecord
from dashboard.waits import queries
from dashboard.wording import clipped

M = TypeVar("M", bound=Model)
WorkRows = QuerySet[Any]  # These are waits or failures.
EXAMPLES = 5
URGENT_FIRST = ("rank", "waiting_since")  # A rank is a verdict as a number, and the most urgent is the lowest.
LONGEST_TEXT = 1000
FAILURE_ADVICE = "Its page has the task events and the end of the log."
WAIT_COLUMNS = {"job": "work__job", "parent": "work__parent", "node": "node__name"}


@dataclass(frozen=True)
class RuleMatch:
    """Stands for a group of work, such as one reason or one node, for which a rule's condition is true now."""

    key: str
    since: float
    silenced: bool
    # This may count a long queue, so it is called only when needed. It returns None if the work has gone meanwhile.
    describe: Callable[[], AlertDetails | None]
    labels: Mapping[str, str] = field(default_factory=dict)
    must_last: float = 0  # The condition must hold for this many seconds from `since`, without a break.
    moved_since: float | None = None  # From this time on, its work may have been in another group of the rule.
    work: WorkRows | None = None  # These rows are behind it, silenced or not.


class QueueSize(NamedTuple):
    waits: int
    copies: int


def size_of(waits: QuerySet[WaitRecord]) -> QueueSize:
    return QueueSize(**waits.aggregate(waits=Count("*"), copies=Sum("count", default=0)))


class SilenceTerms(NamedTuple):
    terms: dict[str, str]
    exact: bool


def column_of(model: type[Model], name: str) -> str:
    return WAIT_COLUMNS.get(name, name) if model is WaitRecord else name


def work_column(model: type[Model]) -> str:
    """Returns the column of a number that all the waits, or all the failures, of one work share."""
    return "work" if model is WaitRecord else "work_digest"


def group_column(model: type[Model], name: str) -> Expression | F:
    """Returns what a rule groups by. A job's dispatches and launches count with it."""
    if name != "job":
        return F(name)
    parent = NullIf(column_of(model, "parent"), Value(""), output_field=TextField())
    return Coalesce(parent, column_of(model, "job"), output_field=TextField())


def matching(model: type[Model], terms: Mapping[str, str], exact: bool = False) -> Q:
    def has(name: str, value: str) -> Q:
        if name == "verdict" and model is WaitRecord:
            return Q(rank=RANKS[Verdict(value)])  # The indexes have the rank instead.
        return Q((column_of(model, name), value)) if exact else patterns.matching(column_of(model, name), value)

    return Q(*(has(n, v) | has("parent", v) if n == "job" else has(n, v) for n, v in terms.items()))


def in_group(model: type[Model], names: Mapping[str, str]) -> Q:
    selected = Q(*((name, value) for name, value in names.items() if name != "job"))
    if "job" in names:
        job, parent = column_of(model, "job"), column_of(model, "parent")
        selected &= Q((job, names["job"]), (parent, "")) | Q((parent, names["job"]), (f"{parent}__gt", ""))
    return selected


@dataclass(frozen=True)
class RuleScope:
    """Holds what a condition needs in order to test one rule against one source."""

    rule: AlertRule
    source: Source
    now: float
    all_tallies: Sequence[Tally]
    all_silences: Sequence[Silence]
    open_keys: frozenset[str]
    group: Mapping[str, str] = field(default_factory=dict)  # This narrows the scope to one namespace or job.

    def within(self, group: Mapping[str, str]) -> "RuleScope":
        return replace(self, group=group, all_tallies=self.tallies)

    @cached_property
    def tallies(self) -> list[Tally]:
        """Returns the sums of waits that may match the rule. Sums are not split by namespace, job or node."""
        if self.group:
            return list(self.all_tallies)  # `within` has narrowed them.
        terms = {name: value for name, value in self.rule.terms.items() if name in ("pool", "reason", "verdict")}
        ours = (tally for tally in self.all_tallies if tally.source_id == self.source.pk)
        return [tally for tally in ours if all(patterns.matches(v, getattr(tally, n)) for n, v in terms.items())]

    @property
    def reader(self) -> Viewer:
        """An alert on one namespace is likely to be sent to that team, so it names no other team's work."""
        namespace = self.group.get("namespace") or self.rule.namespace
        return reader_of(namespace) if namespace else READER

    def waits(self) -> QuerySet[WaitRecord]:
        return self.narrowed(querysets.open_waits())

    def narrowed(self, rows: QuerySet[M]) -> QuerySet[M]:
        return rows.filter(matching(rows.model, self.rule.terms), in_group(rows.model, self.group), source=self.source)

    @cached_property
    def own_silences(self) -> list[SilenceTerms]:
        ours = (s for s in self.all_silences if s.rule_id in (None, self.rule.pk))
        found = (SilenceTerms(s.terms, s.exact) for s in ours if s.source_id in (None, self.source.pk))
        return [silence for silence in found if silence.terms.keys() <= set(TERMS_OF[self.rule.kind])]

    def silences(self, **labels: str) -> list[SilenceTerms]:
        """Finds the silences that may apply to a group with these labels, each with the filters that remain open."""
        if not self.own_silences:
            return []
        names = {name: value for name, value in self.rule.terms.items() if "*" not in value} | {**self.group, **labels}
        known, found = self.rule.terms | names, []
        for terms, exact in self.own_silences:
            remaining = {}
            for name, value in terms.items():
                # A pattern that matches the text of the rule's pattern matches every name that the rule does.
                if not (names.get(name) == value if exact else name in known and patterns.matches(value, known[name])):
                    remaining[name] = value
            # A dispatched job has two names, so a silence for another job may still match some of the work.
            if not (remaining.keys() & names.keys()) - {"job"}:
                found.append(SilenceTerms(remaining, exact))
        return found

    def covered(self, **labels: str) -> bool:
        """Says whether one silence covers the whole group."""
        return any(not silence.terms for silence in self.silences(**labels))

    def unsilenced(self, rows: QuerySet[M], **labels: str) -> QuerySet[M]:
        """Leaves out the rows that a silence matches. Silencing one job must not hide the others in its group."""
        for terms, exact in self.silences(**labels):
            rows = rows.exclude(matching(rows.model, terms, exact)) if terms else rows.none()
        return rows


def examples_of(scope: RuleScope, waits: Sequence[WaitRecord]) -> tuple[AlertExample, ...]:
    return tuple(map(example_of_wait, queries.load(scope.reader, waits)))


def example_of_wait(wait: WaitRecord) -> AlertExample:
    return AlertExample(
        *wait.work.key,
        node=wait.node.name if wait.node else None,
        summary=clipped(wait.summary, LONGEST_TEXT),
        advice=clipped(wait.advice, LONGEST_TEXT),
        since=wait.waiting_since,
        path=wait.work.get_absolute_url(),
        count=wait.count,
    )


def example_of_failure(row: FailureRecord) -> AlertExample:
    summary = clipped(row.cause.rstrip(".") + ".", LONGEST_TEXT)
    names = row.namespace, row.job, row.name, row.node or None
    return AlertExample(*names, summary, FAILURE_ADVICE, row.failed_at, row.get_absolute_url())


def of_waits(
    scope: RuleScope, title: str, value: float, count: int, waits: Sequence[WaitRecord]
) -> AlertDetails | None:
    """Words an alert from its first wait, or returns None if the last one ended a moment ago."""
    if not (waits and count):
        return None
    first, *_ = examples = examples_of(scope, waits)
    return AlertDetails(title, first.summary, first.advice, first.path, value, count, examples, waits[0].verdict)


def led_by(details: AlertDetails, rows: WorkRows, reader: Viewer | None) -> AlertDetails:
    """Takes the examples and text from the rows, if there are any. With no reader, each names only its namespace."""
    if rows.model is FailureRecord:
        examples, verdict = tuple(map(example_of_failure, rows.order_by("-failed_at")[:EXAMPLES])), None
    else:
        first = rows.order_by(*URGENT_FIRST)[:EXAMPLES]
        waits = queries.load_for(lambda wait: reader or reader_of(wait.namespace), first)
        examples, verdict = tuple(map(example_of_wait, waits)), waits[0].verdict if waits else None
    if not examples:
        return details
    text = {"summary": examples[0].summary, "advice": examples[0].advice, "path": examples[0].path}
    return msgspec.structs.replace(details, examples=examples, verdict=verdict, **text)
