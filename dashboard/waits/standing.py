"""Reads work together with how it stands, which is worked out from its waits, allocations and failures."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from enum import StrEnum
from typing import NamedTuple

from django.db.models import Count, F, Max, Q, Window
from django.db.models.functions import RowNumber

from dashboard.common.paging import Cursor, CursorPage
from dashboard.common.viewer import Viewer
from dashboard.facts import Outcome, Reason
from dashboard.ledger.models import AllocationRecord, Phase, WaitRecord, WorkRecord
from dashboard.ledger.queries import work as work_queries
from dashboard.ledger.querysets import Filters
from dashboard.retention.models import FailureRecord

MOST_COPIES = 1000  # A work's last run is judged by at most this many of its newest allocations.
SKEW = 2.0  # The end of a wait can be dated this many seconds after the placement that ended it.
AFTER_FAILURE = {Reason.GAVE_UP, Reason.RETRY_DELAY, Reason.ROLLOUT_FAILED}


class WorkState(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    STOPPED = "stopped"
    NEVER_RAN = "never_ran"
    IDLE = "idle"


class EndedCopy(NamedTuple):
    key: str
    outcome: str
    wanted_at: float
    started: bool
    ended_at: float


class KeptFailure(NamedTuple):
    pk: int
    allocation: str
    replacement: str


def list_work(viewer: Viewer, filters: Filters, cursor: Cursor) -> CursorPage[WorkRecord]:
    page = work_queries.list_work(viewer, filters, cursor)
    add_states(page.rows)
    return page


def get_work(viewer: Viewer, pk: int) -> WorkRecord:
    work = work_queries.get_work(viewer, pk)
    add_states([work])
    return work


def add_states(works: Sequence[WorkRecord]) -> None:
    """Sets `state`, `state_since`, `running` and `failure_id` on each work, in a fixed number of queries."""
    reasons: dict[int, set[str]] = defaultdict(set)
    for pk, reason in WaitRecord.objects.filter(work__in=works, ended_at=None).values_list("work", "reason").distinct():
        reasons[pk].add(reason)
    unfinished = AllocationRecord.objects.filter(work__in=works, phase__in=[Phase.STARTING, Phase.HELD, Phase.RUNNING])
    running = Q(phase=Phase.RUNNING)
    sums = unfinished.values_list("work").annotate(
        count=Count("id", filter=running), at=Max("started_at", filter=running)
    )
    counts, starts = {pk: count for pk, count, _ in sums}, {pk: start for pk, _, start in sums}
    inactive = [work for work in works if work.pk not in reasons and not counts.get(work.pk)]
    failures = latest_failures([*inactive, *(work for work in works if reasons.get(work.pk, set()) & AFTER_FAILURE)])
    copies = ended_copies(inactive)
    skipped = WaitRecord.objects.filter(work__in=[w for w in inactive if not copies[w.pk]], reason=Reason.OVERLAP)
    periodic = set(skipped.values_list("work", flat=True).distinct())
    for work in works:
        work.running, kept = counts.get(work.pk, 0), failures[work.source_id, work.digest]
        ends = work.ended_at, work.waited_until, *(copy.ended_at for copy in copies[work.pk][:1])
        work.state_since = starts.get(work.pk) or max(filter(None, ends), default=work.seen_at)
        if work.pk in reasons:
            work.state, work.failure_id = WorkState.WAITING, kept[0].pk if kept else None
            work.state_since = work.waiting_since or work.seen_at
        elif work.running or (work.reference and work.ended_at is None):  # A build also runs between its steps.
            work.state = WorkState.RUNNING
        elif work.pk in counts:  # Its copies are being stopped, and none of them has started.
            work.state = WorkState.NEVER_RAN
        elif work.pk in periodic:
            work.state = WorkState.IDLE
        else:
            work.state, work.failure_id = ending_of(work, copies[work.pk], kept)


def ended_copies(works: Collection[WorkRecord]) -> dict[int, list[EndedCopy]]:
    """Returns each work's ended allocations, with the last to end first."""
    rank = Window(RowNumber(), partition_by=F("work"), order_by=[F("ended_at").desc(), F("id").desc()])
    rows = AllocationRecord.objects.filter(work__in=works, phase=Phase.ENDED).annotate(rank=rank)
    columns = "work", "key", "outcome", "wanted_at", "placed_at", "started_at", "ended_at"
    copies: dict[int, list[EndedCopy]] = defaultdict(list)
    for work, key, outcome, wanted, placed, started, ended in (
        rows.filter(rank__lte=MOST_COPIES).order_by("rank").values_list(*columns)
    ):
        copies[work].append(EndedCopy(key, outcome, wanted or placed, started is not None, ended))
    return copies


