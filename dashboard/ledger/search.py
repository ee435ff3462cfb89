"""Finds work by a pasted URL, a whole name or parts of names."""

from functools import reduce
from operator import or_

from django.db import connection
from django.db.models import Q, QuerySet
from django.db.models.expressions import RawSQL

from dashboard.common.viewer import Viewer
from dashboard.ledger.models import AllocationRecord, Source, WorkRecord
from dashboard.ledger.querysets import of_job, unindexed
from dashboard.sources.kinds import KINDS

MOST_WORDS, MOST_TRIGRAMS = 8, 64
COMMON = 20_000  # With this many candidates, reading rows in order fills a page sooner than sorting them would.
CANDIDATES = "SELECT rowid FROM ledger_work_trigrams WHERE ledger_work_trigrams MATCH %s"


def is_url(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))


def words_of(text: str) -> list[str]:
    """Splits a search into words. People write team/pipeline/job, and omit an instanced pipeline's variables."""
    return [word.lstrip("#") for word in text.replace("/", " ").split()[:MOST_WORDS]]


def containing(text: str, prefix: str = "") -> Q:
    """Selects work whose names contain every word. `prefix` is the path from another model to its work."""
    fields = (f"{prefix}job__icontains", f"{prefix}name__icontains", f"{prefix}namespace__icontains")
    return Q(*(reduce(or_, (Q((field, word)) for field in fields)) for word in words_of(text)))


def matching(text: str, prefix: str = "") -> Q:
    """Selects the same work as `containing`, through SQLite's trigram index. PostgreSQL uses its index unasked."""
    trigrams = [word[start : start + 3] for word in words_of(text) for start in range(len(word) - 2)]
    if not trigrams or connection.vendor != "sqlite":
        return containing(text, prefix)
    query = " ".join('"{}"'.format(trigram.replace('"', '""')) for trigram in trigrams[-MOST_TRIGRAMS:])
    with connection.cursor() as cursor:
        cursor.execute(f"{CANDIDATES} LIMIT 1 OFFSET {COMMON}", [query])
        common = cursor.fetchone()
    return containing(text, prefix) & (Q() if common else Q((f"{prefix}pk__in", RawSQL(CANDIDATES, [query]))))


def find_work(viewer: Viewer, text: str) -> QuerySet[WorkRecord]:
    """Selects the work that a URL or a name means. If the viewer sees a job of exactly that name, only it matches."""
    everything = WorkRecord.objects.select_related("source").order_by("-id")
    everything = viewer.visible(everything.alias(origin=unindexed("source")), "origin")
    text = text.strip()
    if is_url(text):
        return work_at_url(text, everything)
    exact = everything.filter(of_job(text))
    return exact if exact.exists() else everything.filter(matching(text))


def work_at_url(url: str, everything: QuerySet[WorkRecord]) -> QuerySet[WorkRecord]:
    found = everything.none()
    for kind in KINDS.values():
        try:
            locator = kind.locate(url)
        except ValueError:
            continue
        if not locator or not any(locator):
            continue
        # With several installations the address tells them apart, but people may also know one by another name.
        sources = list(Source.objects.filter(kind=kind.name))
        sources = [s for s in sources if s.address and url.startswith(s.address.rstrip("/") + "/")] or sources
        rows = everything.filter(source__in=sources)
        if locator.allocation:
            placed = AllocationRecord.objects.filter(source__in=sources, key=locator.allocation)
            rows = rows.filter(pk__in=placed.values("work"))
        if locator.job:
            rows = rows.filter(of_job(locator.job))
        if locator.reference:
            rows = rows.filter(reference=locator.reference, reference__gt="")
        names = {"namespace": locator.namespace, "name": locator.name}
        found |= rows.filter(**{field: value for field, value in names.items() if value})
    return found
