"""Lists on a confirmation page all that a deletion takes with it. `Site` adds this to every model's admin.

Django's own list would load every row of a source's history. This one names the settings, and sums up the rest.
"""

from collections.abc import Iterator
from typing import Any

from django.contrib import admin
from django.contrib.admin.models import LogEntry
from django.db.models import CASCADE, PROTECT, Model, QuerySet
from django.http import HttpRequest
from django.utils.text import capfirst

from dashboard.common.read_only_admin import ReadOnlyAdmin
from dashboard.ledger.deletion import relations_to
from dashboard.wording import counted

MOST_NAMED = 100


def dependent_rows(rows: QuerySet[Any], on_delete: object = CASCADE) -> Iterator[tuple[QuerySet[Any], Any]]:
    """Yields the rows of each model that refer to these and have this `on_delete`, and the field that refers."""
    for relation in relations_to(rows.model):
        # The history of a deleted person's changes is kept.
        if relation.on_delete is on_delete and relation.related_model is not LogEntry:
            yield relation.related_model._base_manager.filter(**{f"{relation.field.name}__in": rows}), relation.field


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

    def setting_models(self) -> set[type[Model]]:
        pages = [page for page in self.admin_site._registry.values() if not isinstance(page, ReadOnlyAdmin)]
        return {each.model for page in pages for each in (page, *page.inlines)}

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> tuple[Any, dict[str, int], set[str], list[str]]:
        listed: list[Any] = []
        protected: list[str] = []
        for row in objs:
            itself = self.model._base_manager.filter(pk=row.pk)
            protected += [label_of(each) for rows, _ in dependent_rows(itself, PROTECT) for each in rows[:MOST_NAMED]]
            lines = list(self.lines_for(itself))
            lines += [self.deleted_history] if self.deleted_history else []
            listed += [label_of(row), lines] if lines else [label_of(row)]
        allowed = all(self.has_delete_permission(request, row) for row in objs)
        return listed, {}, set() if allowed else {str(self.opts.verbose_name)}, protected

    def lines_for(self, deleted: QuerySet[Any]) -> Iterator[str]:
        settings = self.setting_models()
        for rows, field in dependent_rows(deleted):
            opts = rows.model._meta
            others = [each for each in opts.fields if each.is_relation and each is not field]
            if rows.model in settings:
                if count := rows.count():
                    yield from map(label_of, rows.order_by("pk")[:MOST_NAMED])
                    if count > MOST_NAMED:
                        yield f"{count - MOST_NAMED:,} more {opts.verbose_name_plural}"
                    yield from self.lines_for(rows)
            elif len(opts.fields) == 3 and others:  # It only links two rows, and the other one stays.
                if deleted.model is self.model and others[0].related_model in settings:
                    for link in rows.select_related(others[0].name):
                        other = getattr(link, others[0].name)
                        yield f"Its link to the {other._meta.verbose_name} {other}, which stays"
            elif not self.deleted_history and (count := rows.count()):
                yield counted(count, str(opts.verbose_name), str(opts.verbose_name_plural))
