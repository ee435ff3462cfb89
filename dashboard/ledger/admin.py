"""Lets an operator add, edit, test and delete sources in Django's admin."""

from functools import partial
from typing import Any

from asgiref.sync import async_to_sync
from django.contrib import admin, messages
from django.contrib.admin.options import IS_POPUP_VAR
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import URLPattern

from dashboard.common import live
from dashboard.common.admin_buttons import button_route
from dashboard.ledger import autoscaling, deletion
from dashboard.ledger.forms import LINE_FREEZES, SourceForm, form_for
from dashboard.ledger.models import AutoscaledPool, HoldRecord, Source
from dashboard.sources.base import Kind, SourceError
from dashboard.sources.kinds import KINDS
from dashboard.wording import counted


@admin.register(Source)
class SourceAdmin(admin.ModelAdmin[Source]):
    list_display = ["name", "kind", "address", "state", "detail"]
    actions = ["test_connection"]
    deleted_history = "All its history: nodes, work, waits, delays, and failures with their logs, even pinned ones"

    def add_view(self, request: HttpRequest, form_url: str = "", extra_context: Any = None) -> HttpResponse:
        if not self.has_add_permission(request):
            raise PermissionDenied
        if request.GET.get("kind") in KINDS:
            return super().add_view(request, form_url, extra_context)
        kinds = [kind for kind in KINDS.values() if not kind.simulated]
        context = {**self.admin_site.each_context(request), "title": "Add source", "kinds": kinds}
        context["is_popup"] = IS_POPUP_VAR in request.GET
        return render(request, "admin/ledger/source/choose_kind.html", context)

    def kind_of(self, request: HttpRequest, source: Source | None) -> Kind:
        return source.connector if source else KINDS[request.GET["kind"]]

    def get_form(self, request: HttpRequest, obj: Source | None = None, *args: Any, **kwargs: Any) -> type[SourceForm]:
        return form_for(self.kind_of(request, obj), obj)

    def get_readonly_fields(self, request: HttpRequest, obj: Source | None = None) -> list[str]:
        if obj is None:
            return []
        if obj.from_environment:
            return ["state", "detail", "address", "from_environment"]
        return ["state", "detail", *(["address"] if obj.connector.address_of else [])]

    def save_model(self, request: HttpRequest, obj: Source, form: SourceForm, change: bool) -> None:
        obj.kind = self.kind_of(request, obj if change else None).name
        obj.save(update_fields=form.columns if change else None)
        live.publish("sources")
        if not obj.enabled and (held := HoldRecord.objects.filter(source=obj, ended_at=None).count()):
            messages.warning(request, f"{counted(held, 'copy waits', 'copies wait')} at its gate. {LINE_FREEZES}")

    def response_add(self, request: HttpRequest, obj: Source, post_url_continue: str | None = None) -> HttpResponse:
        return self.redirect_to_test(request, obj) or super().response_add(request, obj, post_url_continue)

    def response_change(self, request: HttpRequest, obj: Source) -> HttpResponse:
        return self.redirect_to_test(request, obj) or super().response_change(request, obj)

    def redirect_to_test(self, request: HttpRequest, source: Source) -> HttpResponse | None:
        """Redirects to the connection test if it was asked for.

        The test needs its own request: this one holds a transaction, and the test may be slow.
        """
        return (
            redirect("admin:ledger_source_test", source.pk, preserve_request=True) if "_test" in request.POST else None
        )

    def get_urls(self) -> list[URLPattern]:
        return [button_route(self, "test", self.test_view), *super().get_urls()]

    def test_view(self, request: HttpRequest, pk: int) -> HttpResponse:
        self.test_connection(request, Source.objects.filter(pk=pk))
        return redirect("admin:ledger_source_change", pk)

    @admin.action(description="Test connection", permissions=["change"])
    def test_connection(self, request: HttpRequest, queryset: QuerySet[Source]) -> None:
        for source in queryset:
            if source.connector.probe is None or not source.followed:
                messages.info(request, f"{source}: whywait does not connect to it.")
                continue
            try:
                messages.success(request, f"{source}: {async_to_sync(source.connector.probe)(source.settings)}")
            except SourceError as error:
                messages.error(request, f"{source}: {error}")

    def delete_model(self, request: HttpRequest, obj: Source) -> None:
        deletion.delete_source(obj.pk)

    def delete_queryset(self, request: HttpRequest, queryset: QuerySet[Source]) -> None:
        for source in queryset:
            deletion.delete_source(source.pk)


@admin.register(AutoscaledPool)
class AutoscaledPoolAdmin(admin.ModelAdmin[AutoscaledPool]):
    list_display = ["pool", "source", "node_within"]

    def get_readonly_fields(self, request: HttpRequest, obj: AutoscaledPool | None = None) -> list[str]:
        return ["source", "pool"] if obj else []

    def save_model(self, request: HttpRequest, obj: AutoscaledPool, form: Any, change: bool) -> None:
        obj.save()
        transaction.on_commit(partial(autoscaling.apply_settings, obj.source))

    def delete_model(self, request: HttpRequest, obj: AutoscaledPool) -> None:
        obj.delete()
        transaction.on_commit(partial(autoscaling.apply_settings, obj.source))

    def delete_queryset(self, request: HttpRequest, queryset: QuerySet[AutoscaledPool]) -> None:
        for pool in queryset:
            self.delete_model(request, pool)
