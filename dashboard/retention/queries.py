"""The queries on failures that the pages and the API share."""

from functools import reduce
from operator import or_
from typing import Any

from django.db.models import BigIntegerField, Exists, ExpressionWrapper, F, OuterRef, Q, QuerySet

from dashboard.ledger.search import MOST_WORDS, find_work, is_url
from dashboard.retention.models import FailureRecord, Tail

NEWEST_FIRST = ("-failed_at", "-id")
SEARCHED = ("job", "name", "namespace", "node", "task", "cause", "allocation")
LOGS_SEARCHED = 1000  # Of the latest failures that the other filters leave.


def unindexed(key: str) -> ExpressionWrapper[Any]:
    """A foreign key to compare without its index, which SQLite would otherwise prefer to a far narrower one."""
    return ExpressionWrapper(F(key) + 0, BigIntegerField())


def failures() -> QuerySet[FailureRecord]:
    return FailureRecord.objects.select_related("source")


def search(rows: QuerySet[FailureRecord], text: str, *, logs: bool) -> QuerySet[FailureRecord]:
    """Those of the work that a scheduler's URL means, or those in which every word occurs."""
    if is_url(text):
        works = find_work(text)
        return rows.filter(source__in=works.values("source"), work_digest__in=works.values("digest"))
    latest = rows.order_by(*NEWEST_FIRST).values("pk")[:LOGS_SEARCHED]
    for word in text.split()[:MOST_WORDS]:
        found = reduce(or_, (Q((f"{field}__icontains", word.lstrip("#") or word)) for field in SEARCHED))
        if logs:
            found |= Q(pk__in=latest) & Q(Exists(Tail.objects.filter(failure=OuterRef("pk"), text__icontains=word)))
        rows = rows.filter(found)
    return rows


def tails_of(failure: FailureRecord) -> list[Tail]:
    """The failed task's first."""
    return sorted(failure.tails.all(), key=lambda tail: (tail.task != failure.task, tail.task, tail.stream))
