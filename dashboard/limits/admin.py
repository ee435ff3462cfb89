from django.contrib import admin
from django.db.models import QuerySet
from django.forms import ModelForm
from django.http import HttpRequest

from dashboard.common.read_only_admin import ReadOnlyAdmin
from dashboard.limits import operator_actions
from dashboard.limits.models import Change, Limit
from dashboard.wording import clock_time


@admin.register(Limit)
class LimitAdmin(admin.ModelAdmin[Limit]):
    list_display = ["__str__", "source", "enforced"]
    list_filter = ["source"]
    radio_fields = {"kind": admin.VERTICAL, "per": admin.VERTICAL, "mode": admin.VERTICAL}
    fieldsets = [
        (None, {"fields": ["source", "kind", "per", "max", "mode"]}),
        ("Optional", {"fields": ["pool", "node", "start_timeout"]}),
    ]

    @admin.display(description="Mode", ordering="mode")
    def enforced(self, limit: Limit) -> str:
        return limit.mode

    def get_readonly_fields(self, request: HttpRequest, obj: Limit | None = None) -> list[str]:
        return ["source"] if obj else []

    def save_model(self, request: HttpRequest, obj: Limit, form: ModelForm[Limit], change: bool) -> None:
        operator_actions.save_limit(obj, request.user.get_username())

    def delete_model(self, request: HttpRequest, obj: Limit) -> None:
        operator_actions.delete_limit(obj, request.user.get_username())

    def delete_queryset(self, request: HttpRequest, queryset: QuerySet[Limit]) -> None:
        for limit in queryset:
            self.delete_model(request, limit)


@admin.register(Change)
class LimitChangeAdmin(ReadOnlyAdmin[Change]):
    list_display = ["when", "source", "author", "text"]
    list_display_links = None
    list_filter = ["source"]
    ordering = ["-id"]

    @admin.display(ordering="time")
    def when(self, change: Change) -> str:
        return clock_time(change.time)
