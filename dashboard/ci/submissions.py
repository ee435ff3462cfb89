"""Reads how the newest submission of a job stands, with its open waits and its failures."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from django.db.models import Max, QuerySet, TextField, Value
from django.db.models.functions import Coalesce, Length, NullIf

from dashboard.common.viewer import Viewer
from dashboard.ledger import querysets
from dashboard.ledger.models import AllocationRecord, Source, SourceState, WaitRecord, WorkRecord
from dashboard.ledger.queries.sources import all_sources
from dashboard.ledger.search import find_work, is_url
from dashboard.retention.models import FailureRecord
from dashboard.retention.queries.failures import failures_by_id
from dashboard.sources.base import Locator, SourceError, Submission, SubmissionState
from dashboard.waits.queries import waits_by_id
from dashboard.waits.standing import WorkState, add_states

MOST_MATCHES, MOST_WORKS, MOST_WAITS, MOST_FAILURES = 10, 200, 20, 3
# The first of these that any work of a submission is in decides the state of the whole.
STATES: dict[WorkState, tuple[SubmissionState, str]] = {
    WorkState.FAILED: ("failed", "It failed."),
    WorkState.WAITING: ("waiting", "It is waiting."),
    WorkState.IDLE: ("waiting", "No copy of it has been placed yet."),
    WorkState.RUNNING: ("running", "It is running."),
    WorkState.NEVER_RAN: ("stopped", "It was stopped before it ran."),
    WorkState.STOPPED: ("stopped", "It was stopped."),
    WorkState.SUCCEEDED: ("succeeded", "It has succeeded."),
}


class SubmissionReport(NamedTuple):
    source: Source
    submission: Submission
    confirmed: bool  # The scheduler itself has just said this.
    doubt: str  # This says why the report may be out of date, if it may.
    waits: list[WaitRecord]
    failures: list[FailureRecord]

    @property
    def imported(self) -> bool:
        return self.source.state is SourceState.IMPORTED


def find_submissions(viewer: Viewer, filters: Mapping[str, str]) -> tuple[list[SubmissionReport], list[str]]:
    """Returns a report for each source and namespace that has the job, and why any source could not be searched."""
    text, namespace = filters["q"].strip(), filters.get("namespace", "")
    # A name must match in whole, or a job that is not yet known would be mistaken for one with a longer name.
    works = find_work(viewer, text) if is_url(text) else WorkRecord.objects.filter(querysets.of_job(text))
    works = viewer.visible(works.filter(namespace=namespace) if namespace else works).select_related("source")
    sources = [source for source in all_sources(viewer) if filters.get("source", "") in ("", source.name)]
    sources = [s for s in sources if s.address and text.startswith(s.address.rstrip("/") + "/")] or sources
    reports, doubts = [], []
    for source in sources:
        own, wanted = works.filter(source=source), locator_of(source, text, works)
        doubt = f"{source.name} is {source.state}. {source.detail}".strip() if source.stale else ""
        confirmed: list[Submission] = []
        if wanted and source.connector.submissions and source.state is SourceState.LIVE:
            try:
                wanted = wanted._replace(namespace=wanted.namespace or namespace)
                confirmed = source.connector.submissions(source.settings, wanted)
            except SourceError as error:
                doubt = str(error)
        if confirmed := [each for each in confirmed if viewer.sees(source.pk, each.namespace)]:
            reports += [confirmed_report(viewer, source, each, wanted.name if wanted else "") for each in confirmed]
        else:
            reports += ledger_reports(viewer, source, own, doubt)
        doubts += [doubt] if doubt else []
    return reports[:MOST_MATCHES], doubts


def locator_of(source: Source, text: str, works: QuerySet[WorkRecord]) -> Locator | None:
    if not is_url(text):
        return Locator(job=text)
    with suppress(ValueError):
        found = source.connector.locate(text)
        if found and found.job:
            return found
        if found and (work := works.filter(source=source).first()):
            return Locator(*work.key)
    return None


def confirmed_report(viewer: Viewer, source: Source, submission: Submission, name: str) -> SubmissionReport:
    works = WorkRecord.objects.filter(source=source, namespace=submission.namespace, job=submission.job)
    failed = FailureRecord.objects.filter(source=source, allocation__in=submission.failed[:MOST_FAILURES])
    waits = (
        open_waits(viewer, list(works.filter(name=name) if name else works)) if submission.state == "waiting" else []
    )
    return SubmissionReport(source, submission, True, "", waits, newest_failures(viewer, [row.pk for row in failed]))


def ledger_reports(
    viewer: Viewer, source: Source, works: QuerySet[WorkRecord], doubt: str
) -> Iterator[SubmissionReport]:
    """Yields a report for each job, since the URL of a pipeline means several. Dispatches count with their parent."""
    families = works.annotate(family_name=Coalesce(NullIf("parent", Value("")), "job", output_field=TextField()))
    newest = families.order_by().values_list("namespace", "family_name").annotate(last=Max("id")).order_by("-last")
    for latest in works.filter(pk__in=[pk for *_, pk in newest[:MOST_MATCHES]]):
        # A build is a whole submission. Its id counts up, whereas rows are stored in the order that they are heard of.
        siblings = works.filter(namespace=latest.namespace, job=latest.job)
        siblings = siblings.order_by(Length("reference").desc(), "-reference", "-id")
        run = newest_run(list(siblings[: 1 if latest.reference else MOST_WORKS]))
        deciding = next(work for state in STATES for work in run if work.state == state)
        state, detail = STATES[WorkState(deciding.state)]
        submission = Submission(latest.namespace, latest.job, state, detail, deciding.state_since)
        failures = newest_failures(viewer, [work.failure_id for work in run if work.failure_id])
        yield SubmissionReport(source, submission, False, doubt, open_waits(viewer, run), failures)


def newest_run(works: list[WorkRecord]) -> list[WorkRecord]:
    """Leaves out the works of a job that had ended before its latest one was asked for."""
    add_states(works)
    placed = AllocationRecord.objects.filter(work__in=works).values_list("work").annotate(Max("placed_at"))
    last_placed = dict(placed)
    asked = {work.pk: work.waiting_since or last_placed.get(work.pk) or work.seen_at for work in works}
    began = max(asked.values())
    unfinished = (WorkState.WAITING, WorkState.RUNNING)
    return [work for work in works if work.state in unfinished or max(work.state_since, asked[work.pk]) >= began]


def open_waits(viewer: Viewer, works: list[WorkRecord]) -> list[WaitRecord]:
    urgent_first = WaitRecord.objects.filter(work__in=works, ended_at=None).order_by("rank", "id")
    return waits_by_id(viewer, list(urgent_first.values_list("id", flat=True)[:MOST_WAITS]))


def newest_failures(viewer: Viewer, ids: list[int]) -> list[FailureRecord]:
    return sorted(failures_by_id(viewer, ids), key=lambda failure: -failure.failed_at)[:MOST_FAILURES]
