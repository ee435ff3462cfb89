"""Works out what a change of retention rules would delete, before it is saved."""

import time
from collections.abc import Collection
from typing import NamedTuple

from django.template.defaultfilters import filesizeformat

from dashboard.ledger.models import Source
from dashboard.retention import log_tails
from dashboard.retention.models import RetentionRule, Tail
from dashboard.retention.rules import RetentionPolicy
from dashboard.wording import counted


class DeletionPreview(NamedTuple):
    failures: int
    log_bytes: int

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
    for source in Source.objects.all():
        going = (
            RetentionPolicy(source, proposed).expired(now).exclude(pk__in=RetentionPolicy(source, present).expired(now))
        )
        failures += going.count()
        log_bytes += log_tails.size_of(Tail.objects.filter(failure__in=going))
    return DeletionPreview(failures, log_bytes)
