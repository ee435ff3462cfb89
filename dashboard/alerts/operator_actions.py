"""Makes an operator's changes to rules, silences and webhooks, and records their author."""

from collections.abc import Sequence
from datetime import timedelta

from django.db.models import prefetch_related_objects
from django.utils import timezone

from dashboard.alerts import outbox
from dashboard.alerts.models import Alert, AlertPart, AlertRule, Silence, Webhook
from dashboard.common import live
from dashboard.ledger.transactions import write_transaction

LONGEST_AUTHOR, LONGEST_FILTER = 200, 500  # These are the lengths of the columns.
MENDING = ("url", "headers", "format", "enabled")  # A change to one of these may let a webhook's messages through.
AlertSetting = AlertRule | Silence | Webhook


def save(setting: AlertSetting, author: str) -> None:
    setting.changed_by = author[:LONGEST_AUTHOR]
    setting.save()
    live.publish("alerts")


def save_rule(rule: AlertRule, webhooks: Sequence[Webhook] | None, author: str) -> None:
    """Saves a rule and leaves it with its webhooks loaded. If `webhooks` is None, it keeps those that it has."""
    save(rule, author)
    if webhooks is not None:
        rule.webhooks.set(webhooks)
        live.publish("alerts")
    prefetch_related_objects([rule], "webhooks")


def save_webhook(webhook: Webhook, author: str) -> None:
    """Saves a webhook. If it was turned on or may have been mended, its backlog is tried at once."""
    with write_transaction():
        before = Webhook.objects.filter(pk=webhook.pk).first()
        save(webhook, author)
        if before and webhook.enabled and any(getattr(before, name) != getattr(webhook, name) for name in MENDING):
            outbox.retry_backlog(webhook)


def save_with_new_secret(webhook: Webhook, author: str) -> str:
    """Returns the new secret, which cannot be read again."""
    secret = webhook.new_secret()
    save(webhook, author)
    return secret


def delete(setting: AlertSetting) -> None:
    setting.delete()
    live.publish("alerts")


def silence_alert(alert: Alert, seconds: int, author: str, namespaces: Sequence[str] | None = None) -> None:
    """Silences the whole alert or, if namespaces are given, only their parts in it."""
    # Without its rule or source the silence would match far more, and the alert is about to resolve anyway.
    if not (alert.rule_id and alert.source_id):
        return
    labels = {name: value for name, value in alert.labels.items() if len(value) <= LONGEST_FILTER}
    terms = {"rule_id": alert.rule_id, "source_id": alert.source_id, **labels}
    expires_at = timezone.now() + timedelta(seconds=seconds)
    with write_transaction():
        for namespace in [""] if namespaces is None else [n for n in namespaces if 0 < len(n) <= LONGEST_FILTER]:
            save(Silence(namespace=namespace, expires_at=expires_at, **terms), author)
            AlertPart.objects.filter(alert=alert.pk, namespace=namespace).update(silenced=True)


def end_silence(pk: int, author: str) -> None:
    now = timezone.now()
    Silence.objects.filter(pk=pk, expires_at__gt=now).update(expires_at=now, changed_by=author[:LONGEST_AUTHOR])
    live.publish("alerts")
