"""Serves the page on which people make and revoke their own read tokens."""

from typing import Any, cast

from django import forms
from django.conf import settings
from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.contrib.auth.models import User
from django.contrib.auth.views import redirect_to_login
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import path, reverse
from django.utils import timezone
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_http_methods, require_POST

from dashboard.access import personal_tokens, rights
from dashboard.access.sent_forms import once
from dashboard.web.pages import signed_in_viewer
from dashboard.wording import counted


class PersonalTokenForm(forms.Form):
    name = forms.CharField(max_length=100, widget=forms.TextInput({"placeholder": "What will use it?"}))
    days = forms.TypedChoiceField(
        label="Expires in",
        choices=[(days, counted(days, "day")) for days in personal_tokens.LIFETIMES_IN_DAYS],
        coerce=int,
        initial=max(personal_tokens.LIFETIMES_IN_DAYS),
    )
    logs = forms.BooleanField(required=False)


@never_cache
@login_required
@require_http_methods(["GET", "HEAD", "POST"])
@once
def tokens(request: HttpRequest) -> HttpResponse:
    owner, viewer = cast(User, request.user), signed_in_viewer(request)
    form, secret = PersonalTokenForm(request.POST if request.method == "POST" else None), ""
    if form.is_valid():
        asked = form.cleaned_data
        try:
            secret = personal_tokens.create(owner, asked["name"], asked["days"], asked["logs"] and viewer.some_logs)
        except forms.ValidationError as error:
            form.add_error(None, error)
        else:
            form = PersonalTokenForm()
    context: dict[str, Any] = {
        "viewer": viewer,
        "form": form,
        "secret": secret,
        "tokens": personal_tokens.tokens_of(owner),
        "work_until": rights.groups_trusted_until(owner),
        "now": timezone.now(),
        "address": settings.PUBLIC_URL or request.build_absolute_uri("/").rstrip("/"),
    }
    response = render(request, "access/tokens.html", context)
    if secret:
        response["Content-Location"] = request.path
    return response


@require_POST
def revoke(request: HttpRequest, pk: int) -> HttpResponse:
    if not request.user.is_authenticated:
        return redirect_to_login(reverse("tokens"))
    return cast(HttpResponse, revoke_own(request, pk))


@once
def revoke_own(request: HttpRequest, pk: int) -> HttpResponse:
    messages.success(request, f"The token {personal_tokens.revoke(cast(User, request.user), pk)} is revoked.")
    return redirect("tokens")


urlpatterns = [path("tokens/", tokens, name="tokens"), path("tokens/<id:pk>/revoke/", revoke, name="revoke-token")]
