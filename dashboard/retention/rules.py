"""Decides how long each failure is kept. The most specific rule wins, and then the longest."""

from collections.abc import Iterable
from typing import NamedTuple

from django.db.models import BigIntegerField, Case, Q, QuerySet, Value, When

from dashboard.common import live
from dashboard.ledger.models import Source, WorkRecord
from dashboard.ledger.querysets import of_job, unindexed
from dashboard.retention.models import DAY, FailureRecord, RetentionRule

DEFAULT_KEEP = 14 * DAY
MOST_RULES = 500
TOO_MANY_RULES = f"There may be at most {MOST_RULES} retention rules. Delete one first."


class Clause(NamedTuple):
    """Failures whose fields have these values are kept for `keep` seconds."""

    fields: dict[str, str]
    keep: int


class RetentionPolicy:
    """Holds the rules that apply to one source, in the order in which they are tried."""

    def __init__(self, source: Source, rules: Iterable[RetentionRule] | None = None) -> None:
        self.source = source
        ranked = []
        for rule in RetentionRule.objects.all() if rules is None else rules:
            if rule.source_id not in (None, source.pk):
                continue
            fields = {"namespace": rule.namespace} if rule.namespace else {}
            rank = bool(rule.namespace), rule.source_id is not None, rule.keep_failed_for
            if rule.job:
                ranked.append(((2, *rank), Clause(fields | {"job": rule.job}, rule.keep_failed_for)))
                ranked.append(((1, *rank), Clause(fields | {"parent": rule.job}, rule.keep_failed_for)))
            else:
                ranked.append(((0, *rank), Clause(fields, rule.keep_failed_for)))
        clauses = [clause for _, clause in sorted(ranked, key=lambda pair: pair[0], reverse=True)]
        self.clauses = [clause for clause in clauses if clause.fields]
        self.default_keep = next((clause.keep for clause in clauses if not clause.fields), DEFAULT_KEEP)

    def expiry_of(self, failure: FailureRecord) -> float:
        for fields, keep in self.clauses:
            if all(getattr(failure, name) == value for name, value in fields.items()):
                return failure.failed_at + keep
        return failure.failed_at + self.default_keep

    def expired(self, now: float) -> QuerySet[FailureRecord]:
        """Selects the source's unpinned failures that have expired. An imported source goes by its own clock."""
        now = now if self.source.frozen_at is None else self.source.frozen_at
        whens = [When(Q(**fields), then=Value(keep)) for fields, keep in self.clauses]
        keep = Case(*whens, default=Value(self.default_keep), output_field=BigIntegerField())
        shortest = min([self.default_keep, *(clause.keep for clause in self.clauses)])
        candidates = FailureRecord.objects.filter(source=self.source, pinned=False, failed_at__lte=now - shortest)
        return candidates.filter(failed_at__lte=Value(now) - keep)


def with_same_scope(rule: RetentionRule) -> QuerySet[RetentionRule]:
    return RetentionRule.objects.filter(source=rule.source, namespace=rule.namespace, job=rule.job).exclude(pk=rule.pk)


def overriding(rule: RetentionRule) -> RetentionRule | None:
    """Returns the rule that leaves this one without effect, because it has the same scope and is no shorter."""
    others = with_same_scope(rule).filter(keep_failed_for__gte=rule.keep_failed_for)
    if rule.pk:
        others = others.exclude(keep_failed_for=rule.keep_failed_for, pk__gt=rule.pk)
    return others.order_by("-keep_failed_for", "pk").first()


def matches_nothing(rule: RetentionRule) -> bool:
    """Says whether the rule names a job or namespace that no known work or failure has, as after a typing error."""
    named = (of_job(rule.job) if rule.job else Q()) & (Q(namespace=rule.namespace) if rule.namespace else Q())
    if not named:
        return False
    named &= Q(origin=rule.source_id) if rule.source_id else Q()
    known = FailureRecord.objects, WorkRecord.objects
    return not any(rows.alias(origin=unindexed("source")).filter(named).exists() for rows in known)


def is_full() -> bool:
    return RetentionRule.objects.count() >= MOST_RULES


def save_rule(rule: RetentionRule, author: str) -> None:
    rule.changed_by = author
    rule.save()
    live.publish("failures")


def delete_rule(rule: RetentionRule) -> None:
    rule.delete()
    live.publish("failures")
