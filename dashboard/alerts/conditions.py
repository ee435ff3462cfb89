"""Tests each kind of alert rule, and writes its alerts. The rules about nodes are in `node_conditions`.

A condition is a function that takes a `RuleScope` and yields a `RuleMatch` for each alert that should be open.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial

from django.db.models import Count, F, Min, Q, QuerySet, Sum
from django.db.models.expressions import Combinable
from django.db.models.lookups import LessThan

from dashboard.alerts import groups, node_conditions
from dashboard.alerts.groups import WorkGroup
from dashboard.alerts.models import AlertDetails, RuleKind
from dashboard.alerts.rule_scope import (
    EXAMPLES,
    FAILURE_ADVICE,
    LONGEST_TEXT,
    URGENT_FIRST,
    QueueSize,
    RuleMatch,
    RuleScope,
    example_of_failure,
    in_group,
    of_waits,
    size_of,
)
from dashboard.explain.reasons import USUAL
from dashboard.facts import Reason, Verdict
from dashboard.ledger.models import WaitRecord
from dashboard.ledger.timeline import RANKS
from dashboard.retention.models import FailureRecord
from dashboard.wording import clipped, counted, duration

OLDEST = Min("waiting_since")
# For a grouped rule, adding 0 keeps SQLite from walking the whole queue by age in search of one group's waits.
UNINDEXED_SINCE = F("waiting_since") + 0


def wait_age(scope: RuleScope) -> Iterator[RuleMatch]:
    """Matches once for each reason, in each group, for which some work has waited longer than the threshold."""
    reasons = {tally.reason for tally in scope.tallies}
    if not scope.rule.group_by:
        for reason in sorted(reasons):
            old = old_waits(scope, [reason])
            if (since := old.order_by(*URGENT_FIRST).values_list("waiting_since", flat=True).first()) is not None:
                yield match_of_age(scope, reason, since, old)
        return
    separate, rest = groups.split(scope, old_groups(scope, reasons))
    for group in separate:
        own = scope.within(group.names)
        yield match_of_age(own, group.reason, group.since, old_waits(own, [group.reason]))
    if rest:
        others = (~in_group(WaitRecord, {**group.names, "reason": group.reason}) for group in separate)
        yield groups.match_of_rest(scope, rest, old_waits(scope, reasons).filter(*others))


def waiting_since(scope: RuleScope) -> Combinable:
    return UNINDEXED_SINCE if scope.rule.group_by else F("waiting_since")


def most_urgent(scope: RuleScope, waits: QuerySet[WaitRecord]) -> list[WaitRecord]:
    return list(waits.order_by(F("rank") + 0 if scope.group else "rank", waiting_since(scope))[:EXAMPLES])


def waits_for(scope: RuleScope, reasons: Collection[str]) -> QuerySet[WaitRecord]:
    """Naming the ranks too lets an index go straight to one namespace's waits, and skip those that are too young."""
    ranks = {RANKS[Verdict(tally.verdict)] for tally in scope.tallies if tally.reason in reasons}
    return scope.waits().filter(reason__in=reasons, rank__in=ranks)


def old_waits(scope: RuleScope, reasons: Collection[str]) -> QuerySet[WaitRecord]:
    cutoff = scope.now - scope.rule.threshold
    old = waits_for(scope, reasons).filter(LessThan(waiting_since(scope), cutoff))
    # Work that has only just begun to start must not raise a new alert.
    return old.filter(~Q(reason=Reason.STARTING) | Q(since__lt=cutoff)) if Reason.STARTING in reasons else old


def old_groups(scope: RuleScope, reasons: set[str]) -> list[WorkGroup]:
    """Finds each group's oldest wait for each reason, oldest first. By namespace, this reads only an index."""
    found = [
        WorkGroup(names, scope.now - since, since, reason)
        for some in filter(None, (reasons - {Reason.STARTING}, reasons & {Reason.STARTING}))
        for names, since, (reason, _) in groups.figures(scope, old_waits(scope, some), OLDEST, "reason", "rank")
    ]
    oldest: dict[tuple[str, ...], WorkGroup] = {}
    for group in sorted(found, key=lambda group: group.since):
        oldest.setdefault((group.reason, *group.names.values()), group)
    return list(oldest.values())


def match_of_age(scope: RuleScope, reason: str, since: float, old: QuerySet[WaitRecord]) -> RuleMatch:
    unsilenced = scope.unsilenced(old, reason=reason)
    silenced = bool(scope.silences(reason=reason)) and not unsilenced.exists()
    describe = partial(describe_age, scope, old if silenced else unsilenced, Reason(reason))
    key, labels = reason + groups.key_of(scope.group), {"reason": reason, **scope.group}
    return RuleMatch(key, since, silenced, describe, labels, moved_since=since + scope.rule.threshold, work=old)


