"""Makes a setting of every kind, and fills in the admin's forms."""

import re

from django.contrib import admin
from django.contrib.auth.models import User
from django.urls import reverse

from dashboard.boosts.models import Maximum
from dashboard.common.read_only_admin import ReadOnlyAdmin
from dashboard.ledger.models import AutoscaledPool, Source
from dashboard.retention import log_tails
from dashboard.steering.models import Steering

# Each resource has a body that creates one, and changes to two different fields.
RESOURCES = {
    "limits": ({"source": "ci", "kind": "active", "per": "node", "max": 1}, {"max": 7}, {"mode": "watch"}),
    "retention": ({"keep_failed_for": 86400}, {"keep_failed_for": 99999}, {"job": "build"}),
    "alert-rules": ({"name": "r", "kind": "failures", "threshold": 0}, {"name": "s"}, {"enabled": False}),
    "silences": ({"duration": 600}, {"comment": "moving"}, {"job": "build"}),
    "webhooks": ({"name": "w", "url": "https://hooks.example/"}, {"name": "x"}, {"enabled": False}),
    "teams": ({"name": "t", "grants": [{"namespace": "shop"}]}, {"name": "u"}, {"groups": ["ops"]}),
}
EDITABLE = [model for model, page in admin.site._registry.items() if not isinstance(page, ReadOnlyAdmin)]


def create(api, route):
    return f"/api/v1/{route}/{api.post(f'/api/v1/{route}/', RESOURCES[route][0], 'application/json').json()['id']}/"


def one_of_each(api):
    """Returns a row of every model that the admin edits. It needs the fixtures `operator` and `source`."""
    for route in RESOURCES:
        create(api, route)
    nomad = Source.objects.create(name="nomad", kind="nomad", address="http://127.0.0.1:1")
    Maximum.objects.create(source=nomad)
    Steering.objects.create(source=nomad)
    AutoscaledPool.objects.create(source=nomad, pool="gpu", node_within=60)
    User.objects.create_user("ann")
    log_tails.allowance().save()
    return {model: model.objects.latest("pk") for model in EDITABLE}


def fields_of(page):
    """Returns what a browser would post from a page of the admin."""
    forms = [page.context["adminform"].form]
    for inline in page.context["inline_admin_formsets"]:
        forms += [inline.formset.management_form, *inline.formset.initial_forms]
    typed = {"form_version": version_in(page)}
    for field in (field for form in forms for field in form):
        if field.value() is not None and field.value() is not False:
            if field.widget_type.endswith("splitdatetime"):
                parts = [f"{field.html_name}_0", f"{field.html_name}_1"]
                typed |= zip(parts, map(str, field.field.widget.decompress(field.value())), strict=True)
            else:
                typed[field.html_name] = field.value()
    return typed


def version_in(page):
    return re.search(r'name="form_version" value="(\w+)"', page.text)[1]


def open_form(operator, row):
    path = reverse(f"admin:{row._meta.app_label}_{row._meta.model_name}_change", args=[row.pk])
    return path, fields_of(operator.get(path))