def latest_failures(works: Collection[WorkRecord]) -> dict[tuple[int, int], list[KeptFailure]]:
    """Returns the failures by source and work digest, with the newest first."""
    rank = Window(RowNumber(), partition_by=[F("source"), F("work_digest")], order_by=F("failed_at").desc())
    rows = FailureRecord.objects.filter(
        source__in={work.source_id for work in works}, work_digest__in={work.digest for work in works}
    )
    newest = rows.annotate(rank=rank).filter(rank__lte=MOST_COPIES).order_by("rank")
    failures: dict[tuple[int, int], list[KeptFailure]] = defaultdict(list)
    for source, digest, *failure in newest.values_list("source", "work_digest", *KeptFailure._fields):
        failures[source, digest].append(KeptFailure._make(failure))
    return failures


def ending_of(work: WorkRecord, copies: list[EndedCopy], failures: list[KeptFailure]) -> tuple[WorkState, int | None]:
    """Returns how the last run of a work ended, and the id of the failure that ended it."""
    if work.outcome == Outcome.SUCCEEDED:
        return WorkState.SUCCEEDED, None
    if work.outcome == Outcome.FAILED:
        return WorkState.FAILED, failures[0].pk if failures else None
    replacements = {failure.allocation: failure.replacement for failure in failures if failure.replacement}
    run = last_run(copies, replacements)
    if not work.outcome and (failed := final_failure(run, replacements)):
        return WorkState.FAILED, next((failure.pk for failure in failures if failure.allocation == failed.key), None)
    # A wait that outlasted every copy ended without one, so it was called off.
    called_off = work.waited_until is not None and (not run or work.waited_until > run[0].ended_at + SKEW)
    if not run and not work.ended_at and (work.source.pushed or not called_off):
        return WorkState.IDLE, None  # A sender may report the end of a wait before it reports the placement.
    wanted_again = run and called_off and (work.waiting_since or 0) > run[0].ended_at
    if wanted_again or not any(copy.started or copy.outcome == Outcome.SUCCEEDED for copy in run):
        return WorkState.NEVER_RAN, None
    finished = run[0].outcome == Outcome.SUCCEEDED and not called_off and not work.outcome
    return WorkState.SUCCEEDED if finished else WorkState.STOPPED, None


def last_run(copies: list[EndedCopy], replacements: dict[str, str]) -> list[EndedCopy]:
    """Returns the copy that ended last, and those that it overlaps or replaces, directly or through others."""
    run: dict[str, EndedCopy] = {}
    began = float("inf")
    for copy in copies:
        if not run or copy.ended_at > began or replacements.get(copy.key) in run:
            run[copy.key], began = copy, min(began, copy.wanted_at)
    return list(run.values())


def final_failure(run: list[EndedCopy], replacements: dict[str, str]) -> EndedCopy | None:
    """Returns the latest failed copy that was not tried again.

    Not every source names replacements, so any other copy that was wanted after a failure counts as its retry.
    """
    named = set(replacements.values())
    retries = sorted(copy.wanted_at for copy in run if copy.key not in named)
    for copy in run:
        if copy.outcome in (Outcome.FAILED, Outcome.LOST) and copy.key not in replacements:
            if not retries or retries[-1] < copy.ended_at or retries[-1] <= copy.wanted_at:
                return copy
            retries.pop()
    return None
