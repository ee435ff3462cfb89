"""Works out what a change of retention rules or of log storage would delete, before it is saved."""

import time
from collections.abc import Collection
from typing import NamedTuple

from django.template.defaultfilters import filesizeformat

from dashboard.ledger.bulk import batches
from dashboard.ledger.models import Source
from dashboard.retention import log_tails
from dashboard.retention.models import FailureRecord, RetentionRule, Tail
from dashboard.retention.rules import RetentionPolicy
from dashboard.wording import counted

MOST_LISTED = 50


class DeletionPreview(NamedTuple):
    failures: int
    log_bytes: int
    newest: list[FailureRecord]

    def __str__(self) -> str:
        logs = f", with {filesizeformat(self.log_bytes)} of logs" if self.log_bytes else ""
        return counted(self.failures, "failure") + logs


def loss(*, saving: Collection[RetentionRule] = (), deleting: Collection[RetentionRule] = ()) -> DeletionPreview:
    """Counts the failures and log bytes that the changed rules would expire at once and the present ones keep."""
    present = list(RetentionRule.objects.all())
    touched = {rule.pk for rule in (*saving, *deleting)}
    return loss_between(present, [*(rule for rule in present if rule.pk not in touched), *saving])


def loss_between(present: Collection[RetentionRule], proposed: Collection[RetentionRule]) -> DeletionPreview:
    now = time.time()
    failures = log_bytes = 0
    newest: list[FailureRecord] = []
    for source in Source.objects.all():
        going = (
            RetentionPolicy(source, proposed).expired(now).exclude(pk__in=RetentionPolicy(source, present).expired(now))
        )
        failures += going.count()
        log_bytes += log_tails.size_of(Tail.objects.filter(failure__in=going))
        newest += going.select_related("source").order_by("-failed_at")[:MOST_LISTED]
    newest.sort(key=lambda failure: -failure.failed_at)
    return DeletionPreview(failures, log_bytes, newest[:MOST_LISTED])


class LogDeletionPreview(NamedTuple):
    logs: int
    log_bytes: int
    newest: list[FailureRecord]


def log_loss(megabytes: int) -> LogDeletionPreview:
    """Counts the logs that the next sweep would delete under this allowance, and not under the present one."""
    expired = [RetentionPolicy(source).expired(time.time()) for source in Source.objects.all()]
    ids = log_tails.surplus(expired, megabytes)[len(log_tails.surplus(expired)) :]
    log_bytes = sum(log_tails.size_of(Tail.objects.filter(pk__in=batch)) for batch in batches(ids))
    owners = Tail.objects.filter(pk__in=ids[-MOST_LISTED:]).values("failure")
    newest = FailureRecord.objects.filter(pk__in=owners).select_related("source").order_by("-failed_at")
    return LogDeletionPreview(len(ids), log_bytes, list(newest))
