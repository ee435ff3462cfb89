from typing import Any

from django.contrib import admin
from django.http import HttpRequest

SECTIONS = {
    "Sources": ["ledger"],
    "Limits": ["limits", "steering", "boosts"],
    "Retention": ["retention"],
    "Alerts": ["alerts"],
    "People, tokens and changes": ["auth", "access", "admin"],
}


class Site(admin.AdminSite):
    site_header = site_title = "whywait admin"
    index_title = "Settings"

    def get_app_list(self, request: HttpRequest, app_label: str | None = None) -> list[Any]:
        """Grouped by what an operator comes for, rather than by app."""
        apps = {app["app_label"]: app for app in super().get_app_list(request, app_label)}
        sections = ((name, [apps[label] for label in labels if label in apps]) for name, labels in SECTIONS.items())
        return [
            found[0] | {"name": name, "models": [model for app in found for model in app["models"]]}
            for name, found in sections
            if found
        ]
