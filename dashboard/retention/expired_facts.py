"""Leaves out finished facts that are past their retention, so that a snapshot cannot bring back what was swept.

Such a fact still counts if it may end something that the ledger holds, or that the same batch has opened.
"""

from collections.abc import Collection, Sequence

from dashboard import facts
from dashboard.facts import GONE, Fact, WorkKey
from dashboard.ledger.bulk import batches
from dashboard.ledger.expiry import KEEP_HISTORY
from dashboard.ledger.models import AllocationRecord, HoldRecord, NodeRecord, Source, WorkRecord
from dashboard.ledger.models.work import digest_of
from dashboard.retention import failure_writer
from dashboard.retention.rules import RetentionPolicy


def is_old(fact: Fact, cutoff: float) -> bool:
    if isinstance(fact, facts.Allocation):
        return fact.ended_at is not None and fact.ended_at < cutoff
    if isinstance(fact, facts.Queue):
        return fact.time < cutoff and not fact.waits
    if isinstance(fact, facts.Work):
        return fact.time < cutoff and (fact.ended or fact.room is not None)
    if isinstance(fact, facts.History):
        return any(is_old(inner, cutoff) for inner in fact.facts)
    return isinstance(fact, facts.Node) and fact.time < cutoff and fact.state == GONE


def without_expired(source: Source, stated: Sequence[Fact]) -> Sequence[Fact]:
    cutoff = source.now - KEEP_HISTORY
    old = {id(fact): fact for fact in stated if is_old(fact, cutoff)}
    if not old:
        return stated
    recent = [fact for fact in stated if id(fact) not in old]
    allocations = stored_allocations(source, old.values(), cutoff)
    allocations.update(fact.key for fact in recent if isinstance(fact, facts.Allocation))
    trimmed = {id(f): trim(f, cutoff, allocations) for f in old.values() if isinstance(f, facts.History)}
    works = works_to_keep(source, stated)
    works.update(fact.work for fact in recent if isinstance(fact, facts.Queue | facts.Allocation | facts.History))
    works.update(history.work for history in trimmed.values() if history.facts)
    gone = [fact.key for fact in old.values() if isinstance(fact, facts.Node)]
    nodes = set(NodeRecord.objects.filter(source=source, key__in=gone).values_list("key", flat=True))
    nodes.update(fact.key for fact in recent if isinstance(fact, facts.Node))
    nodes.update(fact.node for fact in recent if isinstance(fact, facts.Allocation))

    def matters(fact: Fact) -> bool:
        if isinstance(fact, facts.Allocation):
            return fact.key in allocations
        if isinstance(fact, facts.Queue | facts.Work | facts.History):
            return fact.work in works
        return isinstance(fact, facts.Node) and fact.key in nodes

    return [trimmed.get(id(fact), fact) for fact in stated if id(fact) not in old or matters(fact)]


def stored_allocations(source: Source, old: Collection[Fact], cutoff: float) -> set[str]:
    """Returns the keys of the old allocations that the ledger still has, or that the gate still holds."""
    flat = [inner for fact in old for inner in (fact.facts if isinstance(fact, facts.History) else (fact,))]
    found: set[str] = set()
    for keys in batches([fact.key for fact in flat if isinstance(fact, facts.Allocation) and is_old(fact, cutoff)]):
        found.update(AllocationRecord.objects.filter(source=source, key__in=keys).values_list("key", flat=True))
        held = HoldRecord.objects.filter(source=source, ended_at=None, allocation__in=keys)
        found.update(held.values_list("allocation", flat=True))
    return found


def works_to_keep(source: Source, stated: Sequence[Fact]) -> set[WorkKey]:
    """Returns the works that the ledger has, and those with a failure that a rule keeps longer than their history."""
    keys = {digest_of(f.work): f.work for f in stated if isinstance(f, facts.Queue | facts.Work | facts.History)}
    stored = WorkRecord.objects.filter(source=source, digest__in=keys).values_list("digest", flat=True)
    found = {keys[digest] for digest in stored}
    parents = {fact.work: fact.parent for fact in stated if isinstance(fact, facts.Work) and fact.parent}
    if failed := [fact for fact in stated if isinstance(fact, facts.Failure) and fact.work in parents]:
        policy = RetentionPolicy(source)
        for fact in failed:
            failure = failure_writer.blank(source, fact)
            failure.parent = parents[fact.work]
            if policy.expiry_of(failure) > source.now:
                found.add(fact.work)
    return found


def trim(history: facts.History, cutoff: float, stored: Collection[str]) -> facts.History:
    """Drops a history's expired allocations, and its queue facts up to the last expired one that was empty."""
    old = [(place, fact) for place, fact in enumerate(history.facts) if is_old(fact, cutoff)]
    ended = {fact.key for _, fact in old if isinstance(fact, facts.Allocation) and fact.key not in stored}
    emptied = max((place for place, fact in old if isinstance(fact, facts.Queue)), default=-1)
    kept = tuple(
        fact
        for place, fact in enumerate(history.facts)
        if (fact.key not in ended if isinstance(fact, facts.Allocation) else place > emptied)
    )
    return facts.History(history.work, kept)
