"""Makes an operator's changes to rules, silences and webhooks, and records their author."""

from collections.abc import Sequence

from django.db.models import prefetch_related_objects

from dashboard.alerts import outbox
from dashboard.alerts.models import AlertRule, Silence, Webhook
from dashboard.common import live
from dashboard.ledger.transactions import write_transaction

LONGEST_AUTHOR = 200  # This is the length of the column.
# A change to one of these may let a webhook's messages through.
DELIVERY_FIELDS = ("url", "headers", "format", "enabled")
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
        if before and before.format != webhook.format:
            outbox.reformat_backlog(webhook)
        if before and webhook.enabled and any(getattr(before, f) != getattr(webhook, f) for f in DELIVERY_FIELDS):
            outbox.retry_backlog(webhook)


def save_with_new_secret(webhook: Webhook, author: str) -> str:
    """Returns the new secret, which cannot be read again."""
    secret = webhook.new_secret()
    save(webhook, author)
    return secret


def delete(setting: AlertSetting) -> None:
    setting.delete()
    live.publish("alerts")
