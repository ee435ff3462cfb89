"""Serves the two steps of single sign-on: leaving for the identity provider, and coming back from it."""

import logging
from collections.abc import Callable
from datetime import timedelta
from functools import wraps

from django.conf import settings
from django.contrib import auth, messages
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.shortcuts import render
from django.urls import path, reverse
from django.utils import timezone
from django.utils.http import url_has_allowed_host_and_scheme
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_GET

from dashboard.access import identities, rights
from dashboard.access.identities import SignOnFailed

log = logging.getLogger(__name__)
Step = Callable[[HttpRequest], HttpResponse]


def sign_on_step(view: Step) -> Step:
    @never_cache
    @require_GET
    @wraps(view)
    def step(request: HttpRequest) -> HttpResponse:
        if not settings.OIDC.issuer:
            raise Http404
        try:
            return view(request)
        except SignOnFailed as failure:
            if failure.status >= 500:
                log.warning("Single sign-on failed: %s %s", failure, failure.detail)
            return render(request, "access/sign_on_failed.html", {"failure": failure}, status=failure.status)

    return step


@sign_on_step
def start(request: HttpRequest) -> HttpResponse:
    from dashboard.access import oidc  # Authlib is slow to import, and most installations never need it.

    next_path = request.GET.get("next", "")
    if not url_has_allowed_host_and_scheme(next_path, None) or not next_path.startswith("/"):
        next_path = "/"
    callback_url = request.build_absolute_uri(settings.PUBLIC_URL + reverse("sign-on-callback"))
    return HttpResponseRedirect(oidc.begin(request, callback_url, next_path))


@sign_on_step
def callback(request: HttpRequest) -> HttpResponse:
    from dashboard.access import oidc

    claims, next_path = oidc.finish(request)
    user = identities.account_for(claims)
    auth.login(request, user, "django.contrib.auth.backends.ModelBackend")
    # A number of seconds would count from the session's latest change, and so could be put off for ever.
    request.session.set_expiry(timezone.now() + timedelta(hours=settings.OIDC.session_hours))
    # Several providers leave the claim out for a person in no group, so this is not a reason to refuse them.
    if claims.groups is None and not rights.of_user(user).grants:
        missing = f"The identity provider sent no “{settings.OIDC.groups_claim}” claim"
        log.warning("%s for %s.", missing, user)
        messages.error(
            request,
            f"{missing}, so whywait knows none of your groups. If you are in some, an operator must have the provider "
            "send them, or set WHYWAIT_OIDC_GROUPS_CLAIM or WHYWAIT_OIDC_SCOPES.",
        )
    return HttpResponseRedirect(next_path)


urlpatterns = [
    path("login/sso/", start, name="sign-on"),
    path("login/sso/callback/", callback, name="sign-on-callback"),
]
