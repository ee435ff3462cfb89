"""Tells whether a setting was changed after its admin form was opened, by a digest of what the form showed."""

import json
from typing import Any

from django.contrib import admin
from django.contrib.admin.utils import flatten_fieldsets
from django.db.models import Model
from django.forms import BaseForm
from django.http import HttpRequest
from django.utils.crypto import salted_hmac

VERSION = "form_version"


def shown_values(form: BaseForm) -> list[Any]:
    """Returns the values of an unbound form. A multiple choice comes from the database in no particular order."""
    values = (field.value() for field in form)
    return [sorted(map(str, value)) if isinstance(value, list) else value for value in values]


def version_of(page: admin.ModelAdmin[Any], request: HttpRequest, row: Model) -> str:
    """Leaves out the columns that the form does not edit, since whywait itself writes some of them all the time."""
    form = page.get_form(request, row, change=True, fields=flatten_fieldsets(page.get_fieldsets(request, row)))
    inlines = [formset(instance=row).initial_forms for formset, _ in page.get_formsets_with_inlines(request, row)]
    shown = [shown_values(each) for forms in ([form(instance=row)], *inlines) for each in forms]
    secrets = [getattr(row, field.name) for field in row._meta.fields if field.name.startswith("sealed_")]
    return salted_hmac(VERSION, json.dumps([shown, secrets], default=str), algorithm="sha256").hexdigest()


def is_outdated(request: HttpRequest, current: str) -> bool:
    """A script that posts no version is never outdated."""
    return request.POST.get(VERSION) not in (None, "", current)
