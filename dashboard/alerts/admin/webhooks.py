from typing import Any

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.views.main import ChangeList
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import URLPattern
from django.utils.html import format_html

from dashboard.alerts import addresses, headers, health, operator_actions, outbox
from dashboard.alerts.admin.authored import AuthoredAdmin
from dashboard.alerts.models import AlertRule, Webhook
from dashboard.common.admin_buttons import button_route
from dashboard.common.form_versions import is_outdated, version_of
from dashboard.common.secret_page import secret_page
from dashboard.ledger.editing import editing
from dashboard.wording import clock_time


class WebhookForm(forms.ModelForm[Webhook]):
    url = forms.CharField(
        label="URL",
        max_length=addresses.LONGEST_URL,
        widget=forms.URLInput({"class": "vLargeTextField", "autocomplete": "off"}),
        help_text="A private address must be covered by WHYWAIT_WEBHOOK_ALLOW. Viewers see only its host. "
        "For Alertmanager, a URL with no path gets /api/v2/alerts.",
    )
    headers = forms.CharField(
        required=False,
        widget=forms.Textarea({"rows": 2, "class": "vLargeTextField", "autocomplete": "off", "spellcheck": "false"}),
        help_text="One on each line, as Name: value. They are stored encrypted, and never shown again.",
    )
    remove_headers = forms.BooleanField(label="Remove the stored headers", required=False)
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
        # A URL that cannot be decrypted is shown as empty, and the webhook can still be turned off.
        self.fields["url"].required = not self.instance.pk or bool(self.instance.url)
        if self.instance.sealed_headers:
            names = ", ".join(self.instance.headers) or "some that cannot be decrypted"
            self.fields["headers"].help_text = format_html(
                "Stored: {}. Leave this empty to keep them. To replace them all, write each as Name: value.", names
            )

    def clean_url(self) -> str:
        """A stored URL is not checked again, so that a webhook at a forbidden address can still be turned off."""
        url: str = self.cleaned_data["url"]
        if url != self.instance.url:
            addresses.valid_url(url)
        return url

    def clean_headers(self) -> dict[str, str] | None:
        """Returns None to keep the stored headers."""
        return headers.parse(self.cleaned_data["headers"]) or None

    def clean(self) -> None:
        super().clean()
        data = self.cleaned_data
        if "url" not in data or "headers" not in data:
            return
        if data["remove_headers"] and data["headers"] is None:
            data["headers"] = {}
        try:
            headers.check_change(self.instance, data["url"], data["headers"])
        except forms.ValidationError as error:
            self.add_error("headers", error)


class WebhookList(ChangeList):
    def get_results(self, request: HttpRequest) -> None:
        super().get_results(request)
        health.with_records(self.result_list)


@admin.register(Webhook)
class WebhookAdmin(AuthoredAdmin[Webhook]):
    form = WebhookForm
    fields = ["name", "url", "format", "team", "headers", "remove_headers", "enabled", "state", "rules", "changed_by"]
    readonly_fields = ["state", "changed_by"]
    list_display = ["name", "origin", "format", "team", "state", "used_by"]
    actions = ["send_a_test"]
    deleted_history = "Its log, and any messages that are not yet delivered"

    def get_queryset(self, request: HttpRequest) -> QuerySet[Webhook]:
        return super().get_queryset(request).select_related("team").prefetch_related("rules")

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return WebhookList

    def get_object(self, request: HttpRequest, object_id: str, from_field: str | None = None) -> Webhook | None:
        webhook = super().get_object(request, object_id, from_field)
        return health.with_records([webhook])[0] if webhook else None

    def get_fields(self, request: HttpRequest, obj: Webhook | None = None) -> Any:
        unused = ["remove_headers", "state"] if obj is None else [] if obj.sealed_headers else ["remove_headers"]
        return [name for name in super().get_fields(request, obj) if name not in unused]

    def state(self, webhook: Webhook) -> str:
        record = webhook.record
        if webhook.gone_at:
            state = f"Off: it answered 410 at {clock_time(webhook.gone_at)}."
        elif not webhook.enabled:
            state = "Off."
        elif record.attempted_at is None:
            state = "On, and not tried yet."
        elif record.error:
            state = f"Failing, last at {clock_time(record.attempted_at)}: {record.cause}"
        else:
            state = f"Working, last at {clock_time(record.attempted_at)}."
        return f"{state} {record.backlog}".strip()

    def used_by(self, webhook: Webhook) -> str:
        return ", ".join(rule.name for rule in webhook.rules.all()) or "No rule yet"

    def save_model(self, request: HttpRequest, obj: Webhook, form: Any, change: bool) -> None:
        obj.url = form.cleaned_data["url"]
        if form.cleaned_data["headers"] is not None:
            obj.headers = form.cleaned_data["headers"]
        if not change:
            request.META["whywait.secret"] = obj.new_secret()
        operator_actions.save_webhook(obj, request.user.get_username())
        obj.rules.set(form.cleaned_data["rules"])

    def response_add(self, request: HttpRequest, obj: Webhook, post_url_continue: str | None = None) -> HttpResponse:
        if not obj.rules.exists() and "_popup" not in request.POST:  # A rule's form ticks the one that it adds.
            messages.warning(request, "No alert is sent to it until you tick a rule.")
        return self.show_secret(request, obj, request.META["whywait.secret"])

    def show_secret(self, request: HttpRequest, webhook: Webhook, secret: str) -> HttpResponse:
        return secret_page(self, request, webhook, f"Signing secret of {webhook}", secret)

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
            if is_outdated(request, version_of(self, request, webhook)):
                messages.error(request, f"{webhook} was changed after you opened it, so its secret was not rotated.")
                return redirect("admin:alerts_webhook_change", pk)
            secret = webhook.new_secret()
            self.log_change(request, webhook, "Rotated the secret.")
            super().save_model(request, webhook, None, True)
        messages.info(request, "For one day, messages are also signed with the secret that this replaces.")
        return self.show_secret(request, webhook, secret)
