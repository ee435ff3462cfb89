"""Signs people in, changes passwords, creates the first operator, and adds or removes the demo."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from django.conf import settings
from django.contrib import auth, messages
from django.contrib.auth.forms import PasswordChangeForm, UserCreationForm
from django.contrib.auth.models import User
from django.contrib.auth.views import LoginView, PasswordChangeView, redirect_to_login
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.shortcuts import redirect, render
from django.urls import reverse
from django.utils.decorators import method_decorator
from django.views.decorators.http import require_POST

from dashboard.access import setup
from dashboard.access.sent_forms import once
from dashboard.common.viewer import Viewer
from dashboard.ledger import deletion, sources
from dashboard.ledger.dependent_settings import takes_settings_along
from dashboard.ledger.queries.sources import all_sources
from dashboard.web.pages import signed_in_viewer

View = Callable[..., HttpResponse]


class SignIn(LoginView):
    template_name = "access/login.html"

    def get(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        if not request.user.is_authenticated:
            return super().get(request, *args, **kwargs)
        return HttpResponseRedirect(self.get_success_url())

    def get_context_data(self, **context: Any) -> dict[str, Any]:
        # Sign-on must begin at the public address, because the session's cookie has to reach the callback there.
        sign_on_url = settings.PUBLIC_URL + reverse("sign-on") if settings.OIDC.issuer else ""
        return super().get_context_data(has_operator=setup.has_operator(), sign_on_url=sign_on_url, **context)


@method_decorator(once, "post")
class ChangePassword(PasswordChangeView):
    template_name = "access/password.html"
    success_url = "/"

    def form_valid(self, form: PasswordChangeForm) -> HttpResponse:
        messages.success(self.request, "Your password is changed, and your other browsers are signed out.")
        return super().form_valid(form)


def button_action(view: View, allowed: Callable[[Viewer], bool]) -> View:
    """Lets only an allowed person's POST through to the view of a button that changes something."""

    @require_POST
    @wraps(view)
    def guarded(request: HttpRequest, **arguments: object) -> HttpResponse:
        if not request.user.is_authenticated:
            return redirect_to_login("/")
        if not allowed(signed_in_viewer(request)):
            raise PermissionDenied
        return view(request, **arguments)

    return guarded


def operator_action(view: View) -> View:
    return button_action(view, lambda viewer: viewer.operator)


def team_action(view: View) -> View:
    """Also lets team members through. The view must find its row with a query function, which hides other teams'."""
    return button_action(view, lambda viewer: viewer.manages_work)


def first_operator(request: HttpRequest, key: str) -> HttpResponse:
    if not setup.is_open(key):
        return render(request, "access/link_used.html", status=404)
    form: UserCreationForm[User] = UserCreationForm(request.POST or None)
    if not form.is_valid():
        return render(request, "access/setup.html", {"form": form})
    user = form.save(commit=False)
    if not setup.make_first(user):
        return render(request, "access/link_used.html", status=404)
    auth.login(request, user, "django.contrib.auth.backends.ModelBackend")
    return redirect("waiting")


@operator_action
def add_demo(request: HttpRequest) -> HttpResponse:
    try:
        sources.add_demo()
    except sources.NameTaken as error:
        messages.error(request, str(error))
    return redirect("waiting")


@operator_action
def remove_demo(request: HttpRequest) -> HttpResponse:
    """Nothing in the demo is real, so this asks first only if settings would go with it."""
    for source in all_sources(signed_in_viewer(request)):
        if source.connector.simulated:
            if takes_settings_along(source):
                return redirect("admin:ledger_source_delete", source.pk)
            deletion.delete_source(source.pk)
    return redirect("waiting")
