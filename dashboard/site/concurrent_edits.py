"""Keeps an admin form that was left open from overwriting a newer change. `Site` adds this to every model's admin.

Each form carries a digest of the values that it was opened with. A save that comes with an outdated one is refused.
"""

from collections.abc import Callable
from typing import Any

from django.contrib import admin
from django.contrib.admin.utils import unquote
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html

from dashboard.common.form_versions import VERSION, is_outdated, version_of
from dashboard.ledger.editing import configuration_lock, editing

CURRENT_VERSION = "whywait.form_version"
OUTDATED = (
    "This was changed after you opened the form, so nothing was saved. "
    '<a href="{}" target="_blank">See how it stands now</a>, or save again to replace that with what is below.'
)


class ConcurrentEditAdmin(admin.ModelAdmin[Any]):
    def _changeform_view(self, request: HttpRequest, object_id: str | None, *args: Any) -> HttpResponse:
        """Takes the lock here and not in `changeform_view`, where some admins first work out a slow preview."""
        view: Callable[..., HttpResponse] = super()._changeform_view  # type: ignore[misc]
        if request.method != "POST":
            return view(request, object_id, *args)
        row = None if object_id is None else self.get_object(request, unquote(object_id))
        with editing(self.model, row and row.pk):
            if row and (row := self.get_object(request, str(row.pk))):
                request.META[CURRENT_VERSION] = version_of(self, request, row)
            return view(request, object_id, *args)

    def get_form(self, request: HttpRequest, obj: Any = None, change: bool = False, **options: Any) -> Any:
        form: Any = super().get_form(request, obj, change=change, **options)
        current = request.META.get(CURRENT_VERSION)
        if current is None or not is_outdated(request, current):
            return form

        class OutdatedForm(form):  # type: ignore[misc]
            def full_clean(self) -> None:
                super().full_clean()
                self.add_error(None, format_html(OUTDATED, request.path))

        return OutdatedForm

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if row := context["original"]:
            context[VERSION] = request.META.get(CURRENT_VERSION) or version_of(self, request, row)
        return super().render_change_form(request, context, *args, **kwargs)

    def delete_model(self, request: HttpRequest, obj: Any) -> None:
        with configuration_lock():
            super().delete_model(request, obj)

    def delete_queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> None:
        with configuration_lock():
            super().delete_queryset(request, queryset)
