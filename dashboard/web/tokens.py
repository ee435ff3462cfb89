"""Serves the page on which people make and revoke their own read tokens."""

import secrets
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
from dashboard.web.pages import signed_in_viewer
from dashboard.wording import counted

FORM_KEY = "token_form"
ALREADY_SENT = "That form was already used, so no new token was made. If you did not copy a secret, revoke its token."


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
def tokens(request: HttpRequest) -> HttpResponse:
    owner, viewer = cast(User, request.user), signed_in_viewer(request)
    form, secret = PersonalTokenForm(request.POST if request.method == "POST" else None), ""
    # The secret is shown in the answer to the POST, so that it is never stored. A reload repeats that POST.
    if form.is_bound and request.POST.get(FORM_KEY, "") != request.session.get(FORM_KEY):
        messages.info(request, ALREADY_SENT)
        return redirect("tokens")
    if form.is_valid():
        asked = form.cleaned_data
        try:
            secret = personal_tokens.create(owner, asked["name"], asked["days"], asked["logs"] and viewer.some_logs)
        except forms.ValidationError as error:
            form.add_error(None, error)
        else:
            form = PersonalTokenForm()
            del request.session[FORM_KEY]
    context: dict[str, Any] = {
        "viewer": viewer,
        "form": form,
        "form_key": request.session.setdefault(FORM_KEY, secrets.token_urlsafe()),
        "secret": secret,
        "tokens": personal_tokens.tokens_of(owner),
        "work_until": rights.groups_trusted_until(owner),
        "now": timezone.now(),
        "address": settings.PUBLIC_URL or request.build_absolute_uri("/").rstrip("/"),
    }
    return render(request, "access/tokens.html", context)


@require_POST
def revoke(request: HttpRequest, pk: int) -> HttpResponse:
    if not request.user.is_authenticated:
        return redirect_to_login(reverse("tokens"))
    messages.success(request, f"The token {personal_tokens.revoke(request.user, pk)} is revoked.")
    return redirect("tokens")


urlpatterns = [path("tokens/", tokens, name="tokens"), path("tokens/<id:pk>/revoke/", revoke, name="revoke-token")]
