"""Reads from the delivery log how each webhook is doing."""

from collections.abc import Iterable

from django.db.models import Count, OuterRef, Subquery

from dashboard.alerts.models import Delivery, Webhook
from dashboard.alerts.models.webhooks import DeliveryRecord


def with_records(webhooks: Iterable[Webhook]) -> list[Webhook]:
    """Sets each webhook's `record`, with two queries in all."""
    rows = list(webhooks)
    ids = [webhook.pk for webhook in rows]
    attempted = Delivery.objects.filter(webhook=OuterRef("pk"), attempted_at__isnull=False).order_by("-attempted_at")
    newest = Webhook.objects.filter(pk__in=ids).values_list(Subquery(attempted.values("pk")[:1]))
    latest = {row.webhook_id: row for row in Delivery.objects.filter(pk__in=newest).defer("body", "reply")}
    # Tests are left out, and so is a keep-alive that has only just been queued.
    undelivered = Delivery.objects.filter(
        state__in=[Delivery.State.PENDING, Delivery.State.FAILED], webhook__in=ids, alert__isnull=False
    ).exclude(keep_alive=True, attempts=0)
    counts = {(pk, state): n for pk, state, n in undelivered.values_list("webhook", "state").annotate(Count("pk"))}
    for webhook in rows:
        attempt = latest.get(webhook.pk)
        webhook.record = DeliveryRecord(
            attempted_at=attempt.attempted_at if attempt else None,
            error=attempt.attempt_outcome if attempt and not 200 <= (attempt.status or 0) < 300 else "",
            waiting=counts.get((webhook.pk, Delivery.State.PENDING), 0),
            given_up=counts.get((webhook.pk, Delivery.State.FAILED), 0),
        )
    return rows
