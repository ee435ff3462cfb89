"""Reads and writes a source's settings as plain values, through the same form as the admin."""

from collections.abc import Mapping
from typing import Any

from django import forms
from django.core.exceptions import ValidationError

from dashboard.common import live
from dashboard.ledger.forms import SourceForm, form_for
from dashboard.ledger.models import Source


def form_class(source: Source) -> type[SourceForm]:
    return form_for(source.connector, source if source.pk else None)


def defaults(source: Source) -> dict[str, Any]:
    """Returns the settings that this source has, each with the value that it would have in a new source."""
    return {
        name: bool(field.initial) if isinstance(field, forms.BooleanField) else field.initial
        for name, field in form_class(source).base_fields.items()
        if name != "forget_secrets"
    }


def values(source: Source) -> dict[str, Any]:
    """Returns the source's settings, with its secrets in the clear."""
    form = form_class(source)(instance=source)
    stored = {**form.initial, **form.stored}
    return {
        name: bool(stored.get(name)) if isinstance(default, bool) else stored.get(name, default)
        for name, default in defaults(source).items()
    }


def save(source: Source, given: Mapping[str, Any]) -> Source:
    """Validates and stores all of a source's settings. A secret that is not among them is forgotten."""
    form = form_class(source)({**given, "forget_secrets": True}, instance=source)
    if not form.is_valid():
        raise ValidationError({name: list(errors) for name, errors in form.errors.as_data().items()})
    source.save(update_fields=form.columns if source.pk else None)
    live.publish("sources")
    return source
