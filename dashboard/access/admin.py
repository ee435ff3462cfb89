"""Manages people and API tokens in the admin, and lists the changes that were made there."""

from typing import Any

from django import forms
from django.contrib import admin
from django.contrib.admin.models import LogEntry
from django.contrib.auth import admin as auth_admin
from django.contrib.auth.forms import AdminUserCreationForm, UserChangeForm
from django.contrib.auth.models import Group, Permission, User
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from dashboard.access import rights
from dashboard.access.models import Token
from dashboard.common.read_only_admin import ReadOnlyAdmin
from dashboard.common.viewer import TokenScope

admin.site.unregister([Group, User])

VIEWER, LOG_READER, OPERATOR = "Viewer", "Viewer with logs", "Operator"


def role_of(user: User) -> str:
    if user.is_superuser:
        return OPERATOR
    return LOG_READER if user.pk and user.user_permissions.filter(codename="read_logs").exists() else VIEWER


def role_field() -> forms.Field:
    return forms.ChoiceField(
        choices=[(role, role) for role in (VIEWER, LOG_READER, OPERATOR)],
        initial=VIEWER,
        widget=forms.RadioSelect,
        help_text="Viewers read the pages and the API. Operators also read logs and change anything.",
    )


class NewPersonForm(AdminUserCreationForm[User]):
    role = role_field()


class PersonForm(UserChangeForm[User]):
    role = role_field()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial["role"] = role_of(self.instance)

    def clean(self) -> None:
        super().clean()
        stays = self.cleaned_data.get("role") == OPERATOR and self.cleaned_data.get("is_active")
        others = User.objects.filter(is_superuser=True, is_active=True).exclude(pk=self.instance.pk)
        if not stays and not others.exists():
            raise forms.ValidationError("This is the only operator. Make another one first.")


@admin.register(User)
class PersonAdmin(auth_admin.UserAdmin[User]):
    form, add_form = PersonForm, NewPersonForm
    fieldsets = [(None, {"fields": ["username", "password", "role", "is_active"]})]
    add_fieldsets = [(None, {"fields": ["username", "password1", "password2", "role"]})]
    list_display = ["username", "role", "is_active", "last_login"]
    list_filter = ["is_active"]

    def role(self, user: User) -> str:
        return role_of(user)

    def has_delete_permission(self, request: HttpRequest, obj: User | None = None) -> bool:
        # Nobody may delete themselves, so an operator always remains and the setup link stays closed.
        return obj != request.user and super().has_delete_permission(request, obj)

    def save_model(self, request: HttpRequest, obj: User, form: forms.Form, change: bool) -> None:
        role = form.cleaned_data["role"]
        obj.is_staff = obj.is_superuser = role == OPERATOR
        obj.save()
        obj.user_permissions.set(Permission.objects.filter(codename="read_logs") if role == LOG_READER else [])


class TokenForm(forms.ModelForm[Token]):
    scopes = forms.MultipleChoiceField(choices=TokenScope.choices, widget=forms.CheckboxSelectMultiple)

    def clean(self) -> None:
        super().clean()
        source = self.cleaned_data.get("source")
        if TokenScope.INGEST in self.cleaned_data.get("scopes", ()) and not (source and source.pushed):
            self.add_error("source", "The ingest scope needs a source of pushed events.")


@admin.register(Token)
class TokenAdmin(admin.ModelAdmin[Token]):
    form = TokenForm
    list_display = ["name", "may", "source", "last_used_at", "expires_at"]

    def may(self, token: Token) -> str:
        return ", ".join(token.scopes)

    def save_model(self, request: HttpRequest, obj: Token, form: TokenForm, change: bool) -> None:
        if change:
            obj.save()
        else:
            request.META["whywait.secret"] = rights.mint(obj)

    def response_add(self, request: HttpRequest, obj: Token, post_url_continue: str | None = None) -> HttpResponse:
        # The secret is not shown as a Django message, because those pass through a cookie or the database.
        context = {"title": f"Token {obj}", "secret": request.META["whywait.secret"], "back": "../"}
        return render(request, "admin/secret.html", self.admin_site.each_context(request) | context)


@admin.register(LogEntry)
class LogEntryAdmin(ReadOnlyAdmin[LogEntry]):
    """Lists who changed what in the admin."""

    list_display = ["action_time", "user", "content_type", "object_repr", "change"]
    list_select_related = ["user", "content_type"]
    list_display_links = None

    def change(self, entry: LogEntry) -> str:
        return entry.get_change_message() or entry.get_action_flag_display()
