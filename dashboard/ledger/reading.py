"""The queries that pages, the API and alerts share."""

from collections.abc import Iterable
from functools import reduce
from operator import or_

from django.db.models import Q, QuerySet

from dashboard.ledger.models import Allocation, Diagnosis, Source, Wait, Work
from dashboard.sources.kinds import KINDS

URGENT_FIRST = ("rank", "waiting_since", "id")


def waits() -> QuerySet[Wait]:
    return Wait.objects.select_related("source", "work", "node").defer("node__shape_json")


def open_waits() -> QuerySet[Wait]:
    return waits().filter(ended_at=None)


def explained(rows: Iterable[Wait]) -> list[Wait]:
    """Gives open waits the present words of their shared diagnosis. Use `limits.places.explained` above the ledger."""
    rows = list(rows)
    sharing = [wait for wait in rows if wait.diagnosis_key and wait.ended_at is None]
    stored = Diagnosis.objects.filter(
        source__in={wait.source_id for wait in sharing}, key__in={wait.diagnosis_key for wait in sharing}
    )
    diagnoses = {(row.source_id, row.key): row for row in stored}
    for wait in sharing:
        if row := diagnoses.get((wait.source_id, wait.diagnosis_key)):
            wait.diagnosis = row.fact
            # For a moment a long queue may still be changing over to the diagnosis's new reason.
            if row.fact.explanation.reason == wait.reason:
                wait.summary, wait.advice = row.fact.explanation.summary, row.fact.explanation.advice
    return rows


def is_url(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))


def matching(text: str, prefix: str = "") -> Q:
    """Work whose names contain every word. `prefix` is the path from another model to its work."""
    fields = (f"{prefix}job__icontains", f"{prefix}name__icontains", f"{prefix}namespace__icontains")
    return Q(*(reduce(or_, (Q((field, word.lstrip("#"))) for field in fields)) for word in text.split()[:8]))


def find_work(text: str) -> QuerySet[Work]:
    """The work that a pasted URL or a typed name means: exact names if there are any, else all that contain it."""
    everything = Work.objects.select_related("source").order_by("-id")
    text = text.strip()
    if is_url(text):
        return located(text, everything)
    exact = everything.filter(of_job(text))
    return exact if exact.exists() else everything.filter(matching(text))


def of_job(job: str) -> Q:
    # The second condition repeats the partial index's own, without which SQLite does not use it.
    return Q(job=job) | Q(parent=job, parent__gt="")


def located(url: str, everything: QuerySet[Work]) -> QuerySet[Work]:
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
            placed = Allocation.objects.filter(source__in=sources, key=locator.allocation)
            rows = rows.filter(pk__in=placed.values("work"))
        if locator.job:
            rows = rows.filter(of_job(locator.job))
        if locator.reference:
            rows = rows.filter(reference=locator.reference, reference__gt="")
        names = {"namespace": locator.namespace, "name": locator.name}
        found |= rows.filter(**{field: value for field, value in names.items() if value})
    return found
