"""Lists on a confirmation page all that a deletion takes with it. `Site` adds this to every model's admin.

Django's own list would load every row of a source's history. This one names the settings, and sums up the rest.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.utils import unquote
from django.db.models import PROTECT, Model, QuerySet
from django.http import HttpRequest, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.utils.text import capfirst

from dashboard.common.form_versions import VERSION, is_outdated
from dashboard.ledger.dependent_settings import dependent_rows, setting_models, settings_deleted_with
from dashboard.ledger.group_tallies import hashed
from dashboard.wording import counted

MOST_NAMED = 100
LIST_CHANGED = "Nothing was deleted, because the settings that would go have changed since you were shown them."


def version_of_deletion(rows: QuerySet[Any]) -> str:
    return str(hashed(sorted(settings_deleted_with(rows))))


def label_of(row: Model) -> str:
    """Names a row. One that is edited inside another's form, as a grant is, means little without that other."""
    label = f"{capfirst(row._meta.verbose_name)}: {row}"
    for model, page in admin.site._registry.items():
        if type(row) in (inline.model for inline in page.inlines):
            [owner] = [getattr(row, field.name) for field in row._meta.fields if field.related_model is model]
            label += f", of the {model._meta.verbose_name} {owner}"
    return label


class DeletionListAdmin(admin.ModelAdmin[Any]):
    # A model's admin may say in one line what goes besides settings. Otherwise those rows are counted.
    deleted_history = ""

    def delete_view(self, request: HttpRequest, object_id: str, extra_context: Any = None) -> Any:
        row = self.get_object(request, unquote(object_id))
        version = version_of_deletion(self.model._base_manager.filter(pk=row and row.pk))
        if row and is_outdated(request, version):
            return self.refuse_deletion(request)
        return super().delete_view(request, object_id, (extra_context or {}) | {VERSION: version})

    def response_action(self, request: HttpRequest, queryset: QuerySet[Any], *args: Any, **kwargs: Any) -> Any:
        if "delete_selected" not in request.POST.getlist("action"):
            return super().response_action(request, queryset, *args, **kwargs)
        chosen = queryset.filter(pk__in=request.POST.getlist(ACTION_CHECKBOX_NAME))
        if is_outdated(request, version_of_deletion(chosen)):
            return self.refuse_deletion(request)
        response = super().response_action(request, queryset, *args, **kwargs)
        if isinstance(response, TemplateResponse) and (context := response.context_data):
            context[VERSION] = version_of_deletion(context["queryset"])
        return response

    def refuse_deletion(self, request: HttpRequest) -> HttpResponseRedirect:
        messages.error(request, LIST_CHANGED)
        return HttpResponseRedirect(request.get_full_path())

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> tuple[Any, dict[str, int], set[str], list[str]]:
        listed: list[Any] = []
        protected: list[str] = []
        for row in objs:
            itself = self.model._base_manager.filter(pk=row.pk)
            protected += [label_of(each) for rows, _ in dependent_rows(itself, PROTECT) for each in rows[:MOST_NAMED]]
            lines = list(self.lines_for(itself, defaultdict(set)))
            lines += [self.deleted_history] if self.deleted_history else []
            listed += [label_of(row), lines] if lines else [label_of(row)]
        allowed = all(self.has_delete_permission(request, row) for row in objs)
        return listed, {}, set() if allowed else {str(self.opts.verbose_name)}, protected

    def lines_for(self, deleted: QuerySet[Any], seen: defaultdict[type[Model], set[int]]) -> Iterator[str]:
        """`seen` keeps a setting that depends on two deleted rows from being named twice."""
        settings = setting_models()
        for rows, field in dependent_rows(deleted):
            opts = rows.model._meta
            others = [each for each in opts.fields if each.is_relation and each is not field]
            if rows.model in settings:
                if ids := sorted(set(rows.values_list("pk", flat=True)) - seen[rows.model]):
                    seen[rows.model].update(ids)
                    yield from map(label_of, rows.filter(pk__in=ids[:MOST_NAMED]).order_by("pk"))
                    if len(ids) > MOST_NAMED:
                        yield f"{len(ids) - MOST_NAMED:,} more {opts.verbose_name_plural}"
                    yield from self.lines_for(rows, seen)
            elif len(opts.fields) == 3 and others:  # It only links two rows, and the other one stays.
                if deleted.model is self.model and others[0].related_model in settings:
                    for link in rows.select_related(others[0].name):
                        other = getattr(link, others[0].name)
                        yield f"Its link to the {other._meta.verbose_name} {other}, which stays"
            elif not self.deleted_history and (count := rows.count()):
                yield counted(count, str(opts.verbose_name), str(opts.verbose_name_plural))
