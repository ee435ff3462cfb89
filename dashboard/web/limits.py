"""Serves the Limits page, and the buttons with which an operator overrules the gate."""

from collections.abc import Callable

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import path
from django.utils.http import url_has_allowed_host_and_scheme

from dashboard.follow import node_caps
from dashboard.ledger.queries.nodes import get_node
from dashboard.limits import operator_actions, queries
from dashboard.limits.models import LimitKind, Stage, Ticket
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


def outcome_of(ticket: Ticket | None) -> str:
    """Says what has become of a ticket that a button could not change, as on the second half of a double click."""
    if ticket is None:
        return "whywait no longer has that ticket."
    if ticket.granted_at and not ticket.closed_at:
        return f"{ticket.work} has a slot already."
    return f"The slot of {ticket.work} is free already." if ticket.granted_at else f"{ticket.work} has left the line."


def press(request: HttpRequest, pk: int, action: Callable[[Ticket, str], bool], done: str, stuck: str) -> HttpResponse:
    """Carries out a button's action. `stuck` is said if that fails and the ticket still waits."""
    viewer = signed_in_viewer(request)
    ticket = queries.find_ticket(viewer, pk)
    if ticket and action(ticket, request.user.get_username()):
        messages.success(request, done.format(work=ticket.work))
    elif (ticket := queries.find_ticket(viewer, pk)) and ticket.stage == Stage.WAITING:
        messages.error(request, stuck.format(work=ticket.work))
    else:
        messages.info(request, outcome_of(ticket))
    return redirect_back(request)


@operator_action
def free(request: HttpRequest, pk: int) -> HttpResponse:
    done = "The slot of {work} is freed. The work was not stopped."
    return press(request, pk, operator_actions.free, done, "{work} is in line, and has no slot to free.")


@operator_action
def let_through(request: HttpRequest, pk: int) -> HttpResponse:
    stuck = "{work} was not let through, because its pool has no ready node."
    return press(request, pk, operator_actions.let_through, "{work} was let through.", stuck)


@operator_action
def remove_waiter(request: HttpRequest, pk: int) -> HttpResponse:
    done = "{work} was removed from the line."
    return press(request, pk, operator_actions.remove_waiter, done, "{work} is still in line.")


class NodeCapForm(forms.Form):
    kind = forms.ChoiceField(choices=LimitKind.choices)
    max = forms.IntegerField(min_value=0, max_value=1_000_000)


@operator_action
def change_node_cap(request: HttpRequest, pk: int) -> HttpResponse:
    node, removes = get_node(signed_in_viewer(request), pk), "remove" in request.POST
    form = NodeCapForm(request.POST)
    if removes:
        del form.fields["max"]
    if not node.source.pushed:
        messages.error(request, "This node advertises its cap through its scheduler, so change it there.")
    elif not form.is_valid():
        messages.error(request, "The cap was not changed. Give a whole number from 0 to 1,000,000.")
    else:
        node_caps.set_cap(node, form.cleaned_data["kind"], form.cleaned_data.get("max"), request.user.get_username())
        messages.success(request, f"The cap of node {node} was {'removed' if removes else 'changed'}.")
    return HttpResponseRedirect(node.get_absolute_url())


urlpatterns = [
    path("limits/", limits, name="limits"),
    path("limits/tickets/<id:pk>/free/", free, name="free-slot"),
    path("limits/tickets/<id:pk>/let-through/", let_through, name="let-through"),
    path("limits/tickets/<id:pk>/remove/", remove_waiter, name="remove-waiter"),
    path("nodes/<id:pk>/cap/", change_node_cap, name="node-cap"),
]
