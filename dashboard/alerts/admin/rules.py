from datetime import timedelta
from typing import Any

from django import forms
from django.contrib import admin
from django.contrib.admin.widgets import RelatedFieldWidgetWrapper
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils import timezone

from dashboard.alerts.admin.authored import AuthoredAdmin
from dashboard.alerts.models import AlertRule, RuleKind, Silence, Webhook
from dashboard.alerts.models.rules import GROUPINGS, TERMS

FILTERS: Any = (
    "Filters",
    {
        "fields": ["source", *TERMS],
        "description": "An empty one matches any. In a namespace, job, pool or node, * matches any text.",
    },
)
NEW_RULES_GROUP_BY = ["namespace"]


class AlertRuleForm(forms.ModelForm[AlertRule]):
    webhooks = forms.ModelMultipleChoiceField(
        Webhook.objects.all(), widget=forms.CheckboxSelectMultiple, required=False
    )
    group_by = forms.MultipleChoiceField(
        choices=[(name, name.capitalize()) for name in GROUPINGS],
        widget=forms.CheckboxSelectMultiple,
        required=False,
        help_text="Each gets its own alert, and is compared with the threshold alone. A stale source is never grouped.",
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Django adds its "+" button only to a field that it made itself.
        field = self.fields["webhooks"]
        link: Any = AlertRule.webhooks.rel
        field.widget = RelatedFieldWidgetWrapper(field.widget, link, admin.site, can_add_related=True)
        if self.instance.pk is None:
            self.initial["group_by"] = NEW_RULES_GROUP_BY

    def clean_group_by(self) -> list[str]:
        """The tick that the form began with is no mistake of the operator's, whatever kind they choose."""
        if self.cleaned_data.get("kind") == RuleKind.SOURCE_STALE and "group_by" not in self.changed_data:
            return []
        return [name for name in GROUPINGS if name in self.cleaned_data["group_by"]]


@admin.register(AlertRule)
class AlertRuleAdmin(AuthoredAdmin[AlertRule]):
    form = AlertRuleForm
    list_display = ["name", "condition", "filters", "tells", "enabled"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[AlertRule]:
        return super().get_queryset(request).select_related("source").prefetch_related("webhooks")

    def get_fieldsets(self, request: HttpRequest, obj: AlertRule | None = None) -> Any:
        """Django's checks refuse `webhooks` in the attribute `fieldsets`, because its link is a model."""
        return [
            (None, {"fields": ["name", "kind", "threshold", "window", "hold_for", "group_by", "enabled"]}),
            ("Notifying", {"fields": ["webhooks", "repeat_every", "announce_every"]}),
            FILTERS,
            (None, {"fields": ["changed_by"]}),
        ]

    def tells(self, rule: AlertRule) -> str:
        return ", ".join(webhook.name for webhook in rule.webhooks.all()) or "Nobody"


@admin.register(Silence)
class SilenceAdmin(AuthoredAdmin[Silence]):
    fieldsets = [
        (None, {"fields": ["expires_at", "comment", "rule"]}),
        FILTERS,
        (None, {"fields": ["exact", "changed_by"]}),
    ]
    list_display = ["__str__", "comment", "expires_at", "in_force", "changed_by"]
    list_select_related = ["rule", "source"]

    @admin.display(boolean=True)
    def in_force(self, silence: Silence) -> bool:
        return silence.active

    def get_changeform_initial_data(self, request: HttpRequest) -> dict[str, Any]:
        return {**super().get_changeform_initial_data(request), "expires_at": timezone.now() + timedelta(hours=1)}
