"""The queries that pages, the API and alerts share."""

from collections.abc import Iterable

from django.db.models import Q, QuerySet

from dashboard.ledger.models import DiagnosisRecord, WaitRecord

URGENT_FIRST = ("rank", "waiting_since", "id")


def waits() -> QuerySet[WaitRecord]:
    return WaitRecord.objects.select_related("source", "work", "node").defer("node__shape_json")


def open_waits() -> QuerySet[WaitRecord]:
    return waits().filter(ended_at=None)


def explained(rows: Iterable[WaitRecord]) -> list[WaitRecord]:
    """Gives open waits the present words of their shared diagnosis. Use `limits.places.explained` above the ledger."""
    rows = list(rows)
    sharing = [wait for wait in rows if wait.diagnosis_key and wait.ended_at is None]
    stored = DiagnosisRecord.objects.filter(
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


def of_job(job: str) -> Q:
    # The second condition repeats the partial index's own, without which SQLite does not use it.
    return Q(job=job) | Q(parent=job, parent__gt="")
