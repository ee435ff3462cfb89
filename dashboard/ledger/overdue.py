"""Withdraws the verdict `clears` from pushed waits that have far outlasted their usual time.

A connector does this for its own waits. A sender that has hung or died sends nothing, so only the clock can tell.
"""

from collections import defaultdict
from contextlib import suppress

from django.db.models import Exists, OuterRef, QuerySet

from dashboard.facts import Reason, Verdict
from dashboard.ledger.models import AllocationRecord, Phase, Source, Tally, WaitRecord
from dashboard.ledger.timeline import OVERDUE, RANKS
from dashboard.ledger.verdicts import restate

FACTOR = 3
SHORTEST = 600
LONG_START = 1800  # These two apply if no recent wait had the same reason.
LONG_WAIT = 3 * 3600
RECENT = 2000


def mark_overdue(now: float) -> None:
    for source in Source.objects.all():
        hopeful = Tally.objects.filter(source=source, verdict=Verdict.CLEARS).exclude(reason=Reason.LIMIT)
        if source.pushed and (reasons := set(hopeful.values_list("reason", flat=True))):
            usual = usual_times(source)
            for reason in reasons:
                default = LONG_START if reason == Reason.STARTING else LONG_WAIT
                allowed = max(FACTOR * usual[reason], SHORTEST) if reason in usual else default
                with suppress(Source.DoesNotExist):
                    restate(source, list(stalled(source, reason, now - allowed).values_list("id", flat=True)), withdraw)


def usual_times(source: Source) -> dict[str, float]:
    """Returns the 95th percentile of the lengths of the source's recent waits, by reason."""
    ended = WaitRecord.objects.filter(source=source, ended_at__isnull=False).order_by("-ended_at")
    lengths = defaultdict(list)
    for reason, since, ended_at in ended.values_list("reason", "since", "ended_at")[:RECENT]:
        lengths[reason].append((ended_at or since) - since)
    return {reason: sorted(times)[(len(times) * 95 - 1) // 100] for reason, times in lengths.items()}


def stalled(source: Source, reason: str, cutoff: float) -> QuerySet[WaitRecord]:
    """Selects the waits that have not moved since the cutoff. One that copies keep passing through can be far older."""
    copies = AllocationRecord.objects.filter(work=OuterRef("work"))
    unstarted = copies.filter(node=OuterRef("node"), phase=Phase.STARTING, reason_since__lt=cutoff)
    old = WaitRecord.objects.filter(
        source=source, reason=reason, rank=RANKS[Verdict.CLEARS], ended_at=None, waiting_since__lt=cutoff
    ).filter(node_expected_by=None)  # A wait for an autoscaler has a deadline of its own.
    unplaced = old.filter(~Exists(copies.filter(placed_at__gte=cutoff)), derived=False, since__lt=cutoff)
    return unplaced | old.filter(Exists(unstarted), derived=True)


def withdraw(waits: list[WaitRecord]) -> None:
    for wait in waits:
        if wait.verdict == Verdict.CLEARS:
            wait.verdict, wait.rank, wait.advice = Verdict.UNKNOWN.value, RANKS[Verdict.UNKNOWN], OVERDUE