def describe_age(scope: RuleScope, old: QuerySet[WaitRecord], reason: Reason) -> AlertDetails | None:
    first = most_urgent(scope, old)
    size = size_of(old)
    who = str(first[0].work) if first and size.waits == 1 else counted(size.copies, "copy", "copies")
    title = f"{USUAL[reason].label}: {who} waiting more than {duration(scope.rule.threshold)}"
    age = scope.now - min((wait.waiting_since for wait in first), default=scope.now)
    return of_waits(scope, title, round(age, 1), size.waits, first)


def queue_depth(scope: RuleScope) -> Iterator[RuleMatch]:
    """Matches when too many copies wait. Copies that are starting count only if the rule names that reason."""
    rule = scope.rule
    tallies = [tally for tally in scope.tallies if rule.reason or tally.reason != Reason.STARTING]
    size = QueueSize(sum(tally.waits for tally in tallies), sum(tally.copies for tally in tallies))
    if size.copies <= rule.threshold:
        return
    copies_for: Counter[str] = Counter()
    for tally in tallies:
        copies_for[tally.reason] += tally.copies
    reasons = sorted(copies_for, key=lambda reason: (-copies_for[reason], reason))
    queue = waits_for(scope, reasons)
    if rule.group_by:
        sums = groups.tallies_of(scope)
        rows, column = (queue, "count") if sums is None else (sums.filter(reason__in=reasons), "copies")
        found = groups.figures(scope, rows, Sum(column), above=rule.threshold)
        deep = [WorkGroup(names, copies, scope.now) for names, copies, _ in found]
        yield from groups.matches_above(scope, deep, queue, lambda own, _: match_of_depth(own, reasons))
        return
    if rule.terms.keys() & {"namespace", "job", "node"}:
        size = size_of(queue)
    if size.copies > rule.threshold:
        yield match_of_depth(scope, reasons, size)


def match_of_depth(scope: RuleScope, reasons: list[str], size: QueueSize | None = None) -> RuleMatch:
    """The examples come from the first of the reasons for which any of the work waits."""
    threshold, queue = scope.rule.threshold, waits_for(scope, reasons)
    shown, silenced = queue, False
    if scope.silences():
        unsilenced = scope.unsilenced(queue)
        remaining = size_of(unsilenced)
        if not (silenced := remaining.copies <= threshold):
            shown, size = unsilenced, remaining

    def describe() -> AlertDetails | None:
        waits, copies = size or size_of(shown)
        firsts = (most_urgent(scope, shown.filter(reason=reason)) for reason in reasons)
        title = f"{counted(copies, 'copy', 'copies')} waiting, more than {int(threshold):,}"
        return of_waits(scope, title, copies, waits, next(filter(None, firsts), [])) if copies > threshold else None

    return RuleMatch(groups.key_of(scope.group), scope.now, silenced, describe, scope.group, work=queue)


def failures(scope: RuleScope) -> Iterator[RuleMatch]:
    """Matches when the rule's window holds more failures than its threshold."""
    recent = recent_failures(scope)
    if not too_many(scope, recent):
        return
    if scope.rule.group_by:
        found = groups.figures(scope, recent, Count("*"), above=int(scope.rule.threshold))
        failing = [WorkGroup(names, count, scope.now) for names, count, _ in found]
        yield from groups.matches_above(scope, failing, recent, lambda own, _: match_of_failures(own))
    else:
        yield match_of_failures(scope)


def recent_failures(scope: RuleScope) -> QuerySet[FailureRecord]:
    return scope.narrowed(FailureRecord.objects.filter(failed_at__gt=scope.now - scope.rule.window)).order_by()


def too_many(scope: RuleScope, rows: QuerySet[FailureRecord]) -> bool:
    return rows[int(scope.rule.threshold) :].exists()


def match_of_failures(scope: RuleScope) -> RuleMatch:
    recent = recent_failures(scope)
    unsilenced = scope.unsilenced(recent)
    silenced = bool(scope.silences()) and not too_many(scope, unsilenced)
    describe = partial(describe_failures, scope, recent if silenced else unsilenced)
    return RuleMatch(groups.key_of(scope.group), scope.now, silenced, describe, scope.group, work=recent)


def describe_failures(scope: RuleScope, recent: QuerySet[FailureRecord]) -> AlertDetails | None:
    examples = tuple(map(example_of_failure, recent.order_by("-failed_at")[:EXAMPLES]))
    count = recent.count()
    if not examples or count <= scope.rule.threshold:
        return None
    title, latest = f"{counted(count, 'failure')} in {duration(scope.rule.window)}", examples[0]
    return AlertDetails(title, f"The latest: {latest.summary}", FAILURE_ADVICE, latest.path, count, count, examples)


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
