"""The Alerts page, and its buttons."""

import time
from datetime import timedelta

from django.http import HttpRequest, HttpResponse, HttpResponseBadRequest
from django.shortcuts import get_object_or_404, redirect
from django.urls import path
from django.utils import timezone

from dashboard.alerts import outbox
from dashboard.alerts.evaluation import HEARTBEAT
from dashboard.alerts.models import Alert, AlertRule, Delivery, Silence, Webhook
from dashboard.common import live
from dashboard.web.accounts import operator_action
from dashboard.web.pages import ROWS, Context, PageRequest, live_page, paged

SPANS = {"1 h": 3600, "1 d": 86400, "7 d": 7 * 86400}
RECENT = 10
MOST_COUNTED = 1000


@live_page("alerts", "alerts")
def alerts(visit: PageRequest) -> Context:
    fired = Alert.objects.filter(fired_at__isnull=False).select_related("source")
    if visit.text("source"):
        fired = fired.filter(source__in=visit.chosen_sources)
    firing = fired.filter(resolved_at=None)
    rules = list(AlertRule.objects.select_related("source").prefetch_related("webhooks"))
    running = [rule for rule in rules if rule.enabled]
    last_run = min((rule.touched_at.timestamp() for rule in running), default=time.time())
    undelivered = outbox.pending()[: MOST_COUNTED + 1].count()
    silences = Silence.objects.filter(expires_at__gt=timezone.now()).select_related("rule", "source")
    return {
        "firing": paged(firing.order_by("silenced", "-fired_at", "-pk"), visit),
        "loud": firing.filter(silenced=False).count(),
        "silenced": firing.filter(silenced=True).count(),
        "undelivered": f"{MOST_COUNTED:,}+" if undelivered > MOST_COUNTED else undelivered,
        "resolved": fired.filter(resolved_at__isnull=False).order_by("-resolved_at")[:RECENT],
        "silences": silences.order_by("expires_at")[:ROWS],
        "deliveries": Delivery.objects.select_related("webhook").defer("body", "reply").order_by("-pk")[:RECENT],
        "rules": rules,
        "gone": Webhook.objects.filter(gone_at__isnull=False),
        "tells_nobody": not any(webhook.enabled for rule in running for webhook in rule.webhooks.all()),
        "not_run_since": last_run if time.time() > last_run + 3 * HEARTBEAT else None,
        "unsure": [source for source in visit.chosen_sources if source.stale],
        "spans": SPANS,
    }


@operator_action
def silence(request: HttpRequest, pk: int) -> HttpResponse:
    alert = get_object_or_404(Alert, pk=pk)
    if (seconds := SPANS.get(request.POST.get("for", ""))) is None:
        return HttpResponseBadRequest(f"`for` must be one of {', '.join(SPANS)}.")
    # Without its rule or source the silence would match far more, and the alert is about to resolve anyway.
    if alert.rule_id and alert.source_id:
        Silence.objects.create(
            rule_id=alert.rule_id,
            source_id=alert.source_id,
            expires_at=timezone.now() + timedelta(seconds=seconds),
            changed_by=request.user.get_username(),
            **{name: value for name, value in alert.labels.items() if len(value) <= 500},
        )
        live.publish("alerts")
    return redirect("alerts")


@operator_action
def end_silence(request: HttpRequest, pk: int) -> HttpResponse:
    now = timezone.now()
    Silence.objects.filter(pk=pk, expires_at__gt=now).update(expires_at=now, changed_by=request.user.get_username())
    live.publish("alerts")
    return redirect("alerts")


urlpatterns = [
    path("alerts/", alerts, name="alerts"),
    path("alerts/<id:pk>/silence/", silence, name="silence-alert"),
    path("alerts/silences/<id:pk>/end/", end_silence, name="end-silence"),
]
