"""Warns when a saved setting names something that whywait has never seen. `Site` adds this to every model's admin.

Such a name is usually mistyped. It is not refused, because the work or the node may be yet to come.
"""

from collections.abc import Iterator
from typing import Any

from django.contrib import admin, messages
from django.db.models import Model, Q
from django.http import HttpRequest

from dashboard.access.models import GROUP_PLACEHOLDER
from dashboard.common.patterns import matching
from dashboard.ledger.models import NodeRecord, WaitRecord, WorkRecord

# Each field of a setting has the columns in which its value could have been seen.
SEEN_IN: dict[str, list[tuple[type[Model], str]]] = {
    "namespace": [(WorkRecord, "namespace")],
    "job": [(WorkRecord, "job"), (WorkRecord, "parent")],
    "pool": [(NodeRecord, "pool"), (WaitRecord, "pool")],
    "node": [(NodeRecord, "name")],
}
# These models' admins say more exactly what is wrong with these fields.
CHECKED_BY_ITS_ADMIN = {"limits.Limit": ("pool", "node"), "retention.RetentionRule": ("namespace", "job")}
TAKE_PATTERNS = ("access.Grant", "alerts.AlertRule", "alerts.Silence", "limits.Limit")
MOST_ROWS = 10  # The check holds the lock on the settings, and a team may have hundreds of grants.


def warnings_about_names(row: Model) -> Iterator[str]:
    source = getattr(row, "source", None)
    takes_patterns = row._meta.label in TAKE_PATTERNS
    for field, columns in SEEN_IN.items():
        name = getattr(row, field, "")
        if not name or field in CHECKED_BY_ITS_ADMIN.get(row._meta.label, ()):
            continue
        if takes_patterns and (name == "*" or GROUP_PLACEHOLDER in name):
            continue
        scope = Q(source=source) if source else Q()
        tests = ((model, matching(column, name) if takes_patterns else Q((column, name))) for model, column in columns)
        if not any(model._base_manager.filter(scope, test).exists() for model, test in tests):
            advice = "A * is no wildcard here." if "*" in name and not takes_patterns else "Check the spelling."
            yield f"whywait has seen no {field} “{name}”{f' in {source}' if source else ''} yet. {advice}"


class UnknownNameAdmin(admin.ModelAdmin[Any]):
    def save_related(self, request: HttpRequest, form: Any, formsets: Any, change: bool) -> None:
        super().save_related(request, form, formsets, change)
        inline = [each for formset in formsets for each in formset if each.has_changed() and each.instance.pk]
        for each in [form, *inline][:MOST_ROWS]:
            for warning in warnings_about_names(each.instance):
                messages.warning(request, warning)
