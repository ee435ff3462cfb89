from datetime import timedelta
from typing import Any, TypeVar

from django import forms
from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import URLPattern, reverse
from django.utils import timezone
from django.utils.html import format_html

from dashboard.alerts import addresses, outbox
from dashboard.alerts.models import AlertRule, Delivery, Silence, Webhook
from dashboard.alerts.models.rules import TERMS
from dashboard.common import live
from dashboard.common.admin_buttons import button_route, change_permission
from dashboard.common.read_only_admin import ReadOnlyAdmin
from dashboard.ledger.editing import editing
from dashboard.wording import clipped, clock_time, counted

M = TypeVar("M", AlertRule, Silence, Webhook)
FILTERS: Any = ("Filters", {"fields": ["source", *TERMS], "description": "Exact names. An empty one matches any."})


class AuthoredAdmin(admin.ModelAdmin[M]):
    """Records who last saved each object."""

    readonly_fields = ["changed_by"]

    def save_model(self, request: HttpRequest, obj: M, form: Any, change: bool) -> None:
        obj.changed_by = request.user.get_username()
        obj.save()
        live.publish("alerts")


class WebhookForm(forms.ModelForm[Webhook]):
    url = forms.CharField(
        label="URL",
        max_length=addresses.LONGEST_URL,
        validators=[addresses.valid_url],
        widget=forms.URLInput({"class": "vLargeTextField", "autocomplete": "off"}),
        help_text="A private address must be covered by WHYWAIT_WEBHOOK_ALLOW. Viewers see only its host.",
    )
    rules = forms.ModelMultipleChoiceField(
        AlertRule.objects.all(),
        required=False,
        widget=forms.CheckboxSelectMultiple,
        help_text="The alerts of these rules are sent to it.",
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial["url"] = self.instance.url
        self.initial["rules"] = list(self.instance.rules.all()) if self.instance.pk else []


@admin.register(Webhook)
class WebhookAdmin(AuthoredAdmin[Webhook]):
    form = WebhookForm
    fields = ["name", "url", "format", "enabled", "rules", "changed_by"]
    list_display = ["name", "origin", "format", "state", "used_by"]
    actions = ["send_a_test"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Webhook]:
        return super().get_queryset(request).prefetch_related("rules")

    def state(self, webhook: Webhook) -> str:
        if webhook.gone_at:
            return f"Off: it answered 410 at {clock_time(webhook.gone_at)}"
        return "On" if webhook.enabled else "Off"

    def used_by(self, webhook: Webhook) -> str:
        return ", ".join(rule.name for rule in webhook.rules.all()) or "No rule yet"

    def save_model(self, request: HttpRequest, obj: Webhook, form: Any, change: bool) -> None:
        if "url" in form.changed_data:
            obj.url = form.cleaned_data["url"]
        if not change:
            request.META["whywait.secret"] = obj.new_secret()
        super().save_model(request, obj, form, change)
        obj.rules.set(form.cleaned_data["rules"])

    def response_add(self, request: HttpRequest, obj: Webhook, post_url_continue: str | None = None) -> HttpResponse:
        if "_popup" in request.POST:  # The window closes at once.
            messages.info(request, f"To get a signing secret for {obj}, open it and rotate its secret.")
            return super().response_add(request, obj, post_url_continue)
        if not obj.rules.exists():
            messages.warning(request, "No alert is sent to it until you tick a rule.")
        return self.show_secret(request, obj, request.META["whywait.secret"])

    def show_secret(self, request: HttpRequest, webhook: Webhook, secret: str) -> HttpResponse:
        back = reverse("admin:alerts_webhook_change", args=[webhook.pk])
        context = {"title": f"Signing secret of {webhook}", "secret": secret, "back": back}
        return render(request, "admin/secret.html", self.admin_site.each_context(request) | context)

    def get_urls(self) -> list[URLPattern]:
        return [
            button_route(self, "test", self.test_view),
            button_route(self, "rotate", self.rotate_view),
            *super().get_urls(),
        ]

    def test_view(self, request: HttpRequest, pk: int) -> HttpResponse:
        return self.send_a_test(request, Webhook.objects.filter(pk=pk))

    @admin.action(description="Send a test", permissions=["change"])
    def send_a_test(self, request: HttpRequest, queryset: QuerySet[Webhook]) -> HttpResponse:
        for webhook in queryset:
            if webhook.enabled:
                outbox.post_test(webhook)
                messages.success(request, f"A test is on its way to {webhook}. Reload to see the reply.")
            else:
                messages.error(request, f"{webhook} is turned off. Turn it on first.")
        return redirect("admin:alerts_delivery_changelist")

    def rotate_view(self, request: HttpRequest, pk: int) -> HttpResponse:
        with editing(Webhook, pk):
            webhook = get_object_or_404(Webhook, pk=pk)
            secret = webhook.new_secret()
            self.log_change(request, webhook, "Rotated the secret.")
            super().save_model(request, webhook, None, True)
        messages.info(request, "For one day, messages are also signed with the secret that this replaces.")
        return self.show_secret(request, webhook, secret)

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> tuple[Any, dict[str, int], set[str], list[str]]:
        """Summarises what will be deleted. Django would list every delivery in the log."""
        return [f"{webhook}, with its log and any messages not yet delivered" for webhook in objs], {}, set(), []


class AlertRuleForm(forms.ModelForm[AlertRule]):
    webhooks = forms.ModelMultipleChoiceField(
        Webhook.objects.all(), widget=forms.CheckboxSelectMultiple, required=False
    )


@admin.register(AlertRule)
class AlertRuleAdmin(AuthoredAdmin[AlertRule]):
    form = AlertRuleForm
    list_display = ["name", "condition", "filters", "tells", "enabled"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[AlertRule]:
        return super().get_queryset(request).select_related("source").prefetch_related("webhooks")

    def get_fieldsets(self, request: HttpRequest, obj: AlertRule | None = None) -> Any:
        """Django's checks refuse `webhooks` in the attribute `fieldsets`, because its link is a model."""
        return [
            (None, {"fields": ["name", "kind", "threshold", "window", "hold_for", "enabled"]}),
            ("Notifying", {"fields": ["webhooks", "repeat_every"]}),
            FILTERS,
            (None, {"fields": ["changed_by"]}),
        ]

    def tells(self, rule: AlertRule) -> str:
        return ", ".join(webhook.name for webhook in rule.webhooks.all()) or "Nobody"


@admin.register(Silence)
class SilenceAdmin(AuthoredAdmin[Silence]):
    fieldsets = [(None, {"fields": ["expires_at", "comment", "rule"]}), FILTERS, (None, {"fields": ["changed_by"]})]
    list_display = ["__str__", "comment", "expires_at", "in_force", "changed_by"]
    list_select_related = ["rule", "source"]

    @admin.display(boolean=True)
    def in_force(self, silence: Silence) -> bool:
        return silence.active

    def get_changeform_initial_data(self, request: HttpRequest) -> dict[str, Any]:
        return {**super().get_changeform_initial_data(request), "expires_at": timezone.now() + timedelta(hours=1)}


@admin.register(Delivery)
class DeliveryAdmin(ReadOnlyAdmin[Delivery]):
    list_display = ["message", "webhook", "state", "answer"]
    list_filter = ["state", "webhook"]
    list_select_related = ["webhook"]
    show_full_result_count = False
    readonly_fields = [
        *("message_id", "webhook", "type", "title", "queued", "state", "attempts", "last_attempt", "next_attempt"),
        *("outcome", "reply", "body"),
    ]
    fields = tuple(readonly_fields)
    actions = ["resend"]

    def queued(self, delivery: Delivery) -> str:
        return clock_time(delivery.created_at)

    def last_attempt(self, delivery: Delivery) -> str:
        return clock_time(delivery.attempted_at) if delivery.attempted_at else "-"

    def next_attempt(self, delivery: Delivery) -> str:
        return clock_time(delivery.next_attempt_at) if delivery.next_attempt_at else "-"

    def message(self, delivery: Delivery) -> str:
        return format_html("{}<br><small>{}, {}</small>", delivery.title, delivery.type, self.queued(delivery))

    def answer(self, delivery: Delivery) -> str:
        return format_html("{}<br><small>{}</small>", delivery.outcome, clipped(delivery.reply, 80))

    def get_urls(self) -> list[URLPattern]:
        return [button_route(self, "resend", self.resend_view), *super().get_urls()]

    def resend_view(self, request: HttpRequest, pk: int) -> HttpResponse:
        self.resend(request, Delivery.objects.filter(pk=pk))
        return redirect("admin:alerts_delivery_change", pk)

    def has_resend_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm(change_permission(self))

    @admin.action(description="Resend", permissions=["resend"])
    def resend(self, request: HttpRequest, queryset: QuerySet[Delivery]) -> None:
        chosen = list(queryset.order_by("pk"))
        for delivery in chosen:
            outbox.resend(delivery)
            self.log_change(request, delivery, "Resent.")
        messages.success(request, f"{counted(len(chosen), 'message')} will be sent again.")
        for webhook in {delivery.webhook for delivery in chosen if not delivery.webhook.enabled}:
            messages.warning(request, f"{webhook} is turned off, so its messages wait until it is turned on.")
