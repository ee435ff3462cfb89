"""Groups the admin's pages by subject, and keeps their addresses stable."""

import re
from contextlib import suppress
from functools import wraps
from typing import Any

from django.contrib import admin
from django.http import HttpRequest, HttpResponseBadRequest
from django.urls import include, path

from dashboard.common.ids import ID_PATTERN
from dashboard.site.concurrent_edits import ConcurrentEditAdmin

ID = re.compile(ID_PATTERN)
SECTIONS = {
    "Sources": ["ledger"],
    "Limits": ["limits", "steering", "boosts"],
    "Retention": ["retention"],
    "Alerts": ["alerts"],
    "People, teams, tokens and changes": ["auth", "access", "admin"],
}
# These pages keep their released addresses, which Django would make from their models' names.
RELEASED_PATHS = {"alerts/alertrule/": "alerts/rule/", "retention/retentionrule/": "retention/rule/"}


class Site(admin.AdminSite):
    site_header = site_title = "whywait admin"
    index_title = "Settings"

    def register(self, model_or_iterable: Any, admin_class: Any = None, **options: Any) -> None:
        base = admin_class or admin.ModelAdmin
        guarded = type(base.__name__, (ConcurrentEditAdmin, base), {"__module__": base.__module__})
        super().register(model_or_iterable, guarded, **options)

    def admin_view(self, view: Any, cacheable: bool = False) -> Any:
        """Answers 400 to a bad row id. Django passes ids to the database unchecked, and SQLite fails on a large one."""

        @wraps(view)
        def checked(request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
            if all(map(ID.fullmatch, request.POST.getlist(admin.helpers.ACTION_CHECKBOX_NAME))):
                with suppress(OverflowError):
                    return view(request, *args, **kwargs)
            return HttpResponseBadRequest("An id in the request is not a number, or is too large.")

        return super().admin_view(checked, cacheable)

    def get_urls(self) -> list[Any]:
        urls: list[Any] = super().get_urls()
        return [
            path(route, include(url.url_patterns)) if (route := RELEASED_PATHS.get(str(url.pattern))) else url
            for url in urls
        ]

    def get_app_list(self, request: HttpRequest, app_label: str | None = None) -> list[Any]:
        """Groups the admin's index by what an operator comes for, and not by app."""
        apps = {app["app_label"]: app for app in super().get_app_list(request, app_label)}
        sections = ((name, [apps[label] for label in labels if label in apps]) for name, labels in SECTIONS.items())
        return [
            found[0] | {"name": name, "models": [model for app in found for model in app["models"]]}
            for name, found in sections
            if found
        ]
