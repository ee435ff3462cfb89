from typing import Any

from django.contrib import admin
from django.contrib.admin.utils import unquote
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.template.defaultfilters import filesizeformat

from dashboard.common import live
from dashboard.common.read_only_admin import ReadOnlyAdmin
from dashboard.retention import log_tails, preview
from dashboard.retention.forms import RetentionRuleForm
from dashboard.retention.models import LogAllowance, RetentionRule, Sweep, Tail
from dashboard.wording import duration


@admin.register(RetentionRule)
class RetentionRuleAdmin(admin.ModelAdmin[RetentionRule]):
    form = RetentionRuleForm
    fields = ["source", "namespace", "job", ("amount", "unit")]
    list_display = ["keeps_failures_for", "source", "namespace", "job", "changed_by", "changed_at"]
    list_select_related = ["source"]
    search_fields = ["namespace", "job"]
    empty_value_display = "any"

    @admin.display(ordering="keep_failed_for")
    def keeps_failures_for(self, rule: RetentionRule) -> str:
        return duration(rule.keep_failed_for)

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        return super().changelist_view(request, {"last_sweep": Sweep.objects.order_by("pk").last()})

    def changeform_view(
        self, request: HttpRequest, object_id: str | None = None, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        return self.previewed(request, object_id) or super().changeform_view(
            request, object_id, form_url, extra_context
        )

    def previewed(self, request: HttpRequest, object_id: str | None) -> HttpResponse | None:
        """Returns a page that shows what the rule would delete, if that was asked for or it would delete anything."""
        if request.method != "POST" or "_confirmed" in request.POST or not self.has_change_permission(request):
            return None
        form = RetentionRuleForm(
            request.POST, instance=self.get_object(request, unquote(object_id)) if object_id else None
        )
        if not form.is_valid():
            return None
        loss = preview.loss(saving=[form.instance])
        if not loss.failures and "_preview" not in request.POST:
            return None
        context = {"title": f"Keep failures {form.instance}?", "form": form, "loss": loss, "opts": self.opts}
        return render(
            request, "admin/retention/retentionrule/preview.html", self.admin_site.each_context(request) | context
        )

    def save_model(self, request: HttpRequest, obj: RetentionRule, form: RetentionRuleForm, change: bool) -> None:
        obj.changed_by = request.user.get_username()
        obj.save()
        live.publish("failures")

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> tuple[Any, dict[str, int], set[str], list[str]]:
        listed, counts, needed, protected = super().get_deleted_objects(objs, request)
        if (loss := preview.loss(deleting=list(objs))).failures:
            listed.append(f"At the next sweep: {loss}, which the remaining rules do not keep for so long")
            counts["failures"] = loss.failures
        return listed, counts, needed, protected


@admin.register(LogAllowance)
class LogAllowanceAdmin(admin.ModelAdmin[LogAllowance]):
    readonly_fields = ["in_use", "of_which_pinned"]

    def in_use(self, allowance: LogAllowance) -> str:
        return filesizeformat(log_tails.size_of(Tail.objects.all()))

    def of_which_pinned(self, allowance: LogAllowance) -> str:
        return filesizeformat(log_tails.size_of(Tail.objects.filter(failure__pinned=True)))

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        return redirect("admin:retention_logallowance_change", 1)

    def get_object(self, request: HttpRequest, object_id: str, from_field: str | None = None) -> LogAllowance:
        return log_tails.allowance()

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: LogAllowance | None = None) -> bool:
        return False


@admin.register(Sweep)
class SweepAdmin(ReadOnlyAdmin[Sweep]):
    """Lists the last sweep, and the latest ones that deleted anything."""

    list_display = ["finished", "took", "summary", "trouble"]
    list_display_links = None
    ordering = ["-pk"]

    def took(self, sweep: Sweep) -> str:
        return f"{sweep.finished_at - sweep.started_at:,.2f} s"
