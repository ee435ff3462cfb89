"""Reads alerts, rules, silences, webhooks and deliveries for a viewer."""

import time
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from django.db.models import Model, QuerySet
from django.shortcuts import get_object_or_404
from django.utils import timezone

from dashboard.alerts import outbox
from dashboard.alerts.evaluation import HEARTBEAT
from dashboard.alerts.models import Alert, AlertRule, Delivery, Silence, Webhook
from dashboard.common.paging import ROWS, Cursor, CursorPage, NumberedPage, numbered_page
from dashboard.common.viewer import Viewer
from dashboard.ledger.models import Source
from dashboard.ledger.querysets import Filters, filtered

M = TypeVar("M", bound=Model)
MOST_RECENT = 10
MOST_COUNTED = 1000


class AlertsOverview(NamedTuple):
    firing: NumberedPage[Alert]
    unsilenced: int
    silenced: int
    undelivered: int  # The count stops at one more than `MOST_COUNTED`.
    resolved: list[Alert]
    silences: list[Silence]
    deliveries: list[Delivery]
    rules: list[AlertRule]
    gone: list[Webhook]  # These were turned off because they answered 410.
    tells_nobody: bool
    not_run_since: float | None  # This is set if no worker has checked the rules lately.


def _across_sources(viewer: Viewer, rows: QuerySet[M]) -> QuerySet[M]:
    """Hides the rows from a viewer that is bound to one source, because they may concern any source."""
    return rows if viewer.source_id is None else rows.none()


def _alerts(viewer: Viewer) -> QuerySet[Alert]:
    return viewer.visible(Alert.objects.filter(fired_at__isnull=False).select_related("source"))


def _rules(viewer: Viewer) -> QuerySet[AlertRule]:
    return _across_sources(viewer, AlertRule.objects.select_related("source").prefetch_related("webhooks"))


def _silences(viewer: Viewer) -> QuerySet[Silence]:
    return _across_sources(viewer, Silence.objects.select_related("rule", "source"))


def _webhooks(viewer: Viewer) -> QuerySet[Webhook]:
    return _across_sources(viewer, Webhook.objects.all())


def _deliveries(viewer: Viewer) -> QuerySet[Delivery]:
    return _across_sources(viewer, Delivery.objects.select_related("webhook"))


def list_alerts(viewer: Viewer, filters: Filters, cursor: Cursor) -> CursorPage[Alert]:
    rows, exact = _alerts(viewer), dict(filters)
    if "state" in exact:
        rows = rows.filter(resolved_at__isnull=exact.pop("state") == "firing")
    return cursor.page(filtered(rows, exact))


def get_alert(viewer: Viewer, pk: int) -> Alert:
    return get_object_or_404(_alerts(viewer), pk=pk)


def list_rules(viewer: Viewer, filters: Filters, cursor: Cursor) -> CursorPage[AlertRule]:
    return cursor.page(filtered(_rules(viewer), filters))


def get_rule(viewer: Viewer, pk: int) -> AlertRule:
    return get_object_or_404(_rules(viewer), pk=pk)


def list_silences(viewer: Viewer, filters: Filters, cursor: Cursor) -> CursorPage[Silence]:
    rows, exact = _silences(viewer), dict(filters)
    if "active" in exact:
        rows = (rows.filter if exact.pop("active") else rows.exclude)(expires_at__gt=timezone.now())
    return cursor.page(filtered(rows, exact))


def get_silence(viewer: Viewer, pk: int) -> Silence:
    return get_object_or_404(_silences(viewer), pk=pk)


def list_webhooks(viewer: Viewer, filters: Filters, cursor: Cursor) -> CursorPage[Webhook]:
    return cursor.page(filtered(_webhooks(viewer), filters))


def get_webhook(viewer: Viewer, pk: int) -> Webhook:
    return get_object_or_404(_webhooks(viewer), pk=pk)


def list_deliveries(viewer: Viewer, filters: Filters, cursor: Cursor) -> CursorPage[Delivery]:
    return cursor.page(filtered(_deliveries(viewer), filters))


def get_delivery(viewer: Viewer, pk: int) -> Delivery:
    return get_object_or_404(_deliveries(viewer), pk=pk)


def alerts_overview(viewer: Viewer, sources: Sequence[Source] | None, page: int) -> AlertsOverview:
    """Returns what is firing, and who is told. If `sources` is None, the alerts of every source are included."""
    fired = _alerts(viewer) if sources is None else _alerts(viewer).filter(source__in=sources)
    firing = fired.filter(resolved_at=None)
    rules = list(_rules(viewer))
    enabled = [rule for rule in rules if rule.enabled]
    last_run = min((rule.touched_at.timestamp() for rule in enabled), default=time.time())
    return AlertsOverview(
        firing=numbered_page(firing.order_by("silenced", "-fired_at", "-pk"), page),
        unsilenced=firing.filter(silenced=False).count(),
        silenced=firing.filter(silenced=True).count(),
        undelivered=_across_sources(viewer, outbox.pending())[: MOST_COUNTED + 1].count(),
        resolved=list(fired.filter(resolved_at__isnull=False).order_by("-resolved_at")[:MOST_RECENT]),
        silences=list(_silences(viewer).filter(expires_at__gt=timezone.now()).order_by("expires_at")[:ROWS]),
        deliveries=list(_deliveries(viewer).defer("body", "reply").order_by("-pk")[:MOST_RECENT]),
        rules=rules,
        gone=list(_webhooks(viewer).filter(gone_at__isnull=False)),
        tells_nobody=not any(webhook.enabled for rule in enabled for webhook in rule.webhooks.all()),
        not_run_since=last_run if time.time() > last_run + 3 * HEARTBEAT else None,
    )
