from typing import Any

from django.contrib import admin, messages
from django.db.models import QuerySet
from django.forms import ModelForm
from django.http import HttpRequest, HttpResponseRedirect

from dashboard.common.read_only_admin import ReadOnlyAdmin
from dashboard.common.viewer import READER
from dashboard.limits import cautions, operator_actions, shares
from dashboard.limits.models import Change, Limit, LimitKind, Mode, Order
from dashboard.sources.kinds import KINDS
from dashboard.wording import clock_time, listed


@admin.register(Limit)
class LimitAdmin(admin.ModelAdmin[Limit]):
    list_display = ["__str__", "source", "enforced"]
    list_filter = ["source"]
    radio_fields = {"kind": admin.VERTICAL, "per": admin.VERTICAL, "order": admin.VERTICAL, "mode": admin.VERTICAL}
    fieldsets = [
        (None, {"fields": ["source", "kind", "per", "max", "order", "mode"]}),
        ("Optional", {"fields": ["pool", "node", "namespace", "job", "start_timeout"]}),
    ]

    @admin.display(description="Mode", ordering="mode")
    def enforced(self, limit: Limit) -> str:
        return limit.mode

    def formfield_for_choice_field(self, db_field: Any, request: HttpRequest, **options: Any) -> Any:
        return super().formfield_for_choice_field(db_field, request, required=db_field.name != "order", **options)

    def get_form(self, request: HttpRequest, obj: Limit | None = None, change: bool = False, **options: Any) -> Any:
        form = super().get_form(request, obj, change, **options)
        if kind := form.base_fields.get("kind"):
            kind.help_text += f" {cautions.KEEPS_ROOM_ON_NOMAD}"
        if mode := form.base_fields.get("mode"):
            labels = [kind.label for kind in KINDS.values() if not kind.gate.applies]
            mode.help_text += f" The gate does not apply to {listed(labels, joint='or')}, so choose watch there."
        return form

    def get_readonly_fields(self, request: HttpRequest, obj: Limit | None = None) -> list[str]:
        return ["source"] if obj else []

    def save_model(self, request: HttpRequest, obj: Limit, form: ModelForm[Limit], change: bool) -> None:
        obj.order = obj.order or Order.OLDEST
        operator_actions.save_limit(obj, request.user.get_username())
        others, starts = Limit.objects.filter(source=obj.source), shares.observed_starts(READER, obj.source)
        for caution in cautions.cautions_for(obj, others, starts):
            messages.warning(request, caution)
        if cautions.reserves_room(obj):
            messages.warning(request, cautions.KEEPS_ROOM)
        if obj.source.pushed and (obj.kind, obj.mode) == (LimitKind.STARTING, Mode.ENFORCE) and not starts:
            messages.warning(request, cautions.USE_READY)

    def response_post_save_add(self, request: HttpRequest, obj: Limit) -> HttpResponseRedirect:
        return HttpResponseRedirect("/limits/")

    def response_post_save_change(self, request: HttpRequest, obj: Limit) -> HttpResponseRedirect:
        return HttpResponseRedirect("/limits/")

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
