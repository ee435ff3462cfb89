"""Keeps webhook messages in the database until their receivers have accepted them.

An attempt claims its row for a little longer than it can take. If its worker dies the claim runs out, and the same
message is sent again. A message waits for the earlier ones of its alert to the same webhook, and for those that hold
the line. A backlog holds it for one attempt at each message, so a message that is always refused blocks no others.
"""

import random
import time
from collections import Counter
from typing import Any

import msgspec
from django.db.models import Exists, F, Min, OuterRef, Q, QuerySet, Window
from django.db.models.functions import RowNumber

from dashboard.alerts import alertmanager, payloads, team_webhooks, withholding
from dashboard.alerts.models import Alert, AlertDetails, Delivery, Resolution, RuleKind, Webhook
from dashboard.alerts.sending import DEADLINE, AttemptResult
from dashboard.common import live
from dashboard.ledger.transactions import write_transaction

CLAIM = DEADLINE + 5
PAUSES = (3, 20, 60, 300, 900, 1800, 3600, 7200)  # These seconds follow each failed attempt. The last repeats.
JITTER = 0.2
KEEP_TRYING = 3 * 86400
LONGEST_RETRY_AFTER = 86400
AT_ONCE_PER_WEBHOOK = 4
MANY_ATTEMPTS = 100  # With this many attempts open in a process, each webhook gets only one.
GONE = 410


def pending() -> QuerySet[Delivery]:
    return Delivery.objects.filter(state=Delivery.State.PENDING)


def not_withheld(webhook: Webhook) -> QuerySet[Delivery]:
    return Delivery.objects.filter(webhook=webhook).exclude(state=Delivery.State.WITHHELD)


def render(alert: Alert, webhook: Webhook, repeat: bool, earlier: QuerySet[Delivery]) -> tuple[str, list[Any] | None]:
    """Returns the body and the `Delivery.covers` of a message that follows the webhook's `earlier` ones."""
    if webhook.format == Webhook.Format.ALERTMANAGER:
        previous = earlier.filter(alert=alert.pk).order_by("pk").last() if alert.pk else None
        message = alertmanager.message(alert, webhook, previous)
        return message.body, message.covers
    build = payloads.slack if webhook.format == Webhook.Format.SLACK else payloads.standard
    return msgspec.json.encode(build(alert, repeat)).decode(), alert.covers if alert.pk else []


def post(alert: Alert, webhook: Webhook, repeat: bool = False) -> Delivery:
    """Queues a message about the alert.

    Call it in the transaction that changes the alert. An unsaved alert is a test, and is tried only once.
    """
    delivery = store(alert, webhook, *render(alert, webhook, repeat, not_withheld(webhook)))
    if webhook.format == Webhook.Format.ALERTMANAGER and alert.resolved_at is not None:
        # If the trouble comes back, its alert has the same labels, and must not be resolved by these messages.
        pending().filter(alert=alert.pk, webhook=webhook).update(holds_line=True)
    return delivery


def store(alert: Alert, webhook: Webhook, body: str, covers: list[Any] | None, keep_alive: bool = False) -> Delivery:
    live.publish("alerts")
    return Delivery.objects.create(
        webhook=webhook,
        alert_id=alert.pk,
        type=payloads.type_of(alert),
        title=alert.details.title,
        body=body,
        covers=covers,
        keep_alive=keep_alive,
        give_up_at=time.time() + (KEEP_TRYING if alert.pk else 0),
    )


def renew(delivery: Delivery, body: str) -> None:
    """Queues a message again, as a keep-alive with the latest text."""
    now = time.time()
    again = {"state": Delivery.State.PENDING, "due_at": now, "attempts": 0, "give_up_at": now + KEEP_TRYING}
    Delivery.objects.filter(pk=delivery.pk).update(body=body, keep_alive=True, **again)


def post_test(webhook: Webhook) -> Delivery:
    now = time.time()
    alert = Alert(rule_name="Test", source_name="whywait", kind=RuleKind.WAIT_AGE, threshold=0)
    alert.since = alert.fired_at = alert.described_at = now
    alert.details = AlertDetails("A test from whywait", "This webhook works.", "Nothing needs doing.", "/alerts/", 0, 0)
    return post(alert, webhook)


def resend(delivery: Delivery) -> None:
    """Sends the message again under the same id.

    If its alert has resolved, the message that says so is sent again too, so that the receiver hears that last.
    """
    again = Q(pk=delivery.pk)
    if delivery.alert_id:
        again |= Q(alert=delivery.alert_id, webhook=delivery.webhook_id, type=payloads.RESOLVED)
        if delivery.webhook.format == Webhook.Format.ALERTMANAGER:
            # Namespaces may have left in any of the later messages.
            again |= Q(pk__in=not_withheld(delivery.webhook).filter(alert=delivery.alert_id, pk__gt=delivery.pk))
    now = time.time()
    Delivery.objects.filter(again).update(
        state=Delivery.State.PENDING,
        due_at=now,
        attempts=0,
        give_up_at=now + (KEEP_TRYING if delivery.alert_id else 0),
        claimed_until=F("claimed_until") + 0.001,  # An attempt that is under way no longer counts.
    )
    live.publish("alerts")


