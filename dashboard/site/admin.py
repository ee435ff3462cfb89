"""Groups the admin's pages by subject, keeps their addresses stable, and gives them all the same safeguards."""

import re
from contextlib import suppress
from functools import wraps
from typing import Any

from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponseBadRequest
from django.urls import include, path

from dashboard.access.sent_forms import once
from dashboard.common.ids import ID_PATTERN
from dashboard.site.concurrent_edits import ConcurrentEditAdmin
from dashboard.site.deletion_lists import DeletionListAdmin
from dashboard.site.unknown_names import UnknownNameAdmin

ID = re.compile(ID_PATTERN)
SECTIONS = {
    "Sources": ["ledger"],
    "Limits": ["limits", "steering", "boosts"],
    "Retention": ["retention"],
    "Alerts": ["alerts"],
    "People, teams, tokens and changes": ["auth", "access", "admin"],
}
# The pages of a section are listed in this order.
PURPOSES = {
    "ledger.Source": "The schedulers that whywait follows, and those that push events to it.",
    "ledger.AutoscaledPool": "Pools that grow by themselves, so that a wait for a node is expected to clear.",
    "limits.Limit": "How much may start or run at once.",
    "limits.Change": "Who changed a limit or freed a slot.",
    "steering.Steering": "Marks busy nodes, so that new work prefers others.",
    "boosts.Maximum": "How much extra CPU a starting task may get.",
    "retention.RetentionRule": "How long failures are kept.",
    "retention.LogAllowance": "How much room the logs of failures may take.",
    "retention.Sweep": "What was deleted for its age, and when.",
    "alerts.AlertRule": "When to raise an alert, and whom to tell.",
    "alerts.Webhook": "Where alerts are sent.",
    "alerts.Silence": "Mutes alerts for a while.",
    "alerts.Delivery": "Each message that was sent, with its reply.",
    "auth.User": "Who may sign in, and with which role.",
    "access.Team": "Which namespaces each group of people sees.",
    "access.Token": "Lets scripts and clients use the API.",
    "admin.LogEntry": "Who changed which setting.",
}
# These pages keep their released addresses, which Django would make from their models' names.
RELEASED_PATHS = {"alerts/alertrule/": "alerts/rule/", "retention/retentionrule/": "retention/rule/"}


def rank(model: dict[str, Any]) -> int:
    label: str = model["model"]._meta.label
    return [*PURPOSES, label].index(label)


class Site(admin.AdminSite):
    site_header = site_title = "whywait admin"
    index_title = "Settings"

    def register(self, model_or_iterable: Any, admin_class: Any = None, **options: Any) -> None:
        # The lock goes around all that a model's admin does, and that admin may add to the list of deletions.
        bases = (ConcurrentEditAdmin, UnknownNameAdmin, admin_class, DeletionListAdmin)
        guarded = type(admin_class.__name__, bases, {"__module__": admin_class.__module__})
        super().register(model_or_iterable, guarded, **options)

    def admin_view(self, view: Any, cacheable: bool = False) -> Any:
        """Answers 400 to a bad row id. Django passes ids to the database unchecked, and SQLite fails on a large one."""

        @wraps(view)
        def checked(request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
            if all(map(ID.fullmatch, request.POST.getlist(admin.helpers.ACTION_CHECKBOX_NAME))):
                with suppress(OverflowError):
                    return once(view)(request, *args, **kwargs)
            return HttpResponseBadRequest("An id in the request is not a number, or is too large.")

        for_operators = super().admin_view(checked, cacheable)

        @wraps(for_operators)
        def refusing(request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
            # Django would ask a person who is already signed in to sign in.
            if request.user.is_authenticated and not self.has_permission(request):
                raise PermissionDenied
            return for_operators(request, *args, **kwargs)

        return refusing

    def get_urls(self) -> list[Any]:
        urls: list[Any] = super().get_urls()
        return [
            path(route, include(url.url_patterns)) if (route := RELEASED_PATHS.get(str(url.pattern))) else url
            for url in urls
        ]

    def get_app_list(self, request: HttpRequest, app_label: str | None = None) -> list[Any]:
        """Groups the admin's index by what an operator comes for, and not by app."""
        apps = {app["app_label"]: app for app in super().get_app_list(request, app_label)}
        for model in (model for app in apps.values() for model in app["models"]):
            model["purpose"] = PURPOSES.get(model["model"]._meta.label, "")
        sections = ((name, [apps[label] for label in labels if label in apps]) for name, labels in SECTIONS.items())
        return [
            found[0] | {"name": name, "models": sorted((model for app in found for model in app["models"]), key=rank)}
            for name, found in sections
            if found
        ]
