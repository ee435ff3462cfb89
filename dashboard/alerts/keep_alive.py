"""Sends firing alerts to Alertmanager again and again, because it forgets them when it restarts or their lease ends.

This is apart from the evaluation of rules, so it goes on while a source is stale. It queues an alert's latest message
again rather than a new one, so that the log grows only when a namespace joins or leaves.
"""

import time

from django.db.models import Max

from dashboard.alerts import alertmanager, outbox, team_webhooks
from dashboard.alerts.models import Alert, Delivery, Webhook
from dashboard.ledger.transactions import write_transaction


def queue_due() -> None:
    for webhook in Webhook.objects.filter(enabled=True, format=Webhook.Format.ALERTMANAGER):
        firing = Alert.objects.filter(resolved_at=None, fired_at__isnull=False).select_related("source")
        told = [alert for alert in firing if str(webhook.pk) in alert.told]
        newest = outbox.not_withheld(webhook).filter(alert__in=told).values("alert").annotate(last=Max("pk"))
        latest = {row.alert_id: row for row in Delivery.objects.filter(pk__in=newest.values("last"))}
        rules = set(webhook.rules.values_list("pk", flat=True))
        for alert in told:
            if next_message(alert, webhook, latest.get(alert.pk), alert.rule_id in rules):
                queue(alert.pk, webhook, alert.rule_id in rules)


def next_message(
    alert: Alert, webhook: Webhook, previous: Delivery | None, attached: bool
) -> tuple[Alert, alertmanager.EntryList] | None:
    """Returns the alert as the webhook hears it, and its message, if one is due."""
    if previous and previous.state == Delivery.State.PENDING:
        return None
    due = previous is None or time.time() >= (previous.attempted_at or 0) + alertmanager.KEEP_ALIVE_EVERY
    if not due and not alertmanager.is_split(alert):
        return None
    heard, _ = team_webhooks.heard_by(alert, webhook)
    message = alertmanager.message(heard, webhook, previous, may_join=attached)
    return (heard, message) if message.entries and (due or message.joined or message.left) else None


def queue(alert_id: int, webhook: Webhook, attached: bool) -> None:
    """Decides again under the alert's lock, so that nothing can follow the message that resolves it."""
    with write_transaction():
        alert = Alert.objects.select_for_update().filter(pk=alert_id, resolved_at=None).first()
        if alert is None or str(webhook.pk) not in alert.told:
            return
        previous = outbox.not_withheld(webhook).filter(alert=alert).order_by("pk").last()
        if (found := next_message(alert, webhook, previous, attached)) is None:
            return
        heard, message = found
        if previous is None or message.joined or message.left:
            outbox.store(heard, webhook, message.body, message.covers, keep_alive=not message.joined)
        else:
            # Its ended entries stay, because they must follow an earlier message that is resent.
            ended = [entry for entry in alertmanager.entries_in(previous.body) if "endsAt" in entry]
            outbox.renew(previous, message._replace(entries=message.entries + ended).body)
