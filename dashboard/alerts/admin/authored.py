from typing import Any, TypeVar

from django.contrib import admin
from django.http import HttpRequest

from dashboard.alerts.models import AlertRule, Silence, Webhook
from dashboard.common import live

M = TypeVar("M", AlertRule, Silence, Webhook)


class AuthoredAdmin(admin.ModelAdmin[M]):
    """Records who last saved each object."""

    readonly_fields = ["changed_by"]

    def save_model(self, request: HttpRequest, obj: M, form: Any, change: bool) -> None:
        obj.changed_by = request.user.get_username()
        obj.save()
        live.publish("alerts")
