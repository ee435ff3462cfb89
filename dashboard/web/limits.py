"""The Limits page, and the operator's two buttons."""

import time
from itertools import chain

from django.contrib import messages
from django.db.models import Count, Q, QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import path
from django.utils.http import url_has_allowed_host_and_scheme

from dashboard.ledger.search import MOST_WORDS, containing
from dashboard.limits import operator_actions, usage
from dashboard.limits.models import DAY, GRANTED, OPEN, Change, Limit, Stage, Ticket, TicketEnding
from dashboard.limits.queue_positions import QueuePosition, positions_of
from dashboard.limits.transaction import tickets
from dashboard.web.accounts import operator_action
from dashboard.web.pages import Context, PageRequest, live_page, paged

MOST_HOLDERS = 25
LATEST = 10


@live_page("limits", "limits", "ledger")
def limits(visit: PageRequest) -> Context:
    sources = visit.chosen_sources
    everyone = tickets().select_related("source").filter(source__in=sources)
    for word in visit.text("q").split()[:MOST_WORDS]:
        everyone = everyone.filter(containing(word, "work__") | Q(node__name__icontains=word) | Q(pool__icontains=word))
    line = paged(everyone.filter(stage=Stage.WAITING).order_by("id"), visit)
    stages = Ticket.objects.filter(source__in=sources, stage__in=OPEN).values_list("stage").annotate(Count("id"))
    seen = {source.pk: usage.observed_starts(source) for source in sources}
    found = Limit.objects.filter(source__in=sources).select_related("source").order_by("source__name", "id")
    bypassed = Ticket.objects.filter(ending=TicketEnding.BYPASSED, closed_at__gt=time.time() - DAY, source__in=sources)
    return {
        "limits": [(limit, usage.gauges_of(limit), usage.share_of(seen[limit.source_id], limit)) for limit in found],
        "advertised": [cap for source in sources for cap in usage.advertised_in(source)],
        "stages": dict.fromkeys(OPEN, 0) | dict(stages),
        "share": usage.share_of(chain(*seen.values())),
        "line": line._replace(rows=with_places(line.rows)),
        **holders(everyone),
        "bypass_count": bypassed.count(),
        "bypasses": bypassed.select_related("work", "node").order_by("-closed_at")[:LATEST],
        "changes": Change.objects.filter(source__in=sources).select_related("source").order_by("-id")[:LATEST],
    }


def with_places(waiters: list[Ticket]) -> list[tuple[Ticket, QueuePosition]]:
    places = positions_of(waiters)
    return [(ticket, places[ticket.pk]) for ticket in waiters]


def holders(rows: QuerySet[Ticket]) -> Context:
    """Those who are starting come first, and the longest held first, since that is where a stuck one will be."""
    found = [ticket for stage in GRANTED for ticket in rows.filter(stage=stage).order_by("id")[: MOST_HOLDERS + 1]]
    return {"holders": found[:MOST_HOLDERS], "more_holders": len(found) > MOST_HOLDERS}


def back(request: HttpRequest) -> HttpResponse:
    came_from = request.headers.get("Referer", "")
    return HttpResponseRedirect(
        came_from if url_has_allowed_host_and_scheme(came_from, request.get_host()) else "/limits/"
    )


@operator_action
def free(request: HttpRequest, pk: int) -> HttpResponse:
    ticket = Ticket.objects.filter(pk=pk).first()
    if not (ticket and operator_actions.free(ticket, request.user.get_username())):
        messages.error(request, "That slot is free already.")
    return back(request)


@operator_action
def let_through(request: HttpRequest, pk: int) -> HttpResponse:
    ticket = Ticket.objects.filter(pk=pk).first()
    if not (ticket and operator_actions.let_through(ticket, request.user.get_username())):
        messages.error(request, "It was not let through: it has left the line, or its pool has no ready node.")
    return back(request)


urlpatterns = [
    path("limits/", limits, name="limits"),
    path("limits/tickets/<id:pk>/free/", free, name="free-slot"),
    path("limits/tickets/<id:pk>/let-through/", let_through, name="let-through"),
]
