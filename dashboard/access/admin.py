"""Manages people, teams and API tokens in the admin, and lists the changes that were made there."""

from datetime import datetime
from typing import Any, TypeVar

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.models import LogEntry
from django.contrib.admin.utils import unquote
from django.contrib.auth import admin as auth_admin
from django.contrib.auth.forms import AdminPasswordChangeForm, AdminUserCreationForm, UserChangeForm
from django.contrib.auth.models import Group, Permission, User
from django.core.exceptions import PermissionDenied
from django.db.models import Model, Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from django.utils.text import capfirst

from dashboard.access import history, rights, setup
from dashboard.access.models import GROUP_PLACEHOLDER, MOST_GRANTS, Grant, Team, TeamMember, Token
from dashboard.common import live
from dashboard.common.read_only_admin import ReadOnlyAdmin
from dashboard.common.secret_page import secret_page
from dashboard.common.viewer import TokenScope
from dashboard.wording import listed

admin.site.unregister([Group, User])

M = TypeVar("M", bound=Model)
TEAM_MEMBER, VIEWER, LOG_READER, OPERATOR = "Team member", "Viewer", "Viewer with logs", "Operator"


class RightsAdmin(admin.ModelAdmin[M]):
    """Tells the open pages of each change, so that they check their readers' rights."""

    def save_related(self, request: HttpRequest, form: Any, formsets: Any, change: bool) -> None:
        super().save_related(request, form, formsets, change)
        live.publish(rights.RIGHTS_TOPIC)

    def delete_model(self, request: HttpRequest, obj: M) -> None:
        super().delete_model(request, obj)
        live.publish(rights.RIGHTS_TOPIC)

    def delete_queryset(self, request: HttpRequest, queryset: QuerySet[M]) -> None:
        super().delete_queryset(request, queryset)
        live.publish(rights.RIGHTS_TOPIC)


def role_of(user: User) -> str:
    if user.is_superuser:
        return OPERATOR
    if hasattr(user, "team_member"):
        return TEAM_MEMBER
    return LOG_READER if user.pk and user.user_permissions.filter(codename="read_logs").exists() else VIEWER


def role_field() -> forms.Field:
    return forms.ChoiceField(
        choices=[(role, role) for role in (TEAM_MEMBER, VIEWER, LOG_READER, OPERATOR)],
        initial=VIEWER,
        widget=forms.RadioSelect,
        help_text="Team members see only the work of their teams. Viewers see all work. "
        "Operators also read logs and change anything.",
    )


def teams_field() -> forms.Field:
    return forms.ModelMultipleChoiceField(
        Team.objects.all(),
        required=False,
        help_text="These decide what a team member sees, together with the teams of their groups.",
    )


class NewPersonForm(AdminUserCreationForm[User]):
    role = role_field()
    teams = teams_field()


class PersonForm(UserChangeForm[User]):
    role = role_field()
    teams = teams_field()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial["role"] = role_of(self.instance)
        self.initial["teams"] = list(Team.objects.filter(members=self.instance))

    def clean(self) -> None:
        super().clean()
        stays = self.cleaned_data.get("role") == OPERATOR and self.cleaned_data.get("is_active")
        if not stays and list(setup.local_operators()[:2]) == [self.instance]:
            raise forms.ValidationError("This is the only operator with a local account. Make another one first.")


class SignedOnPersonForm(forms.ModelForm[User]):
    """Has no password and no role, because the identity provider decides both."""

    teams = teams_field()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial["teams"] = list(self.instance.teams.all())


class NewPasswordForm(AdminPasswordChangeForm):  # type: ignore[type-arg]
    def clean(self) -> None:
        super().clean()
        if self.user.is_superuser and not self.cleaned_data["set_usable_password"]:
            self.add_error("usable_password", "An operator needs a password. Give them another role first.")


def signs_on(user: object) -> bool:
    return hasattr(user, "identity")


