"""Shows a new secret in the answer to the POST that made it, so that it need not be kept for a later request."""

from typing import Any

from django.contrib import admin
from django.contrib.admin.options import IS_POPUP_VAR
from django.db.models import Model
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.urls import reverse


def secret_page(page: admin.ModelAdmin[Any], request: HttpRequest, row: Model, title: str, secret: str) -> HttpResponse:
    route = f"admin:{page.opts.app_label}_{page.opts.model_name}"
    if "_addanother" in request.POST:
        back = reverse(f"{route}_add")
    elif "_save" in request.POST:
        back = reverse(f"{route}_changelist")
    else:
        back = reverse(f"{route}_change", args=[row.pk])
    context = {"title": title, "secret": secret, "back": back, "row": row, "is_popup": IS_POPUP_VAR in request.POST}
    response = render(request, "admin/secret.html", page.admin_site.each_context(request) | context)
    response["Content-Location"] = back
    return response
