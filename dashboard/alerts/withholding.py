"""Keeps back queued messages that should no longer be sent, because of a silence or of a change in a team's grants."""

import time
from collections.abc import Sequence
from datetime import timedelta

from django.db.models import F, Max, Q, QuerySet
from django.utils import timezone

from dashboard.alerts import team_webhooks
from dashboard.alerts.models import Alert, Delivery, Silence
from dashboard.alerts.payloads import FIRING, RESOLVED
from dashboard.alerts.rule_scope import RuleScope
from dashboard.common import live

SILENCED = "Not sent, because its alert was silenced."
NOT_GRANTED = "Not sent, because it tells of work that the webhook's team is not granted."
APPLIED_WITHIN = 10  # The rules are checked against a new silence within this many seconds.
# Keep-alives are no news, and a silence must not make Alertmanager think that the alert has resolved.
NEWS_OF_FIRING = Q(type=FIRING, keep_alive=False, alert__isnull=False)


def withhold(deliveries: QuerySet[Delivery], cause: str) -> None:
    # An attempt that is under way no longer counts, or its failure would queue the message again.
    deliveries.filter(state=Delivery.State.PENDING).update(
        state=Delivery.State.WITHHELD, withheld_because=cause, claimed_until=F("claimed_until") + 0.001
    )
    live.publish("alerts")


def withhold_firing(alert: Alert, webhook_id: int, cause: str) -> bool:
    """Withholds the alert's queued news of firing, and says whether the webhook may have heard of it all the same."""
    messages = Delivery.objects.filter(alert=alert.pk, webhook=webhook_id, type=FIRING)
    unanswered = Q(attempts__gt=0, status=None) | Q(claimed_until__gt=time.time())
    heard = messages.filter(Q(state=Delivery.State.DELIVERED) | Q(keep_alive=True) | unanswered).exists()
    # The log may have expired while the alert went on firing.
    heard = heard or not messages.exists()
    withhold(messages.filter(NEWS_OF_FIRING), cause)
    return heard


def without_those_in_doubt(due: QuerySet[Delivery]) -> QuerySet[Delivery]:
    """Delays older messages for a moment after a silence is saved, until it is known whether it covers them."""
    lately = timezone.now() - timedelta(seconds=APPLIED_WITHIN)
    saved = Silence.objects.filter(expires_at__gt=timezone.now(), saved_at__gt=lately).aggregate(at=Max("saved_at"))
    if saved["at"] is None:
        return due
    return due.exclude(NEWS_OF_FIRING & Q(created_at__lt=saved["at"].timestamp(), due_at__gt=lately.timestamp()))


def sendable(claimed: Sequence[Delivery]) -> list[Delivery]:
    """Returns those of the claimed messages that may be sent now, and withholds the others."""
    viewers = team_webhooks.viewers_of(delivery.webhook for delivery in claimed)
    silences = list(Silence.objects.filter(expires_at__gt=timezone.now()))
    allowed = []
    for delivery in claimed:
        row = Delivery.objects.filter(pk=delivery.pk)
        granted = team_webhooks.may_hear(viewers[delivery.webhook_id], delivery.covers)
        alert = silenced_after_ending(delivery, silences)
        if granted and not alert:
            allowed.append(delivery)
            continue
        row.update(claimed_until=time.time())  # No attempt has begun under this claim.
        if alert and not withhold_firing(alert, delivery.webhook_id, SILENCED):
            withhold(alert.deliveries.filter(webhook=delivery.webhook_id, type=RESOLVED), SILENCED)
        withhold(row, SILENCED if granted else NOT_GRANTED)
    return allowed


def silenced_after_ending(delivery: Delivery, silences: Sequence[Silence]) -> Alert | None:
    """Returns a firing message's alert if it is over for the webhook and silenced. What it last said decides."""
    alert = delivery.alert if silences and delivery.type == FIRING else None
    if alert and alert.resolved_at is None and str(delivery.webhook_id) in alert.told:
        return None  # The evaluation decides, from the work itself.
    if not (alert and alert.rule and alert.source):
        return None
    scope = RuleScope(alert.rule, alert.source, time.time(), (), silences, frozenset())
    if scope.covered(**alert.labels):
        return alert
    if delivery.covers is None:
        named = [] if alert.details.others else [job._asdict() for job in alert.named_jobs]
    else:
        named = work_told_to_team(alert, delivery.webhook_id)
    return alert if named and all(scope.covered(**alert.labels | labels) for labels in named) else None


def work_told_to_team(alert: Alert, webhook_id: int) -> list[dict[str, str]]:
    """Returns the labels of each job in a team's queued messages, or of its namespace if not all jobs are known."""
    queued = alert.deliveries.filter(webhook=webhook_id, type=FIRING, state=Delivery.State.PENDING)
    namespaces = {name for covers in queued.values_list("covers", flat=True) for _, name in covers or () if name}
    labels = {name: [{"namespace": name}] for name in namespaces}
    for part in alert.parts.filter(namespace__in=namespaces):
        examples = [one for one in alert.details.examples if one.namespace == part.namespace] or [part.example]
        if len(examples) >= part.count:
            labels[part.namespace] = [{"namespace": one.namespace, "job": one.job} for one in examples]
    return [each for of_namespace in labels.values() for each in of_namespace]
