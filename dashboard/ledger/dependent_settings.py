"""Finds the settings that a deletion would take with it. A setting is a row that an operator edits in the admin."""

from collections.abc import Iterator
from typing import Any

from django.contrib import admin
from django.contrib.admin.models import LogEntry
from django.db.models import CASCADE, Model, QuerySet

from dashboard.common.read_only_admin import ReadOnlyAdmin
from dashboard.ledger.deletion import relations_to


def setting_models() -> set[type[Model]]:
    pages = [page for page in admin.site._registry.values() if not isinstance(page, ReadOnlyAdmin)]
    return {each.model for page in pages for each in (page, *page.inlines)}


def dependent_rows(rows: QuerySet[Any], on_delete: object = CASCADE) -> Iterator[tuple[QuerySet[Any], Any]]:
    """Yields the rows of each model that refer to these and have this `on_delete`, and the field that refers."""
    for relation in relations_to(rows.model):
        # The history of a deleted person's changes is kept.
        if relation.on_delete is on_delete and relation.related_model is not LogEntry:
            yield relation.related_model._base_manager.filter(**{f"{relation.field.name}__in": rows}), relation.field


def settings_deleted_with(deleted: QuerySet[Any]) -> set[tuple[str, int]]:
    """Returns the model's label and the id of each."""
    found, settings = set(), setting_models()
    for rows, _ in dependent_rows(deleted):
        if rows.model in settings and (ids := list(rows.values_list("pk", flat=True))):
            found |= {(rows.model._meta.label, pk) for pk in ids} | settings_deleted_with(rows)
    return found


def takes_settings_along(row: Model) -> bool:
    return bool(settings_deleted_with(type(row)._base_manager.filter(pk=row.pk)))
