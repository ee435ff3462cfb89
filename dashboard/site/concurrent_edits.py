"""Keeps an admin form that was left open from overwriting a newer change. `Site` adds this to every model's admin.

Each form carries a digest of the values that it was opened with. A save that comes with an outdated one is refused.
"""

import json
from collections.abc import Callable
from typing import Any

from django.contrib import admin
from django.contrib.admin.utils import flatten_fieldsets, unquote
from django.db.models import Model, QuerySet
from django.forms import BaseForm
from django.http import HttpRequest, HttpResponse
from django.utils.crypto import salted_hmac
from django.utils.html import format_html

from dashboard.ledger.editing import configuration_lock, editing

VERSION = "form_version"
CURRENT_VERSION = "whywait.form_version"
OUTDATED = (
    "This was changed after you opened the form, so nothing was saved. "
    '<a href="{}" target="_blank">See how it stands now</a>, or save again to replace that with what is below.'
)


def shown_values(form: BaseForm) -> list[Any]:
    """Returns the values of an unbound form. A multiple choice comes from the database in no particular order."""
    values = (field.value() for field in form)
    return [sorted(map(str, value)) if isinstance(value, list) else value for value in values]


class ConcurrentEditAdmin(admin.ModelAdmin[Any]):
    def version_of(self, request: HttpRequest, row: Model) -> str:
        """Leaves out the columns that the form does not edit, since whywait itself writes some of them all the time."""
        form = self.get_form(request, row, change=True, fields=flatten_fieldsets(self.get_fieldsets(request, row)))
        inlines = [formset(instance=row).initial_forms for formset, _ in self.get_formsets_with_inlines(request, row)]
        shown = [shown_values(each) for forms in ([form(instance=row)], *inlines) for each in forms]
        secrets = [getattr(row, field.name) for field in row._meta.fields if field.name.startswith("sealed_")]
        return salted_hmac(VERSION, json.dumps([shown, secrets], default=str), algorithm="sha256").hexdigest()

    def _changeform_view(self, request: HttpRequest, object_id: str | None, *args: Any) -> HttpResponse:
        """Takes the lock here and not in `changeform_view`, where some admins first work out a slow preview."""
        view: Callable[..., HttpResponse] = super()._changeform_view  # type: ignore[misc]
        if request.method != "POST":
            return view(request, object_id, *args)
        row = None if object_id is None else self.get_object(request, unquote(object_id))
        with editing(self.model, row and row.pk):
            if row and (row := self.get_object(request, str(row.pk))):
                request.META[CURRENT_VERSION] = self.version_of(request, row)
            return view(request, object_id, *args)

    def get_form(self, request: HttpRequest, obj: Any = None, change: bool = False, **options: Any) -> Any:
        form: Any = super().get_form(request, obj, change=change, **options)
        current = request.META.get(CURRENT_VERSION)
        # A script that posts no version saves as it always did.
        if current is None or request.POST.get(VERSION) in (None, "", current):
            return form

        class OutdatedForm(form):  # type: ignore[misc]
            def full_clean(self) -> None:
                super().full_clean()
                self.add_error(None, format_html(OUTDATED, request.path))

        return OutdatedForm

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if row := context["original"]:
            context[VERSION] = request.META.get(CURRENT_VERSION) or self.version_of(request, row)
        return super().render_change_form(request, context, *args, **kwargs)

    def delete_model(self, request: HttpRequest, obj: Any) -> None:
        with configuration_lock():
            super().delete_model(request, obj)

    def delete_queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> None:
        with configuration_lock():
            super().delete_queryset(request, queryset)
