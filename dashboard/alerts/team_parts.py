"""Splits an alert by namespace, and words it again from the parts that a team may see.

One alert may cover the work of many teams, and its stored title, figures and examples mix them all.
"""

from collections.abc import Sequence
from typing import Any

from django.db.models import Count, Max, Min, QuerySet, Sum

from dashboard.alerts.models import Alert, AlertDetails, AlertPart, RuleKind
from dashboard.alerts.rule_scope import EXAMPLES, RuleMatch, RuleScope, example_of_failure, example_of_wait
from dashboard.common.viewer import reader_of
from dashboard.explain.reasons import USUAL
from dashboard.facts import Reason
from dashboard.ledger import bulk, querysets
from dashboard.retention.models import FailureRecord
from dashboard.waits.queries import load_for
from dashboard.wording import counted

TIMED_KINDS = (RuleKind.WAIT_AGE, RuleKind.NODE_LIMITED)  # Their value and start come from the oldest wait.
MOST_PARTS = 1000  # An alert on more namespaces than this is shown to those with the most in it.


def parts_of(scope: RuleScope, match: RuleMatch) -> list[AlertPart]:
    if match.work is None:
        return []
    rows: QuerySet[Any] = match.work
    failures = rows.model is FailureRecord
    sums = rows.values_list("namespace").annotate(
        rows=Count("*"),
        copies=Count("*") if failures else Sum("count"),
        first=Min("failed_at" if failures else "waiting_since"),
        example=Max("pk") if failures else Min("pk"),
    )
    groups = {pk: figures for *figures, pk in sums.order_by("-rows")[:MOST_PARTS]}
    if failures:
        examples = {row.pk: (example_of_failure(row), "") for row in FailureRecord.objects.filter(pk__in=groups)}
    else:
        waits = load_for(lambda wait: reader_of(wait.work.namespace), querysets.waits().filter(pk__in=groups))
        examples = {wait.pk: (example_of_wait(wait), wait.verdict) for wait in waits}
    unsilenced = {namespace for namespace, *_ in groups.values()}
    if scope.silences(**match.labels):
        unsilenced = set(scope.unsilenced(rows, **match.labels).values_list("namespace", flat=True).distinct())
    return [
        AlertPart(
            namespace=namespace,
            count=count,
            copies=copies,
            since=since,
            silenced=namespace not in unsilenced,
            verdict=examples[pk][1],
            example_json=bulk.encoded(examples[pk][0]),
        )
        for pk, (namespace, count, copies, since) in groups.items()
        if pk in examples
    ]


def store(alert: Alert, parts: Sequence[AlertPart]) -> None:
    AlertPart.objects.filter(alert=alert).delete()
    for part in parts:
        part.alert = alert
    bulk.insert(AlertPart, parts)


def reword(alert: Alert, parts: Sequence[AlertPart]) -> None:
    """Changes an alert in memory so that it tells only of these parts. One on a single namespace already does."""
    if not alert.namespace:
        alert.details = details_from(alert, parts)
    if parts and alert.kind in TIMED_KINDS and not alert.namespace:
        alert.since = min(part.since for part in parts)


def details_from(alert: Alert, parts: Sequence[AlertPart], whose: str = " of your teams' work") -> AlertDetails:
    """Words an alert from these parts alone. Only an alert on a stale source is seen without any."""
    stored = alert.details
    if not parts:
        summary = "whywait has no current data from it."
        return AlertDetails(stored.title, summary, stored.advice, stored.path, stored.value, 0)
    count, copies = sum(part.count for part in parts), sum(part.copies for part in parts)
    first, *_ = examples = tuple(part.example for part in parts[:EXAMPLES])
    where = f" on node {alert.node}" if alert.node else f" in pool {alert.pool}" if alert.pool else ""
    if alert.kind == RuleKind.FAILURES:
        title = f"{counted(count, 'failure')}{whose}"
    else:
        label = f"{USUAL[Reason(alert.reason)].label}: " if alert.reason else ""
        title = f"{label}{counted(copies, 'copy', 'copies')}{whose} waiting{where}"
    timed = alert.kind in TIMED_KINDS
    value = round(alert.described_at - min(part.since for part in parts), 1) if timed else copies
    verdict = parts[0].verdict or None
    return AlertDetails(title, first.summary, first.advice, first.path, value, count, examples, verdict)