@admin.register(User)
class PersonAdmin(RightsAdmin[User], auth_admin.UserAdmin[User]):
    form, add_form, change_password_form = PersonForm, NewPersonForm, NewPasswordForm
    fieldsets = [(None, {"fields": ["username", "password", "role", "teams", "is_active"]})]
    add_fieldsets = [(None, {"fields": ["username", "password1", "password2", "role", "teams"]})]
    list_display = ["username", "role", "is_active", "last_login"]
    list_filter = ["is_active", "teams"]
    list_select_related = ["team_member"]
    deleted_history = "Their role and their way of signing in. The history of their changes is kept."

    def role(self, user: User) -> str:
        return role_of(user)

    @admin.display(description="Known as")
    def known_as(self, user: User) -> str:
        return str(user.identity)

    @admin.display(description="Groups at the latest sign-in")
    def latest_groups(self, user: User) -> str:
        return ", ".join(user.team_member.groups)

    def get_queryset(self, request: HttpRequest) -> QuerySet[User]:
        return super().get_queryset(request).exclude(history.STAND_INS)

    def get_readonly_fields(self, request: HttpRequest, obj: User | None = None) -> list[str]:
        return ["known_as", "latest_groups", "role"] if signs_on(obj) else []

    def get_fieldsets(self, request: HttpRequest, obj: User | None = None) -> Any:
        if signs_on(obj):
            return [(None, {"fields": ["username", *self.get_readonly_fields(request, obj), "teams", "is_active"]})]
        return super().get_fieldsets(request, obj)

    def get_form(self, request: HttpRequest, obj: User | None = None, change: bool = False, **options: Any) -> Any:
        options |= {"form": SignedOnPersonForm} if signs_on(obj) else {}
        return super().get_form(request, obj, change=change, **options)

    def user_change_password(self, request: HttpRequest, id: str, form_url: str = "") -> HttpResponse:
        # With a password, the person could go on signing in after the identity provider had dropped them.
        if signs_on(self.get_object(request, unquote(id))):
            raise PermissionDenied
        return super().user_change_password(request, id, form_url)

    def has_delete_permission(self, request: HttpRequest, obj: User | None = None) -> bool:
        # A local operator can be deleted only by another one, so one always remains and the setup link stays closed.
        if obj and obj.is_superuser and not signs_on(obj) and signs_on(request.user):
            return False
        return obj != request.user and super().has_delete_permission(request, obj)

    def save_model(self, request: HttpRequest, obj: User, form: forms.Form, change: bool) -> None:
        if signs_on(obj):
            obj.save(update_fields=["username", "is_active"])
            obj.teams.set(form.cleaned_data["teams"])
            return
        role = form.cleaned_data["role"]
        obj.is_staff = obj.is_superuser = role == OPERATOR
        obj.save()
        obj.user_permissions.set(Permission.objects.filter(codename="read_logs") if role == LOG_READER else [])
        obj.teams.set(form.cleaned_data["teams"])
        if role == TEAM_MEMBER:
            TeamMember.objects.get_or_create(user=obj)
            if not form.cleaned_data["teams"]:
                messages.warning(request, f"{obj} is in no team, and will see no work until added to one.")
        elif role != OPERATOR:
            TeamMember.objects.filter(user=obj).delete()
            if form.cleaned_data["teams"]:
                messages.warning(request, f"{obj} will see all work, whatever their teams, as a {role}.")

    def delete_model(self, request: HttpRequest, obj: User) -> None:
        history.keep_changes_of(obj)
        super().delete_model(request, obj)

    def delete_queryset(self, request: HttpRequest, queryset: QuerySet[User]) -> None:
        for person in queryset:
            history.keep_changes_of(person)
        super().delete_queryset(request, queryset)


class LinesField(forms.CharField):
    """Edits a list of names as one name to a line."""

    widget = forms.Textarea({"rows": 3})

    def prepare_value(self, value: Any) -> Any:
        return "\n".join(value) if isinstance(value, list) else value

    def clean(self, value: Any) -> list[str]:
        return list(dict.fromkeys(filter(None, map(str.strip, super().clean(value).splitlines()))))

    def has_changed(self, initial: Any, data: Any) -> bool:
        return (self.prepare_value(initial) or "").split() != (data or "").split()


class TeamForm(forms.ModelForm[Team]):
    groups = LinesField(
        required=False,
        help_text="The identity provider's groups whose people are in this team, one to a line. "
        "To grant every group the namespace of its own name, enter * here and grant the namespace {group}.",
    )


class GrantInline(admin.TabularInline[Grant, Team]):
    model = Grant
    extra = 1
    max_num = MOST_GRANTS


