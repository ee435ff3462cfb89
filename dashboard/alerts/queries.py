"""Reads alerts, rules, silences, webhooks and deliveries for a viewer."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from django.db.models import BooleanField, Exists, ExpressionWrapper, F, Model, OuterRef, Prefetch, Q, QuerySet
from django.http import Http404
from django.shortcuts import get_object_or_404
from django.utils import timezone

from dashboard.alerts import health, outbox, team_parts
from dashboard.alerts.evaluation import HEARTBEAT
from dashboard.alerts.models import Alert, AlertPart, AlertRule, Delivery, RuleKind, Silence, Webhook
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
    webhooks: list[Webhook]
    tells_nobody: bool
    not_run_since: float | None  # This is set if no worker has checked the rules lately.


def _across_sources(viewer: Viewer, rows: QuerySet[M]) -> QuerySet[M]:
    """Hides the rows from a viewer that is bound to one source, because they may concern any source."""
    return rows if viewer.source_id is None else rows.none()


def _across_teams(viewer: Viewer, rows: QuerySet[M]) -> QuerySet[M]:
    """Hides the rows from a team too, because they may concern any team."""
    return rows.none() if viewer.restricted else _across_sources(viewer, rows)


def _parts(viewer: Viewer) -> QuerySet[AlertPart]:
    return viewer.visible(AlertPart.objects.all(), "alert__source")


def _alerts(viewer: Viewer) -> QuerySet[Any]:
    """Selects the alerts in which the viewer has a part. `quiet` says whether all of that part is silenced."""
    rows = viewer.shared(Alert.objects.filter(fired_at__isnull=False).select_related("source"))
    if not viewer.restricted:
        return rows.annotate(quiet=F("silenced"))
    own, about_source = _parts(viewer).filter(alert=OuterRef("pk")), Q(kind=RuleKind.SOURCE_STALE)
    quiet = Q(silenced=True) | ~about_source & ~Exists(own.filter(silenced=False))
    return rows.filter(about_source | Exists(own)).annotate(quiet=ExpressionWrapper(quiet, BooleanField()))


def _as_seen_by(viewer: Viewer, stored: Iterable[Any]) -> list[Alert]:
    """Takes alerts from `_alerts`, and words each for a team from that team's part in it."""
    alerts = list(stored)
    if not viewer.restricted:
        return alerts
    parts = defaultdict(list)
    for part in _parts(viewer).filter(alert__in=alerts).order_by("silenced", "since"):
        parts[part.alert_id].append(part)
    alerts = [alert for alert in alerts if parts[alert.pk] or alert.kind == RuleKind.SOURCE_STALE]
    for alert in alerts:
        team_parts.reword(alert, parts[alert.pk])
        alert.silenced = alert.quiet
    return alerts


def _rules(viewer: Viewer) -> QuerySet[AlertRule]:
    rows = AlertRule.objects.select_related("source").prefetch_related(Prefetch("webhooks", _webhooks(viewer)))
    return _across_sources(viewer, viewer.applicable(rows))


def _silences(viewer: Viewer) -> QuerySet[Silence]:
    """A team has the silences that name its namespaces, and may change all of those."""
    rows = _across_sources(viewer, Silence.objects.select_related("rule", "source"))
    return viewer.visible(rows.exclude(namespace="")) if viewer.restricted else rows


def _webhooks(viewer: Viewer) -> QuerySet[Webhook]:
    return _across_teams(viewer, Webhook.objects.all())


def _deliveries(viewer: Viewer) -> QuerySet[Delivery]:
    return _across_teams(viewer, Delivery.objects.select_related("webhook"))


def list_alerts(viewer: Viewer, filters: Filters, cursor: Cursor) -> CursorPage[Alert]:
    rows, exact = _alerts(viewer), dict(filters)
    if "state" in exact:
        rows = rows.filter(resolved_at__isnull=exact.pop("state") == "firing")
    page = cursor.page(filtered(rows, exact, silenced="quiet"))
    return page._replace(rows=_as_seen_by(viewer, page.rows))


def get_alert(viewer: Viewer, pk: int) -> Alert:
    if found := _as_seen_by(viewer, _alerts(viewer).filter(pk=pk)):
        return found[0]
    raise Http404("No Alert matches the given query.")


def namespaces_in(viewer: Viewer, alert: Alert) -> list[str] | None:
    """Returns the viewer's namespaces that have a part in the alert, or None if it sees the alert whole."""
    return list(_parts(viewer).filter(alert=alert).values_list("namespace", flat=True)) if viewer.restricted else None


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
    page = cursor.page(filtered(_webhooks(viewer), filters))
    return page._replace(rows=health.with_records(page.rows))


def get_webhook(viewer: Viewer, pk: int) -> Webhook:
    return health.with_records([get_object_or_404(_webhooks(viewer), pk=pk)])[0]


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
    shown = numbered_page(firing.order_by("quiet", "-fired_at", "-pk"), page)
    return AlertsOverview(
        firing=shown._replace(rows=_as_seen_by(viewer, shown.rows)),
        unsilenced=firing.filter(quiet=False).count(),
        silenced=firing.filter(quiet=True).count(),
        undelivered=_across_teams(viewer, outbox.pending())[: MOST_COUNTED + 1].count(),
        resolved=_as_seen_by(viewer, fired.filter(resolved_at__isnull=False).order_by("-resolved_at")[:MOST_RECENT]),
        silences=list(_silences(viewer).filter(expires_at__gt=timezone.now()).order_by("expires_at")[:ROWS]),
        deliveries=list(_deliveries(viewer).defer("body", "reply").order_by("-pk")[:MOST_RECENT]),
        rules=rules,
        webhooks=health.with_records(_webhooks(viewer)),
        tells_nobody=not viewer.restricted
        and not any(webhook.enabled for rule in enabled for webhook in rule.webhooks.all()),
        not_run_since=last_run if time.time() > last_run + 3 * HEARTBEAT else None,
    )