def reformat_backlog(webhook: Webhook) -> None:
    """Writes the waiting messages again in the webhook's new format, from what their alerts last said."""
    for delivery in pending().filter(webhook=webhook).select_related("alert").order_by("pk"):
        if delivery.alert is None:
            continue
        heard, _ = team_webhooks.heard_by(delivery.alert, webhook)
        if delivery.type == payloads.FIRING:
            heard.resolved_at, heard.resolution = None, ""
        elif heard.resolved_at is None:  # Only a team's part in it has ended, and the cause is no longer known.
            heard.resolved_at, heard.resolution = delivery.created_at, Resolution.RULE_REMOVED
        body, covers = render(heard, webhook, False, not_withheld(webhook).filter(pk__lt=delivery.pk))
        Delivery.objects.filter(pk=delivery.pk).update(body=body, covers=covers)


def retry_backlog(webhook: Webhook) -> None:
    """Has the webhook's waiting messages tried now, one at a time, before any newer one."""
    now, waiting = time.time(), pending().filter(webhook=webhook)
    waiting.filter(alert__isnull=False).update(give_up_at=now + KEEP_TRYING)
    # An attempt that is under way goes to the old address, and no longer counts.
    waiting.update(due_at=now, attempts=0, holds_line=True, claimed_until=F("claimed_until") + 0.001)


def next_in_line(until: float) -> QuerySet[Delivery]:
    """Selects the messages that are due by `until` and have no earlier message to wait for."""
    earlier = pending().filter(alert=OuterRef("alert"), webhook=OuterRef("webhook"), pk__lt=OuterRef("pk"))
    firsts = pending().filter(~Exists(earlier))
    ahead = firsts.filter(holds_line=True).values("webhook")
    heads = ahead.annotate(head=Min("pk")).values("head")
    # Tests and keep-alives have no place in the order of news.
    free = ~Q(webhook__in=ahead) | Q(pk__in=heads) | Q(alert=None) | Q(keep_alive=True, holds_line=False)
    return firsts.filter(free, webhook__enabled=True, due_at__lte=until, claimed_until__lte=until)


def claim(under_way: Counter[int]) -> list[Delivery]:
    """Claims the messages that are due. `under_way` counts this process's open attempts by webhook."""
    most = AT_ONCE_PER_WEBHOOK if under_way.total() < MANY_ATTEMPTS else 1
    due = next_in_line(time.time()).exclude(webhook__in=[pk for pk, count in under_way.items() if count >= most])
    due = withholding.without_those_in_doubt(due)
    due = due.annotate(place=Window(RowNumber(), partition_by="webhook", order_by=["due_at", "pk"]))
    firsts = due.filter(place__lte=most).values_list("pk", "webhook", "place", "claimed_until")
    chosen = [(pk, seen) for pk, webhook, place, seen in firsts if place + under_way[webhook] <= most]
    if not chosen:
        return []
    with write_transaction():
        until = time.time() + CLAIM
        # Rows are updated in the order of their ids, so that two workers cannot deadlock.
        won = [
            pk for pk, seen in sorted(chosen) if pending().filter(pk=pk, claimed_until=seen).update(claimed_until=until)
        ]
        return withholding.sendable(list(Delivery.objects.filter(pk__in=won).select_related("webhook").order_by("pk")))


def pause_after(attempts: int, retry_after: float, longest: float = PAUSES[-1]) -> float:
    pause = min(PAUSES[min(attempts, len(PAUSES)) - 1], longest) * random.uniform(1 - JITTER, 1 + JITTER)
    return max(pause, min(retry_after, LONGEST_RETRY_AFTER))


def record(delivery: Delivery, answer: AttemptResult) -> None:
    """Stores an attempt's result and ends its claim, unless another worker has claimed the message since."""
    now, attempts = time.time(), delivery.attempts + 1
    if answer.accepted:
        state = Delivery.State.DELIVERED
    elif now >= delivery.give_up_at:
        state = Delivery.State.FAILED
    else:
        state = Delivery.State.PENDING
    # Alertmanager has to be up to date soon after an outage, and in order. Only a message that it refuses gives way.
    urgent = delivery.webhook.format == Webhook.Format.ALERTMANAGER
    pause = pause_after(attempts, answer.retry_after, alertmanager.KEEP_ALIVE_EVERY if urgent else PAUSES[-1])
    keeps_place = urgent and state == Delivery.State.PENDING and (answer.status is None or answer.status >= 500)
    with write_transaction():
        if answer.status == GONE:
            # A 410 turns the webhook off, unless it has been given another URL since the attempt began.
            webhook = Webhook.objects.filter(pk=delivery.webhook_id, sealed_url=delivery.webhook.sealed_url)
            webhook.update(enabled=False, gone_at=now)
        Delivery.objects.filter(pk=delivery.pk, claimed_until=delivery.claimed_until).update(
            state=state,
            attempts=attempts,
            attempted_at=now,
            due_at=now + pause,
            claimed_until=now,
            holds_line=F("holds_line") if keeps_place else False,
            status=answer.status,
            reply=answer.reply,
            error=answer.error,
        )
        live.publish("alerts")
