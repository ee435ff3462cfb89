"""Finds the scopes that have no free slot in SQL, so that the waiters in them need not be read."""

from collections.abc import Iterable
from typing import Any

from django.db.models import Count, F, Min, Q, QuerySet, TextField, Value
from django.db.models.functions import Cast, Concat, Length

from dashboard.ledger.models import Source
from dashboard.limits.models import HOLDING, Limit, LimitKind, Per, Ticket

# The length keeps two jobs apart even if their names would be the same when joined to their namespaces'.
JOB_KEY = Concat(Cast(Length("namespace"), TextField()), Value(":"), "namespace", "job", output_field=TextField())
KEYS: dict[str, Any] = {per: JOB_KEY if per == Per.JOB else F(per) for per in Per.values}


def full_keys(limit: Limit) -> QuerySet[Any]:
    """Selects the key of each of the limit's scopes that is full."""
    grants = Ticket.objects.filter(limit.only.condition(), source=limit.source_id, stage__in=HOLDING[limit.kind])
    if limit.per == Per.NODE:
        grants = grants.filter(node__isnull=False)
    return grants.values(key=KEYS[limit.per]).annotate(used=Count("id")).filter(used__gte=limit.max).values("key")


def with_room(waiters: QuerySet[Ticket], source: Source, limits: Iterable[Limit]) -> QuerySet[Ticket]:
    """Leaves out the waiters that are behind a full cap. One that has no node yet may still find none that is free."""
    for limit in limits:
        key = f"key_{limit.pk}"
        waiters = waiters.alias(**{key: KEYS[limit.per]})
        waiters = waiters.exclude(limit.condition() & Q((f"{key}__in", full_keys(limit))))
    for kind in LimitKind.values if source.gate.enforces_node_limits else ():
        own = f"node__max_{kind}"
        grants = Ticket.objects.filter(Q((f"{own}__isnull", False)), source=source, stage__in=HOLDING[kind])
        full = grants.values("node").annotate(used=Count("id")).filter(used__gte=Min(own)).values("node")
        waiters = waiters.exclude(Q(node__in=full) | Q((own, 0)))
    return waiters
