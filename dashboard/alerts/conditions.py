"""Tests each kind of alert rule, and writes its alerts. The rules about nodes are in `node_conditions`.

A condition is a function that takes a `RuleScope` and yields a `RuleMatch` for each alert that should be open.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

from django.db.models import Q, QuerySet

from dashboard.alerts import node_conditions
from dashboard.alerts.models import AlertDetails, RuleKind
from dashboard.alerts.rule_scope import (
    EXAMPLES,
    FAILURE_ADVICE,
    LONGEST_TEXT,
    QueueSize,
    RuleMatch,
    RuleScope,
    example_of_failure,
    matching,
    of_waits,
    size_of,
)
from dashboard.explain.reasons import USUAL
from dashboard.facts import Reason, Verdict
from dashboard.ledger.models import WaitRecord
from dashboard.ledger.timeline import RANKS
from dashboard.retention.models import FailureRecord
from dashboard.wording import clipped, counted, duration

URGENT_FIRST = ("rank", "waiting_since")  # A rank is a verdict as a number, and the most urgent is the lowest.


def wait_age(scope: RuleScope) -> Iterator[RuleMatch]:
    """Matches once for each reason for which some work has waited longer than the threshold."""
    cutoff = scope.now - scope.rule.threshold
    for reason in sorted({tally.reason for tally in scope.tallies}):
        ranks = {RANKS[Verdict(tally.verdict)] for tally in scope.tallies if tally.reason == reason}
        # Naming the ranks lets the index skip every wait that is too young.
        old = scope.waits().filter(reason=reason, rank__in=ranks, waiting_since__lt=cutoff)
        if reason == Reason.STARTING:
            old = old.filter(since__lt=cutoff)  # Work that has only just begun to start must not raise a new alert.
        if (since := first_since(old)) is not None:
            unsilenced = scope.unsilenced(old, reason=reason)
            silenced = bool(scope.silences(reason=reason)) and not unsilenced.exists()
            describe = partial(describe_age, scope, old if silenced else unsilenced, Reason(reason))
            yield RuleMatch(
                reason,
                since,
                silenced,
                describe,
                {"reason": reason},
                moved_since=since + scope.rule.threshold,
                work=old,
            )


def first_since(waits: QuerySet[WaitRecord]) -> float | None:
    return waits.order_by(*URGENT_FIRST).values_list("waiting_since", flat=True).first()


def describe_age(scope: RuleScope, old: QuerySet[WaitRecord], reason: Reason) -> AlertDetails:
    first = list(old.order_by(*URGENT_FIRST)[:EXAMPLES])
    size = size_of(old)
    who = str(first[0].work) if first and size.waits == 1 else counted(size.copies, "copy", "copies")
    title = f"{USUAL[reason].label}: {who} waiting more than {duration(scope.rule.threshold)}"
    age = scope.now - min((wait.waiting_since for wait in first), default=scope.now)
    return of_waits(scope, title, round(age, 1), size.waits, first)


def queue_depth(scope: RuleScope) -> Iterator[RuleMatch]:
    """Matches when too many copies wait. Copies that are starting count only if the rule names that reason."""
    rule = scope.rule
    reasons = {tally.reason for tally in scope.tallies if rule.reason or tally.reason != Reason.STARTING}
    tallies = [tally for tally in scope.tallies if tally.reason in reasons]
    size = QueueSize(sum(tally.waits for tally in tallies), sum(tally.copies for tally in tallies))
    queue = scope.waits().filter(reason__in=reasons)
    if size.copies > rule.threshold and rule.terms.keys() & {"namespace", "job", "node"}:
        size = size_of(queue)
    if size.copies <= rule.threshold:
        return
    unsilenced = scope.unsilenced(queue)
    unsilenced_size = size_of(unsilenced) if scope.silences() else size
    silenced = unsilenced_size.copies <= rule.threshold
    shown, (waits, copies) = (queue, size) if silenced else (unsilenced, unsilenced_size)

    def describe() -> AlertDetails:
        """Takes the examples from the reason for which the most copies wait."""
        for reason in sorted(reasons, key=lambda r: (-sum(t.copies for t in tallies if t.reason == r), r)):
            if first := list(shown.filter(reason=reason).order_by(*URGENT_FIRST)[:EXAMPLES]):
                break
        title = f"{counted(copies, 'copy', 'copies')} waiting, more than {int(rule.threshold):,}"
        return of_waits(scope, title, copies, waits, first)

    yield RuleMatch("", scope.now, silenced, describe, work=queue)


def failures(scope: RuleScope) -> Iterator[RuleMatch]:
    """Matches when the rule's window holds more failures than its threshold."""
    rule = scope.rule
    in_window = Q(source=scope.source, failed_at__gt=scope.now - rule.window)
    recent = FailureRecord.objects.filter(in_window, matching(FailureRecord, rule.terms)).order_by()

    def too_many(rows: QuerySet[FailureRecord]) -> bool:
        return rows[int(rule.threshold) :].exists()

    if too_many(recent):
        unsilenced = scope.unsilenced(recent)
        silenced = bool(scope.silences()) and not too_many(unsilenced)
        describe = partial(describe_failures, scope, recent if silenced else unsilenced)
        yield RuleMatch("", scope.now, silenced, describe, work=recent)


def describe_failures(scope: RuleScope, recent: QuerySet[FailureRecord]) -> AlertDetails:
    examples = tuple(map(example_of_failure, recent.order_by("-failed_at")[:EXAMPLES]))
    count = recent.count()
    title = f"{counted(count, 'failure')} in {duration(scope.rule.window)}"
    summary, path = (f"The latest: {examples[0].summary}", examples[0].path) if examples else ("", "/failures/")
    return AlertDetails(title, summary, FAILURE_ADVICE, path, count, count, examples)


def source_stale(scope: RuleScope) -> Iterator[RuleMatch]:
    """Matches a stale source, unless an operator has turned it off and so knows that it is silent."""
    source = scope.source
    if source.stale and source.enabled:
        advice = "Check that it is up and that whywait can reach it. Until then its other alerts stand still."
        silent_for = round(scope.now - (source.last_heard_at or scope.now), 1)
        summary = clipped(source.detail, LONGEST_TEXT) or "whywait has no current data from it."
        details = AlertDetails(f"{source.name} is {source.state}", summary, advice, "/", silent_for, 0)
        yield RuleMatch("", scope.now, scope.covered(), lambda: details, must_last=scope.rule.threshold)


CONDITIONS: Mapping[str, Callable[[RuleScope], Iterator[RuleMatch]]] = {
    RuleKind.WAIT_AGE: wait_age,
    RuleKind.QUEUE_DEPTH: queue_depth,
    RuleKind.NODE_STARTING: node_conditions.node_starting,
    RuleKind.NODE_LIMITED: node_conditions.node_limited,
    RuleKind.FAILURES: failures,
    RuleKind.SOURCE_STALE: source_stale,
}
