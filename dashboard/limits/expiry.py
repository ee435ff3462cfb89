from collections.abc import Iterable
from typing import Any

from django.db.models import QuerySet

from dashboard.limits.loads import still_running
from dashboard.limits.models import DAY, Change, Ticket, TicketEnding


def expired(now: float) -> Iterable[tuple[str, QuerySet[Any]]]:
    old = Ticket.objects.filter(ending__in=list(TicketEnding), closed_at__lt=now - 7 * DAY)
    yield "gate tickets", old.exclude(still_running())
    yield "changes to limits", Change.objects.filter(time__lt=now - 400 * DAY)
