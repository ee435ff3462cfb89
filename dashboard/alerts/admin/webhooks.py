from typing import Any

from django import forms
from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import URLPattern, reverse

from dashboard.alerts import addresses, outbox
from dashboard.alerts.admin.authored import AuthoredAdmin
from dashboard.alerts.models import AlertRule, Webhook
from dashboard.common.admin_buttons import button_route
from dashboard.ledger.editing import editing
from dashboard.wording import clock_time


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
