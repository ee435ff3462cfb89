"""Selects the waits of one source that one alert rule covers, and works out which of them are silenced."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from django.db.models import Count, Model, Q, QuerySet, Sum

from dashboard.alerts.models import AlertDetails, AlertExample, AlertRule, Silence
from dashboard.alerts.models.rules import TERMS_OF
from dashboard.common.viewer import READER, Viewer, reader_of
from dashboard.ledger import querysets
from dashboard.ledger.models import Source, Tally, WaitRecord
from dashboard.retention.models import FailureRecord
from dashboard.waits import queries
from dashboard.wording import clipped

M = TypeVar("M", bound=Model)
EXAMPLES = 5
LONGEST_TEXT = 1000
FAILURE_ADVICE = "Its page has the task events and the end of the log."
WAIT_COLUMNS = {"namespace": "work__namespace", "job": "work__job", "parent": "work__parent", "node": "node__name"}


@dataclass(frozen=True)
class RuleMatch:
    """Stands for a group of work, such as one reason or one node, for which a rule's condition is true now."""

    key: str
    since: float
    silenced: bool
    describe: Callable[[], AlertDetails]  # This may count a long queue, so it is called only when needed.
    labels: Mapping[str, str] = field(default_factory=dict)
    must_last: float = 0  # The condition must hold for this many seconds from `since`, without a break.
    moved_since: float | None = None  # From this time on, its work may have been in another group of the rule.
    work: QuerySet[WaitRecord] | QuerySet[FailureRecord] | None = None  # These rows are behind it, silenced or not.


class QueueSize(NamedTuple):
    waits: int
    copies: int


def size_of(waits: QuerySet[WaitRecord]) -> QueueSize:
    return QueueSize(**waits.aggregate(waits=Count("*"), copies=Sum("count", default=0)))


def matching(model: type[Model], terms: Mapping[str, str]) -> Q:
    columns = WAIT_COLUMNS if model is WaitRecord else {}

    def has(name: str, value: str) -> Q:
        return Q((columns.get(name, name), value))

    return Q(*(has(n, v) | has("parent", v) if n == "job" else has(n, v) for n, v in terms.items()))


@dataclass(frozen=True)
class RuleScope:
    """Holds what a condition needs in order to test one rule against one source."""

    rule: AlertRule
    source: Source
    now: float
    all_tallies: Sequence[Tally]
    all_silences: Sequence[Silence]
    open_keys: frozenset[str]

    @property
    def tallies(self) -> list[Tally]:
        """Returns the sums of waits that may match the rule. Sums are not split by namespace, job or node."""
        terms = {name: value for name, value in self.rule.terms.items() if name in ("pool", "reason", "verdict")}
        ours = (tally for tally in self.all_tallies if tally.source_id == self.source.pk)
        return [tally for tally in ours if all(getattr(tally, name) == value for name, value in terms.items())]

    @property
    def reader(self) -> Viewer:
        """A rule for one namespace is likely to be sent to that team, so its alerts name no other team's work."""
        return reader_of(self.rule.namespace) if self.rule.namespace else READER

    def waits(self) -> QuerySet[WaitRecord]:
        return querysets.open_waits().filter(matching(WaitRecord, self.rule.terms), source=self.source)

    def silences(self, **labels: str) -> list[dict[str, str]]:
        """Finds the silences that may apply to a group with these labels, and returns each one's other filters."""
        known = self.rule.terms | labels
        known.pop("job", None)  # A dispatched job matches two names.
        return [
            {name: value for name, value in silence.terms.items() if name not in known}
            for silence in self.all_silences
            if silence.rule_id in (None, self.rule.pk)
            and silence.source_id in (None, self.source.pk)
            and all(n in TERMS_OF[self.rule.kind] and known.get(n, v) == v for n, v in silence.terms.items())
        ]

    def covered(self, **labels: str) -> bool:
        """Says whether one silence covers the whole group."""
        return {} in self.silences(**labels)

    def unsilenced(self, rows: QuerySet[M], **labels: str) -> QuerySet[M]:
        """Leaves out the rows that a silence matches. Silencing one job must not hide the others in its group."""
        for terms in self.silences(**labels):
            rows = rows.exclude(matching(rows.model, terms)) if terms else rows.none()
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


def of_waits(scope: RuleScope, title: str, value: float, count: int, waits: Sequence[WaitRecord]) -> AlertDetails:
    """Words an alert from its first wait. `waits` is empty if the last one ended a moment ago."""
    if not waits:
        return AlertDetails(title, "", "", "/", value, count)
    first, *_ = examples = examples_of(scope, waits)
    return AlertDetails(title, first.summary, first.advice, first.path, value, count, examples, waits[0].verdict)
