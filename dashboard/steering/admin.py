from typing import Any

from django import forms
from django.contrib import admin
from django.db.models import Q, QuerySet
from django.http import HttpRequest

from dashboard.ledger.models import Source
from dashboard.sources.kinds import KINDS
from dashboard.steering.marking import lines_of
from dashboard.steering.models import Steering

ABOUT = (
    "whywait marks a node that has a lasting line at the gate, and jobs that went through "
    "<code>whywait inject --avoid-busy</code> then prefer other nodes. A marked node is still used when no other fits."
)


class SteeringForm(forms.ModelForm[Steering]):
    token = forms.CharField(
        required=False,
        max_length=10_000,
        widget=forms.PasswordInput({"autocomplete": "new-password", "class": "vTextField"}),
        help_text="An ACL token with node:write, used for nothing else: that right can also drain nodes. "
        "It is stored encrypted and never shown again. A cluster without ACLs needs none.",
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.instance.sealed_token:
            self.fields["token"].widget.attrs["placeholder"] = "Stored. Leave empty to keep it."
        if isinstance(choice := self.fields.get("source"), forms.ModelChoiceField):
            kinds = [kind.name for kind in KINDS.values() if kind.mark_busy]
            choice.queryset = Source.objects.filter(kind__in=kinds, frozen_at=None)
            choice.help_text = "Only a followed source whose scheduler can be steered is listed."

    def clean_token(self) -> str:
        token: str = self.cleaned_data["token"]
        if not (token.isascii() and token.isprintable()) or " " in token:
            raise forms.ValidationError("Give the token's Secret ID alone. This holds a character that no token has.")
        return token


@admin.register(Steering)
class SteeringAdmin(admin.ModelAdmin[Steering]):
    form = SteeringForm
    list_display = ["source", "enabled", "marked_nodes", "trouble"]

    def get_fieldsets(self, request: HttpRequest, obj: Steering | None = None) -> Any:
        fields = ["source", "enabled", "token", "mark_after", "clear_after"]
        return [(None, {"fields": [*fields, "marked_nodes", "trouble"] if obj else fields, "description": ABOUT})]

    def get_readonly_fields(self, request: HttpRequest, obj: Steering | None = None) -> list[str]:
        return ["source", "marked_nodes", "trouble"] if obj else []

    def marked_nodes(self, steering: Steering) -> int:
        return lines_of(steering).filter(Q(busy=True, told=True) | Q(busy=False, told=False)).count()

    def trouble(self, steering: Steering) -> str:
        if steering.source.stale:
            return "Paused while the source is stale. Marks stay as they are."
        line = lines_of(steering).exclude(problem="").select_related("node").first()
        return steering.problem or (f"{line.node}: {line.problem}" if line else "None")

    def save_model(self, request: HttpRequest, obj: Steering, form: SteeringForm, change: bool) -> None:
        if form.cleaned_data["token"]:
            obj.keep_token(form.cleaned_data["token"])
        # The steering task may be writing the other columns.
        obj.save(update_fields=["enabled", "sealed_token", "mark_after", "clear_after"] if change else None)

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> tuple[Any, dict[str, int], set[str], list[str]]:
        """Refuses the deletion while nodes are marked, because nothing could clear the marks without the token."""
        deleted, counts, needed, protected = super().get_deleted_objects(objs, request)
        marks = [
            f"Busy marks on nodes of {steering.source}. Turn steering off, which clears them, and then delete it."
            for steering in objs
            if self.marked_nodes(steering) and not steering.source.stale and not steering.problem
        ]
        return deleted, counts, needed, [*protected, *marks]

    def delete_model(self, request: HttpRequest, obj: Steering) -> None:
        lines_of(obj).delete()
        obj.delete()

    def delete_queryset(self, request: HttpRequest, queryset: QuerySet[Steering]) -> None:
        for steering in queryset:
            self.delete_model(request, steering)
