"""Serves the Limits page, and its buttons that free a slot and let a waiter through."""

from django.contrib import messages
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import path
from django.utils.http import url_has_allowed_host_and_scheme

from dashboard.limits import operator_actions, queries
from dashboard.web.accounts import operator_action
from dashboard.web.pages import Context, PageRequest, live_page, signed_in_viewer


@live_page("limits", "limits", "ledger", filters=("source", "q"))
def limits(request: PageRequest) -> Context:
    return queries.gate_overview(request.viewer, request.chosen_sources, request.text("q"), request.page())._asdict()


def redirect_back(request: HttpRequest) -> HttpResponse:
    came_from = request.headers.get("Referer", "")
    return HttpResponseRedirect(
        came_from if url_has_allowed_host_and_scheme(came_from, request.get_host()) else "/limits/"
    )


@operator_action
def free(request: HttpRequest, pk: int) -> HttpResponse:
    ticket = queries.find_ticket(signed_in_viewer(request), pk)
    if not (ticket and operator_actions.free(ticket, request.user.get_username())):
        messages.error(request, "That slot is free already.")
    return redirect_back(request)


@operator_action
def let_through(request: HttpRequest, pk: int) -> HttpResponse:
    ticket = queries.find_ticket(signed_in_viewer(request), pk)
    if not (ticket and operator_actions.let_through(ticket, request.user.get_username())):
        messages.error(request, "It was not let through: it has left the line, or its pool has no ready node.")
    return redirect_back(request)


urlpatterns = [
    path("limits/", limits, name="limits"),
    path("limits/tickets/<id:pk>/free/", free, name="free-slot"),
    path("limits/tickets/<id:pk>/let-through/", let_through, name="let-through"),
]
