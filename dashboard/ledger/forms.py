"""Builds a source's admin form from the options of its kind."""

from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from django import forms

from dashboard.ledger import encryption
from dashboard.ledger.models import Source
from dashboard.sources.base import Kind, Option, Refused, SourceError

LINE_FREEZES = (
    "While it is off, whywait sees no work start or end, so the line at its gate stops moving. "
    "Set its limits to watch first."
)


class SourceForm(forms.ModelForm[Source]):
    kind: Kind
    options: tuple[Option, ...] = ()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.stored: dict[str, str] = {}
        with suppress(Refused):
            self.stored = encryption.decrypt(self.instance.sealed_options)
        for option in self.options:
            if not option.secret:
                self.initial[option.name] = self.stored.get(option.name, "")
            elif option.name in self.stored:
                self.fields[option.name].widget.attrs["placeholder"] = "Stored. Leave empty to keep it."
        if "enabled" in self.fields and self.kind.gate.applies:
            self.fields["enabled"].help_text += f" {LINE_FREEZES}"
        if "address" in self.fields:
            self.fields["address"].required = True
            self.fields["address"].help_text = "With its scheme and port, as in https://scheduler.example.com:4646"

    @property
    def columns(self) -> list[str]:
        """Names the columns to save. The follower writes the others meanwhile."""
        derived = ["address"] if self.options and self.kind.address_of else []
        return ["sealed_options", *derived, *(self._meta.fields or ())]

    def clean_address(self) -> str:
        address: str = self.cleaned_data["address"].rstrip("/")
        try:
            parts = urlsplit(address)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.query
        except ValueError:
            valid = False
        if not valid:
            raise forms.ValidationError("Give an http:// or https:// address.")
        if "@" in parts.netloc:
            raise forms.ValidationError("Leave the user and password out of the address: it is shown to people.")
        return address

    def clean(self) -> None:
        super().clean()
        if not self.options:
            return
        forget = self.cleaned_data.get("forget_secrets")
        values = {}
        for option in self.options:
            value = self.cleaned_data.get(option.name)
            if not value and option.secret and not forget and option.name in self.stored:
                value = self.stored[option.name]
                # Otherwise whoever may edit the address could have a secret sent to a server of their own.
                if "address" in self.changed_data:
                    self.add_error(option.name, "Enter it again for the new address, or forget the stored secrets.")
            if value:
                values[option.name] = str(value)
        forgotten = forget and not any(option.secret and option.name in values for option in self.options)
        if self.kind.address_of and not (self.errors or forgotten):
            try:
                self.instance.address = Source._meta.get_field("address").clean(self.kind.address_of(values), None)
            except SourceError as error:
                raise forms.ValidationError(str(error)) from None
        self.instance.sealed_options = encryption.encrypt(values)


class SecretText(forms.Textarea):
    """This text area never shows its stored value."""

    def format_value(self, value: object) -> None:
        return None


def field_for(option: Option) -> forms.Field:
    if option.form == "switch":
        return forms.BooleanField(label=option.label, help_text=option.help, required=False)
    widget: forms.Widget
    if option.form == "text":
        widget = (SecretText if option.secret else forms.Textarea)({"rows": 4, "cols": 66})
    elif option.secret:
        widget = forms.PasswordInput({"autocomplete": "new-password", "class": "vTextField"})
    else:
        widget = forms.TextInput({"class": "vTextField"})
    return forms.CharField(label=option.label, help_text=option.help, required=False, widget=widget, max_length=100_000)


def form_for(kind: Kind, source: Source | None) -> type[SourceForm]:
    followed = source.followed if source else kind.follow is not None
    from_environment = bool(source and source.from_environment)
    connects = followed and not from_environment and not kind.simulated
    options = kind.options if connects else ()
    columns = {"name": not from_environment, "address": connects and not kind.address_of, "enabled": followed}
    columns |= {"keep_logs": True, "stale_after": kind.pushed}
    declared: dict[str, Any] = {option.name: field_for(option) for option in options}
    if source and any(option.secret for option in options):
        declared["forget_secrets"] = forms.BooleanField(label="Forget the stored secrets", required=False)
    names = [name for name, shown in columns.items() if shown]
    meta = type("Meta", (), {"model": Source, "fields": names})
    return type("SourceForm", (SourceForm,), {**declared, "Meta": meta, "kind": kind, "options": options})