@admin.register(Team)
class TeamAdmin(RightsAdmin[Team]):
    form = TeamForm
    fields = ["name", "groups", "members"]
    filter_horizontal = ["members"]
    inlines = [GrantInline]
    list_display = ["name", "granted", "for_groups"]
    search_fields = ["name"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Team]:
        return super().get_queryset(request).prefetch_related("grants__source")

    def formfield_for_manytomany(self, db_field: Any, request: HttpRequest, **options: Any) -> Any:
        if db_field.name == "members":
            options["queryset"] = User.objects.exclude(history.STAND_INS).order_by("username")
        return super().formfield_for_manytomany(db_field, request, **options)

    def granted(self, team: Team) -> str:
        return listed([str(grant) for grant in team.grants.all()], 10) or "Nothing yet"

    def for_groups(self, team: Team) -> str:
        return listed(team.groups, 10)

    def save_related(self, request: HttpRequest, form: Any, formsets: Any, change: bool) -> None:
        super().save_related(request, form, formsets, change)
        if names := [person.username for person in form.instance.members.filter(team_member=None, is_superuser=False)]:
            messages.warning(request, f"{listed(names)} will see all work until given the role {TEAM_MEMBER}.")
        if not (grants := form.instance.grants).exists():
            messages.warning(request, f"{form.instance} is granted no namespace, so it sees no work yet.")
        elif not form.instance.groups and grants.filter(namespace__contains=GROUP_PLACEHOLDER).exists():
            messages.warning(request, f"{GROUP_PLACEHOLDER} grants nothing until the team lists a group.")


class TokenForm(forms.ModelForm[Token]):
    scopes = forms.MultipleChoiceField(choices=TokenScope.choices, widget=forms.CheckboxSelectMultiple)

    def clean_expires_at(self) -> datetime | None:
        """An existing token may be given a past time, which is how it is ended without being deleted."""
        expires_at: datetime | None = self.cleaned_data["expires_at"]
        if self.instance.pk is None and expires_at and expires_at <= timezone.now():
            raise forms.ValidationError(f"This is in the past. It is now {timezone.now():%Y-%m-%d %H:%M} UTC.")
        return expires_at

    def clean(self) -> None:
        super().clean()
        source = self.cleaned_data.get("source")
        if TokenScope.INGEST in self.cleaned_data.get("scopes", ()) and not (source and source.pushed):
            self.add_error("source", "The ingest scope needs a source of pushed events.")


@admin.register(Token)
class TokenAdmin(admin.ModelAdmin[Token]):
    form = TokenForm
    list_display = ["name", "may", "source", "team", "owner", "last_used_at", "expires"]
    list_select_related = ["source", "team", "owner"]

    @admin.display(ordering="expires_at")
    def expires(self, token: Token) -> str:
        if token.expires_at is None:
            return "Never"
        return f"{'Expired ' if token.expires_at <= timezone.now() else ''}{token.expires_at:%Y-%m-%d %H:%M} UTC"

    def may(self, token: Token) -> str:
        return ", ".join(token.scopes)

    def save_model(self, request: HttpRequest, obj: Token, form: TokenForm, change: bool) -> None:
        if change:
            obj.save()
        else:
            request.META["whywait.secret"] = rights.mint(obj)
        if obj.expires_at and obj.expires_at <= timezone.now():
            messages.warning(request, f"{obj} has expired, so requests with it are refused.")
        elif obj.team:
            usable = obj.team.grants.exclude(namespace__contains=GROUP_PLACEHOLDER)
            if not (usable.filter(Q(source=None) | Q(source=obj.source)) if obj.source else usable).exists():
                messages.warning(request, f"{obj} sees no work yet, because no grant of {obj.team} applies to it.")

    def response_add(self, request: HttpRequest, obj: Token, post_url_continue: str | None = None) -> HttpResponse:
        return secret_page(self, request, obj, f"Token {obj}", request.META["whywait.secret"])


@admin.register(LogEntry)
class LogEntryAdmin(ReadOnlyAdmin[LogEntry]):
    """Lists who changed what in the admin."""

    list_display = ["action_time", "user", "setting", "change"]
    list_select_related = ["user", "content_type"]
    list_display_links = None

    def setting(self, entry: LogEntry) -> str:
        return f"{capfirst(entry.content_type.name)}: {entry.object_repr}" if entry.content_type else entry.object_repr

    def change(self, entry: LogEntry) -> str:
        return entry.get_change_message() or entry.get_action_flag_display()
