from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.utils import unquote
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.template.defaultfilters import filesizeformat
from django.urls import reverse
from django.utils.html import format_html

from dashboard.common.read_only_admin import ReadOnlyAdmin
from dashboard.retention import log_tails, preview, rules
from dashboard.retention.forms import RetentionRuleForm
from dashboard.retention.models import LogAllowance, RetentionRule, Sweep, Tail
from dashboard.wording import clock_time, duration


def link_to(rule: RetentionRule) -> str:
    return format_html('<a href="{}">{}</a>', reverse("admin:retention_retentionrule_change", args=[rule.pk]), rule)


def warnings_about(rule: RetentionRule) -> list[str]:
    """Says why a rule may not do what its author expects."""
    warnings: list[str] = []
    if other := rules.overriding(rule):
        text = "This rule has no effect, because the rule “{}” has the same scope and wins. Change that one instead."
        warnings.append(format_html(text, link_to(other)))
    if rules.matches_nothing(rule):
        warnings.append("This rule matches no job that whywait knows of. Names are exact, and * is no wildcard.")
    return warnings


@admin.register(RetentionRule)
class RetentionRuleAdmin(admin.ModelAdmin[RetentionRule]):
    form = RetentionRuleForm
    fields = ["source", "namespace", "job", ("amount", "unit")]
    list_display = ["keeps_failures_for", "source", "namespace", "job", "note", "changed_by", "changed_at"]
    list_select_related = ["source"]
    search_fields = ["namespace", "job"]
    empty_value_display = "any"

    @admin.display(ordering="keep_failed_for")
    def keeps_failures_for(self, rule: RetentionRule) -> str:
        return duration(rule.keep_failed_for)

    def note(self, rule: RetentionRule) -> str:
        if other := rules.overriding(rule):
            return format_html("No effect: {} wins", link_to(other))
        return "Matches no known job" if rules.matches_nothing(rule) else ""

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        return super().changelist_view(request, {"last_sweep": Sweep.objects.order_by("pk").last()})

    def changeform_view(
        self, request: HttpRequest, object_id: str | None = None, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        return self.previewed(request, object_id) or super().changeform_view(
            request, object_id, form_url, extra_context
        )

    def previewed(self, request: HttpRequest, object_id: str | None) -> HttpResponse | None:
        """Returns a preview if that was asked for, or if the rule would delete anything or have no effect."""
        if request.method != "POST" or "_confirmed" in request.POST or not self.has_change_permission(request):
            return None
        form = RetentionRuleForm(
            request.POST, instance=self.get_object(request, unquote(object_id)) if object_id else None
        )
        if not form.is_valid():
            return None
        loss = preview.loss(saving=[form.instance])
        if not (loss.failures or "_preview" in request.POST or rules.overriding(form.instance)):
            return None
        context = {"title": f"Keep failures {form.instance}?", "form": form, "loss": loss, "opts": self.opts}
        context["warnings"] = warnings_about(form.instance)
        return render(
            request, "admin/retention/retentionrule/preview.html", self.admin_site.each_context(request) | context
        )

    def save_model(self, request: HttpRequest, obj: RetentionRule, form: RetentionRuleForm, change: bool) -> None:
        rules.save_rule(obj, request.user.get_username())
        for warning in warnings_about(obj):
            messages.warning(request, warning)
        for other in rules.with_same_scope(obj).filter(keep_failed_for__lt=obj.keep_failed_for):
            messages.warning(request, format_html("The shorter rule “{}” has no effect beside it.", link_to(other)))

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> tuple[Any, dict[str, int], set[str], list[str]]:
        listed, counts, needed, protected = super().get_deleted_objects(objs, request)
        if (loss := preview.loss(deleting=list(objs))).failures:
            listed.append(f"At the next sweep: {loss}, which the remaining rules do not keep for so long")
            listed += [f"Among them: {failure}, from {clock_time(failure.failed_at)}" for failure in loss.newest]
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

    def changeform_view(
        self, request: HttpRequest, object_id: str | None = None, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        """Shows which logs a smaller size would delete, before it is saved."""
        if request.method == "POST" and "_confirmed" not in request.POST and self.has_change_permission(request):
            form = self.get_form(request)(request.POST)
            if form.is_valid() and (loss := preview.log_loss(form.instance.megabytes)).logs:
                context = self.admin_site.each_context(request) | {"form": form, "loss": loss}
                context["title"] = f"Allow {form.instance}?"
                return render(request, "admin/retention/logallowance/preview.html", context)
        return super().changeform_view(request, object_id, form_url, extra_context)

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
