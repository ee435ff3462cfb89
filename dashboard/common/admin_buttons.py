"""Routes the admin's own buttons. Django checks only `is_staff` for a view that it did not write itself."""

from collections.abc import Callable
from typing import Any

from django.contrib import admin
from django.contrib.auth.decorators import permission_required
from django.http import HttpResponse
from django.urls import URLPattern, path
from django.views.decorators.http import require_POST


def change_permission(model_admin: admin.ModelAdmin[Any]) -> str:
    return f"{model_admin.opts.app_label}.change_{model_admin.opts.model_name}"


def button_route(model_admin: admin.ModelAdmin[Any], name: str, view: Callable[..., HttpResponse]) -> URLPattern:
    """Returns the route for a button that posts an action on one object, which needs the permission to change it."""
    permitted = permission_required(change_permission(model_admin), raise_exception=True)(require_POST(view))
    route_name = f"{model_admin.opts.app_label}_{model_admin.opts.model_name}_{name}"
    return path(f"<int:pk>/{name}/", model_admin.admin_site.admin_view(permitted), name=route_name)
