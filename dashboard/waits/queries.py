"""Reads waits for a viewer. Every wait that is returned has its current summary and advice."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from django.shortcuts import get_object_or_404

from dashboard.common.ids import ID_PATTERN
from dashboard.common.paging import Cursor, CursorPage, NumberedPage
from dashboard.common.viewer import Viewer
from dashboard.estimates.queries import add_estimates
from dashboard.explain.others import name_others
from dashboard.facts import Reason
from dashboard.ledger import autoscaling, querysets, wait_details
from dashboard.ledger.models import DiagnosisRecord, WaitRecord, WorkRecord
from dashboard.ledger.old_sentences import without_names
from dashboard.ledger.querysets import WORK_COLUMNS, Filters, filtered
from dashboard.ledger.search import find_work
from dashboard.limits.held_room import explain_blocked_waits
from dashboard.limits.queue_positions import explain_gated_waits

MOST_SPANS = 30


class WaitSpan(NamedTuple):
    """A span is a wait as it was recorded, for drawing on a time axis."""

    pk: int
    reason: str
    verdict: str
    summary: str
    node: str | None
    since: float
    ended_at: float | None


def diagnoses_of(waits: list[WaitRecord]) -> dict[tuple[int, str], DiagnosisRecord]:
    shared = DiagnosisRecord.objects.filter(
        source__in={wait.source_id for wait in waits}, key__in={wait.diagnosis_key for wait in waits}
    )
    return {(row.source_id, row.key): row for row in shared}


def load(viewer: Viewer, stored: Iterable[WaitRecord]) -> list[WaitRecord]:
    return load_for(lambda wait: viewer, stored)


def load_for(reader: Callable[[WaitRecord], Viewer], stored: Iterable[WaitRecord]) -> list[WaitRecord]:
    """Completes stored waits. An open wait takes its text from its shared diagnosis, or from its place at the gate.

    Each wait's text names only the other work that its reader may see.
    """
    waits = list(stored)
    sharing = [wait for wait in waits if wait.diagnosis_key and wait.ended_at is None]
    diagnoses = diagnoses_of(sharing) if sharing else {}
    for wait in waits:
        others = wait.others
        if wait.ended_at is None and (row := diagnoses.get((wait.source_id, wait.diagnosis_key))):
            wait.diagnosis, current = row.fact, row.fact.explanation
            # For a moment a long queue may still be changing over to the diagnosis's new reason or verdict.
            if (current.reason, current.verdict) == (wait.reason, wait.own_verdict or wait.verdict):
                wait.summary, wait.advice, others = current.summary, current.advice, current.others
        if (viewer := reader(wait)).restricted:
            wait.summary, wait.advice = without_names(wait.summary), without_names(wait.advice)
        if others:
            wait.summary = name_others(wait.summary, others, wait.work.key, partial(viewer.sees, wait.source_id))
    explain_gated_waits(waits)
    explain_blocked_waits(waits, reader)
    for wait in waits:
        if wait.ended_at is None:
            wait.advice = autoscaling.advice_for(wait)
    add_estimates(waits)
    return waits


def list_waits(viewer: Viewer, filters: Filters, cursor: Cursor) -> CursorPage[WaitRecord]:
    exact = dict(filters)
    search = exact.pop("q", "")
    rows = querysets.open_during(querysets.waits(), "since", exact.pop("since", None), exact.pop("until", None))
    rows = filtered(viewer.visible(rows), exact, **WORK_COLUMNS)
    if search or viewer.restricted:
        # The matches have to be sorted, so only their ids are. Other tables are then joined to one page of them.
        matches = cursor.window(rows.filter(work__in=find_work(viewer, search)) if search else rows)
        rows = querysets.waits().filter(pk__in=matches.values("pk"))
    page = cursor.page(rows)
    return page._replace(rows=load(viewer, page.rows))


def get_wait(viewer: Viewer, pk: int) -> WaitRecord:
    return load(viewer, [get_object_or_404(viewer.visible(querysets.waits()), pk=pk)])[0]


def waits_by_id(viewer: Viewer, ids: Sequence[int]) -> list[WaitRecord]:
    return load(viewer, viewer.visible(querysets.waits()).filter(pk__in=ids).order_by("waiting_since", "id"))


def details_of(
    viewer: Viewer, wait: WaitRecord, offset: int, limit: int, at: float | None = None
) -> wait_details.WaitDetails:
    """Returns a wait's evidence, the work that is in its way, and how well one page of the nodes fits it.

    An ended wait is described as it was at the time `at`, or halfway through if that is not within it.
    """
    if not viewer.sees_source(wait.source_id):
        return wait_details.WaitDetails([], [], False, [])
    return wait_details.details_of(viewer, wait, offset, limit, at)


def open_waits_of(viewer: Viewer, work: WorkRecord, limit: int) -> NumberedPage[WaitRecord]:
    rows = viewer.visible(querysets.open_waits()).filter(work=work)
    found = list(rows.order_by("rank", "derived", "since", "id")[: limit + 1])
    return NumberedPage(load(viewer, found[:limit]), 1, len(found) > limit)


def ended_wait_of(viewer: Viewer, work: WorkRecord, pk: str, *, latest: bool) -> WaitRecord | None:
    """Returns the work's ended wait with that id or, if `latest` is set, its last one for any reason but starting."""
    rows = viewer.visible(querysets.waits()).filter(work=work, ended_at__isnull=False)
    if re.fullmatch(ID_PATTERN, pk):
        rows = rows.filter(pk=pk)
    elif latest:
        newest = WaitRecord.objects.filter(work=work, ended_at__isnull=False).order_by("-ended_at")[:MOST_SPANS]
        rows = querysets.waits().filter(pk__in=list(newest.values_list("pk", flat=True)))
        rows = viewer.visible(rows).exclude(reason=Reason.STARTING).order_by("-ended_at", "since")
    else:
        return None
    return next(iter(load(viewer, rows[:1])), None)


def spans_of(viewer: Viewer, work: WorkRecord) -> list[WaitSpan]:
    """Returns the work's latest waits, in the order in which they began."""
    rows = viewer.visible(WaitRecord.objects.filter(work=work)).order_by("-id")
    latest = rows.values_list("id", "reason", "verdict", "summary", "node__name", "since", "ended_at")[:MOST_SPANS]
    spans = sorted(map(WaitSpan._make, latest), key=lambda span: (span.since, span.pk))
    return [span._replace(summary=without_names(span.summary)) for span in spans] if viewer.restricted else spans
