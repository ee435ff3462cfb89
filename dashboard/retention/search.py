"""Finds failures by a pasted URL, or by words and quoted phrases in their names, causes and logs."""

import re
from typing import NamedTuple

from django.db.models import Exists, OuterRef, Q, QuerySet, TextField
from django.db.models.functions import Coalesce

from dashboard.common.text_search import contains
from dashboard.common.viewer import Viewer
from dashboard.ledger.querysets import HALF_A_MICROSECOND, Filters
from dashboard.ledger.search import MOST_WORDS, read_search, visible_work
from dashboard.retention.log_text import folded
from dashboard.retention.models import FailureRecord, Tail

NEWEST_FIRST = ("-failed_at", "-id")
SEARCHED = ("job", "name", "namespace", "node", "task", "cause", "allocation")
LOG_BYTES_SEARCHED = 64 * 2**20  # One search reads this much of the newest logs, so that it never takes long.
SMALLEST_LOG = 4096  # Finding a smaller log costs as much as reading this many bytes.
QUOTES = "\"'\u201c\u201d\u2018\u2019"
TERM = re.compile(rf"[{QUOTES}].+?[{QUOTES}](?!\S)|\S+")


class FailureMatches(NamedTuple):
    rows: QuerySet[FailureRecord]
    logs_since: float | None = None  # If this is set, the logs of earlier failures were not all searched.


def in_window(filters: Filters) -> Q:
    """Selects the failures from `since` up to `until`, by their times as they are shown, which are rounded."""
    lookups = {"since": "failed_at__gte", "until": "failed_at__lt"}
    return Q(**{lookup: filters[end] - HALF_A_MICROSECOND for end, lookup in lookups.items() if end in filters})


def terms_of(text: str) -> list[str]:
    return [term.strip(QUOTES).strip() or term for term in TERM.findall(text)[:MOST_WORDS]]


def search_failures(viewer: Viewer, rows: QuerySet[FailureRecord], text: str) -> FailureMatches:
    """Narrows failures to those in which every term occurs, and those of the work that a scheduler's URL means."""
    if not (terms := terms_of(text)):
        return FailureMatches(rows)
    readable = viewer.for_logs().granted()
    logs_since = start_of_searched_logs(rows.filter(readable))
    if logs_since is not None:
        recent = Q(failed_at__gte=logs_since)
        if len(terms) > 1:
            # A term may name a job, whose logs are then searched further back than the others.
            named = Q(*(contains(["job"], term) for term in terms), _connector=Q.OR)
            recent |= named & Q(failed_at__gte=start_of_searched_logs(rows.filter(readable, named)) or 0)
        readable &= recent
    logs = Tail.objects.filter(failure=OuterRef("pk")).alias(
        words=Coalesce("searchable", "text", output_field=TextField())
    )
    found = Q()
    for term in terms:
        in_a_log = Exists(logs.filter(words__icontains=folded(term) or term))
        found &= contains(SEARCHED, term.lstrip("#") or term) | (readable & Q(in_a_log))
    if (search := read_search(viewer, text)).exact:
        works = visible_work(viewer).filter(search.works())
        found |= Q(source__in=works.values("source"), work_digest__in=works.values("digest"))
    return FailureMatches(rows.filter(found), logs_since)


def start_of_searched_logs(rows: QuerySet[FailureRecord]) -> float | None:
    """Returns the time from which these failures' logs fit in one search, or None if they all do."""
    logs = rows.filter(tails__size__gt=0).order_by("-failed_at").values_list("failed_at", "tails__size")
    left, last = LOG_BYTES_SEARCHED, None
    for failed_at, size in logs[: LOG_BYTES_SEARCHED // SMALLEST_LOG + 1]:
        if left <= 0:
            return last
        left, last = left - max(size, SMALLEST_LOG), failed_at
    return None
