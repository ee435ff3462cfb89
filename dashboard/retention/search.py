"""Finds failures by a pasted URL, or by words in their names, causes and logs."""

from functools import reduce
from operator import or_

from django.db.models import Exists, OuterRef, Q, QuerySet

from dashboard.common.viewer import TokenScope, Viewer
from dashboard.ledger.search import MOST_WORDS, find_work, is_url
from dashboard.retention.models import FailureRecord, Tail

NEWEST_FIRST = ("-failed_at", "-id")
SEARCHED = ("job", "name", "namespace", "node", "task", "cause", "allocation")
LOGS_SEARCHED = 1000  # Logs are searched for only this many of the latest failures that the other filters leave.


def search_failures(viewer: Viewer, rows: QuerySet[FailureRecord], text: str) -> QuerySet[FailureRecord]:
    """Narrows failures to those of the work that a scheduler's URL means, or to those in which every word occurs."""
    if is_url(text):
        works = find_work(viewer, text)
        return rows.filter(source__in=works.values("source"), work_digest__in=works.values("digest"))
    latest = rows.order_by(*NEWEST_FIRST).values("pk")[:LOGS_SEARCHED]
    for word in text.split()[:MOST_WORDS]:
        found = reduce(or_, (Q((f"{field}__icontains", word.lstrip("#") or word)) for field in SEARCHED))
        if TokenScope.LOGS in viewer.scopes:
            readable = Q(pk__in=latest) & viewer.for_logs().granted()
            found |= readable & Q(Exists(Tail.objects.filter(failure=OuterRef("pk"), text__icontains=word)))
        rows = rows.filter(found)
    return rows
